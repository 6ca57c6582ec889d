"""What a run says about itself."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from reformer_jax.inference.folder import Trained
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network
from reformer_jax.training.stages import Stage

_logger = logging.getLogger(__name__)
_HEADLINE = ("CIDEr-D", "BLEU-4", "predcls/R@20", "predcls/R@50", "sgdet/R@50")


def start(stages: Sequence[Stage], first: Trained | None, workdir: epath.Path) -> None:
    last = stages[-1]
    config, card, placement = last.config, last.card, last.placement
    parameters = sum(math.prod(array.shape) for array in Network.shapes(card).values())
    _logger.info("Config:   %s, in %s", config.name, workdir)
    for role, source in last.sources.items():
        where = getattr(config.data, role) or "generated scenes"
        _logger.info("%-9s %s, %d training images", f"{role.capitalize()}:", where, len(source.train))
    origin = f", with the architecture and weights of {config.init_from}" if config.init_from else ""
    _logger.info("Model:    %s parameters, %d words%s", f"{parameters:,}", len(card.words), origin)
    _logger.info(
        "Devices:  %d x %s on %d host(s), mesh %s, %s matmuls",
        placement.size,
        placement.mesh.devices.flat[0].device_kind,
        jax.process_count(),
        " x ".join(f"{axis} {size}" for axis, size in placement.mesh.shape.items()),
        last.dtype.name,
    )
    _logger.info("Stages:   %s", ", ".join(f"{stage.name} ({stage.steps} steps)" for stage in stages))
    if config.data.expects_glove and not (config.data.glove or first):
        _logger.warning(
            "This preset starts its words and labels from GloVe, as ReFormer does, but data.glove is not set. "
            "They start from random numbers. To follow the paper, add --config.data.glove=glove.6B.zip."
        )
    for role, stage in {stage.role: stage for stage in stages}.items():
        _limits(role, stage)
    if first and last.role == "captions":
        _new_words(first.card, last)


def stage_result(name: str, result: dict[str, Any], is_new: bool) -> None:
    scores = ", ".join(f"{key} {result['val'][key]:.1f}" for key in _HEADLINE if key in result["val"])
    _logger.info(
        "%s: %s step %d%s",
        name,
        "keeping" if is_new else "finished earlier, and kept",
        result["best_step"],
        f" (validation: {scores})" if scores else "",
    )
    if is_new and result["best_step"] == 0:
        _logger.warning(
            "The %s stage made validation worse, so it keeps the weights that it began with. "
            "More data may help, or a lower --config.%s.learning_rate in another --workdir.",
            *[name] * 2,
        )


def nothing_to_train(workdir: epath.Path) -> None:
    _logger.warning(
        "Nothing was trained: the run in %s had already finished. Give a stage more epochs or steps to go on, "
        "or use another --workdir to start again.",
        workdir,
    )


def _new_words(first: Card, stage: Stage) -> None:
    """What fine-tuning adds to the vocabulary, and what it would miss."""
    _logger.info("Words:    %d are new to the model", len(stage.card.words) - len(first.words))
    if missed := [word for word in stage.source.corpus.words if word not in stage.card.word_ids]:
        _logger.warning(
            "%d new words (%s) occur fewer than %d times, so the model will not learn them. "
            "--config.data.min_word_count=1 keeps all.",
            *(len(missed), ", ".join(missed[:5]), stage.config.data.min_word_count),
        )


def _limits(role: str, stage: Stage) -> None:
    """Whatever training will not see."""
    source, card = stage.source, stage.card
    if source.held_out("val") is None:
        _logger.info("data.%s has no val split, so the last weights are kept.", role)
    if cut := np.count_nonzero(source.train.region_counts > card.max_regions):
        _logger.info("data.%s: %d images are cut to data.max_regions = %d.", role, cut, card.max_regions)
    used = source.train.has_graph if role == "graphs" else source.corpus.caption_counts
    if unused := len(used) - np.count_nonzero(used):
        _logger.info("data.%s: %d images have no %s and are left out.", role, unused, role)
    if role == "captions":
        corpus, max_words = source.corpus, card.config.max_words
        if wordless := source.train.caption_counts.sum() - corpus.caption_counts.sum():
            _logger.info("data.captions: %d captions have no words and are left out.", wordless)
        cut = np.count_nonzero(np.diff(corpus.caption_starts) > max_words)
        unknown = corpus.word_counts[corpus.model_ids(card) >= card.word_count].sum()
        if cut or unknown:
            _logger.info(
                "data.captions: %d captions are cut to model.max_words = %d, and %.1f%% of words are too rare "
                "for data.min_word_count.",
                cut,
                max_words,
                100 * unknown / len(corpus.tokens),
            )
