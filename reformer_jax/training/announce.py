"""What a run says about itself."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from reformer_jax.config import Config
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network
from reformer_jax.training.planning import StagePlan
from reformer_jax.training.planning.sources import Sources

_logger = logging.getLogger(__name__)
_HEADLINE = ("CIDEr-D", "BLEU-4", "predcls/R@20", "predcls/R@50", "sgdet/R@50")


def start(
    config: Config, sources: Sources, plans: Sequence[StagePlan], first: Card | None, workdir: epath.Path
) -> None:
    last = plans[-1]
    card, placement = last.card, last.placement
    parameters = sum(math.prod(array.shape) for array in Network.shapes(card).values())
    _logger.info("Config:   %s, in %s", config.name, workdir)
    for role, source in sources.items():
        where = getattr(config.data, role) or "generated scenes"
        _logger.info("%-9s %s, %d training images", f"{role.capitalize()}:", where, len(source.train))
    origin = f", with the architecture and weights of {config.init_from}" if config.init_from else ""
    _logger.info("Model:    %s parameters, %d words%s", f"{parameters:,}", len(card.words), origin)
    kind, hosts = placement.mesh.devices.flat[0].device_kind, jax.process_count()
    mesh = " x ".join(f"{axis} {size}" for axis, size in placement.mesh.shape.items())
    _logger.info(f"Devices:  {placement.size} x {kind} on {hosts} host(s), mesh {mesh}, {last.dtype} matmuls")
    _logger.info("Stages:   %s", ", ".join(f"{plan.name} ({plan.steps} steps)" for plan in plans))
    if config.data.expects_glove and not (config.data.glove or first):
        _logger.warning(
            "This preset starts its words and labels from GloVe, as ReFormer does, but data.glove is not set. "
            "They start from random numbers. To follow the paper, add --config.data.glove=glove.6B.zip."
        )
    for role, plan in {plan.source.role: plan for plan in plans}.items():
        _limits(role, plan)
    if first and last.source.role == "captions":
        _new_words(first, last)


def stage_result(name: str, result: dict[str, Any], is_new: bool) -> None:
    scores = ", ".join(f"{key} {result['val'][key]:.1f}" for key in _HEADLINE if key in result["val"])
    verb, validation = "keeping" if is_new else "finished earlier, and kept", f" (validation: {scores})"
    _logger.info("%s: %s step %d%s", name, verb, result["best_step"], validation if scores else "")
    if is_new and result["best_step"] == 0:
        _logger.warning(
            f"The {name} stage made validation worse, so it keeps the weights that it began with. "
            f"More data may help, or a lower --config.{name}.learning_rate in another --workdir."
        )


def nothing_to_train(workdir: epath.Path) -> None:
    _logger.warning(
        f"Nothing was trained: the run in {workdir} had already finished. Give a stage more epochs or steps "
        "to go on, or use another --workdir to start again."
    )


def _new_words(first: Card, plan: StagePlan) -> None:
    """What fine-tuning adds to the vocabulary, and what it would miss."""
    _logger.info("Words:    %d are new to the model", len(plan.card.words) - len(first.words))
    if missed := [word for word in plan.source.corpus.words if word not in plan.card.word_ids]:
        _logger.warning(
            f"{len(missed)} new words ({', '.join(missed[:5])}) occur fewer than {plan.batching.min_word_count} "
            "times, so the model will not learn them. --config.data.min_word_count=1 keeps all."
        )


def _limits(role: str, plan: StagePlan) -> None:
    """Whatever training will not see."""
    source, card = plan.source, plan.card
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
                f"data.captions: {cut} captions are cut to model.max_words = {max_words}, and "
                f"{unknown / len(corpus.tokens):.1%} of words are too rare for data.min_word_count."
            )
