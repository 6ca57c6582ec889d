"""Tests the claims of both papers on boxes and labels alone, at a size that a CPU can train.

Finished models are kept, and stopped ones resume. docs/results.md says how to make the data.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import reformer_jax
from benchmarks import common
from data_prep import recipe
from reformer_jax.analysis.tables import markdown_table
from reformer_jax.presets import for_stages

_SIZE = {
    "model.encoder_layers": 3,
    "model.dropout": 0.0,  # Three epochs do not overfit.
    "model.input_dropout": 0.0,
    "data.min_word_count": 10,
    "data.names": str(Path(recipe.__file__).with_name("names.csv")),
    "data.overlap": "ignore",  # Ids that the sets share are other pictures.
    "data.pairs_per_image": 64,
    "inferred_labels.pairs": 16,
    "relations.epochs": 8,
    **for_stages("captions", epochs=3, batch_size=64, weight_decay=0.05, warmup_steps=200),
    "captions.validate_every": 100_000,  # Every model keeps its last weights.
    "scst.steps": 0,
    "checkpoint_every": 500,
    "report_split": "val",
}
_PLAIN = {"model.use_labels": True}  # Labels stand in for features.
_SCST = for_stages("scst", steps=6000, learning_rate=5e-4, validate_every=1000, min_references=5)


class Training(NamedTuple):
    config: str
    settings: Mapping[str, Any] = {}
    with_graphs: bool = False


TRAININGS = {
    "transformer": Training("transformer", _PLAIN),
    "transformer-seed-1": Training("transformer", {**_PLAIN, "seed": 1}),
    "transformer-seed-2": Training("transformer", {**_PLAIN, "seed": 2}),
    "box-attention": Training("transformer", {**_PLAIN, "model.box_attention": True}),
    "weighted-sum": Training("transformer", {**_PLAIN, "model.weighted_layers": True}),
    "reformer-without-graphs": Training("reformer"),
    "reformer": Training("reformer", with_graphs=True),
    "reformer-without-L_r": Training("reformer", {"relation_weight": 0.0}, with_graphs=True),
    "reformer-frozen": Training("reformer", {"freeze_encoder": True}, with_graphs=True),
    "joint": Training("joint", _SCST, with_graphs=True),
}
# The model folders of each row. Several are an ensemble.
_ROWS = {
    **{name: [f"{name}/captions/model"] for name in TRAININGS},
    "joint-after-scst": ["joint/scst/model"],
    "three-seeds": [f"transformer{seed}/captions/model" for seed in ("", "-seed-1", "-seed-2")],
}


class Claim(NamedTuple):
    """That one row has a higher CIDEr-D than another, by as much as a paper has published."""

    title: str
    better: str
    worse: str
    published: str = ""


_CLAIMS = [
    Claim("Another seed", "transformer-seed-1", "transformer"),
    Claim("A third seed", "transformer-seed-2", "transformer"),
    Claim("Box attention", "box-attention", "transformer", "+2.2"),
    Claim("The weighted sum", "weighted-sum", "transformer", "+1.8"),
    Claim("ReFormer", "reformer", "transformer", "+7.6"),
    Claim("Its boxes as input", "reformer-without-graphs", "weighted-sum"),
    Claim("Its graphs", "reformer", "reformer-without-graphs"),
    Claim("L_r", "reformer", "reformer-without-L_r", "+1.8"),
    Claim("Not freezing the encoder", "reformer", "reformer-frozen", "+2.3"),
    Claim("Our additions", "joint", "reformer"),
    Claim("SCST", "joint-after-scst", "joint"),
    Claim("An ensemble", "three-seeds", "transformer"),
]


def _parser() -> argparse.ArgumentParser:
    parser = common.parser(__doc__, with_settings=True)
    add = parser.add_argument
    add("captions", metavar="CAPTIONS", help="a packed data set")
    add("graphs", nargs="+", metavar="GRAPHS", help="packed data sets; the first is scored")
    add("--workdir", type=Path, default="runs/claims", metavar="DIR", help="default: %(default)s")
    add("--train", nargs="+", choices=TRAININGS, metavar="NAME", help="only train these of: %(choices)s")
    return parser


@recipe.command(_parser())
def main(args: argparse.Namespace) -> None:
    given = common.settings(args)
    for name in args.train or TRAININGS:
        config, settings, with_graphs = TRAININGS[name]
        data = {"data.captions": args.captions, "data.graphs": ",".join(args.graphs) if with_graphs else ""}
        loaded = reformer_jax.load_config(f"{config}:small", {**_SIZE, **data, **given, **settings})
        reformer_jax.train(loaded, args.workdir / name)
    if not args.train:
        print(
            markdown_table(["model", "CIDEr-D", "BLEU-4", "PredCls R@50"], [_scores(r, args) for r in _ROWS])
        )
        header = ["claim", "compares", "CIDEr-D", "95% interval", "published"]
        print("\n" + markdown_table(header, [_difference(claim, args) for claim in _CLAIMS]))


def _scores(row: str, args: argparse.Namespace) -> list[str]:
    model = reformer_jax.load([args.workdir / folder for folder in _ROWS[row]])
    scores = model.evaluate(args.captions, "test", out=args.workdir / f"{row}.jsonl")
    recall = ""
    if "relations" in model.card.outputs:
        recall = f"{model.evaluate(args.graphs[0], 'test', task='predcls')['predcls/R@50']:.1f}"
    return [f"`{row}`", f"{scores['CIDEr-D']:.1f}", f"{scores['BLEU-4']:.1f}", recall]


def _difference(claim: Claim, args: argparse.Namespace) -> list[str]:
    better, worse = (args.workdir / f"{row}.jsonl" for row in (claim.better, claim.worse))
    analysis = reformer_jax.score(better, args.captions, against=worse, split="test")
    low, high = analysis.difference_intervals["CIDEr-D"]
    gain = analysis.t_test["CIDEr-D"].mean_difference
    compared = f"`{claim.better}` to `{claim.worse}`"
    return [claim.title, compared, f"{gain:+.1f}", f"{low:+.1f} to {high:+.1f}", claim.published]


if __name__ == "__main__":
    sys.exit(main())
