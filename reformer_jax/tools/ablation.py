"""Variants of a config, each trained over several seeds, and the mean and spread of their scores."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from reformer_jax.analysis.tables import markdown_table
from reformer_jax.config import Config
from reformer_jax.config_files import load_config, parse_value, to_schema
from reformer_jax.errors import UserError
from reformer_jax.inference.folder import read_card
from reformer_jax.runtime import files, outputs
from reformer_jax.training.run import train

_logger = logging.getLogger(__name__)

# The ablations of ReFormer's table 2 and of ORT's tables 2 and 3.
VARIANTS: dict[str, dict[str, Any]] = {
    "base": {},
    "no-box-attention": {"model.box_attention": False},
    "last-layer": {"model.weighted_layers": False},
    "no-relation-loss": {"relation_weight": 0.0},
    "frozen-encoder": {"freeze_encoder": True},
    **{f"{n}-layers": {"model.encoder_layers": n, "model.decoder_layers": n} for n in range(2, 7)},
    **{
        f"ordered-{order.replace('_', '-')}": {"model.box_attention": False, "model.region_order": order}
        for order in ("size", "left_to_right", "top_to_bottom")
    },
}
_COLUMNS = (
    *("BLEU-4", "ROUGE-L", "CIDEr-D", "predcls/R@20"),
    *(f"{task}/{recall}@50" for task in ("predcls", "sgcls", "sgdet") for recall in ("R", "mR")),
)
SeedScores = dict[str, list[dict[str, float]]]  # By variant, then seed.


def ablate(
    config: str,
    overrides: Mapping[str, Any],
    variants: Sequence[str],
    seeds: Sequence[int],
    folder: epath.PathLike,
) -> SeedScores:
    """Trains or resumes each run in a work folder of its own, and writes all scores to `ablation.json`."""
    runs = [
        (variant, seed, load_config(config, {**overrides, **_settings(variant), "seed": seed}))
        for seed in dict.fromkeys(seeds)
        for variant in dict.fromkeys(variants)
    ]
    # A mistake in the last variant should not wait for all the others.
    _check_variants({variant: to_schema(settings) for variant, _, settings in runs})
    folder, scores = files.as_path(folder), SeedScores()
    for variant, seed, settings in runs:
        results = train(settings, folder / variant.replace("/", "_") / f"seed-{seed}")
        if settings.report_split not in results:
            raise UserError(
                f"The data has no {settings.report_split} split to compare on. Set --config.report_split."
            )
        scores.setdefault(variant, []).append(results[settings.report_split])
        _record(folder / "ablation.json", scores)
    return scores


def table(scores: SeedScores) -> str:
    """Markdown, with the mean and the sample standard deviation over seeds."""
    columns = [name for name in _COLUMNS if any(name in runs[0] for runs in scores.values())]

    def cell(values: list[float]) -> str:
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{statistics.fmean(values):.1f}{spread}" if values else ""

    rows = (
        [variant, str(len(runs)), *(cell([run[name] for run in runs if name in run]) for name in columns)]
        for variant, runs in scores.items()
    )
    return markdown_table(["variant", "seeds", *columns], rows)


def _check_variants(configs: Mapping[str, Config]) -> None:
    """No two rows may be one model without a word."""
    first_with: dict[Config, str] = {}
    for variant, config in configs.items():
        if config.init_from:
            _check_architecture(variant, config)
        if (twin := first_with.setdefault(config, variant)) != variant:
            _logger.warning(
                f"The variants {twin} and {variant} have the same settings, so their rows repeat."
            )


def _check_architecture(variant: str, config: Config) -> None:
    """Fine-tuning keeps the architecture of `init_from`. It sets dropout, and may add inputs and length."""
    names = [key.removeprefix("model.") for key in _settings(variant) if key.startswith("model.")]
    start = read_card(config.init_from).config if names else None
    for name in names:
        wanted, kept = getattr(config.model, name), getattr(start, name)
        grows = name in ("max_words", "use_features", "use_labels") and wanted > kept
        if wanted != kept and not grows and not name.endswith("dropout"):
            raise UserError(
                f"The variant {variant} sets model.{name} = {wanted}, but init_from = {config.init_from} fixes "
                f"it at {kept}. Leave init_from out, or vary only how the model is trained."
            )
        if wanted == kept:
            _logger.warning("The variant %s leaves model.%s as init_from has it.", variant, name)


def _record(path: epath.Path, scores: SeedScores) -> None:
    """Keeps the variants that other commands have run in this folder, before or meanwhile."""
    with outputs.claimed(path, wait=30):
        earlier = files.read_json(path, "Delete it, and run this again.") if path.exists() else {}
        files.write_json(path, earlier | scores)


def _settings(variant: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for part in variant.split(","):
        key, equals, text = part.partition("=")
        if not equals and part not in VARIANTS:
            raise UserError(
                f"There is no variant {part!r}. Write KEY=VALUE, or one of: {', '.join(VARIANTS)}."
            )
        settings |= {key: parse_value(key, text)} if equals else VARIANTS[part]
    return settings
