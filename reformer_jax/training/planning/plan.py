"""Which stages run, and from which model. Whatever can be refused is refused here, uncompiled."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from reformer_jax.config import STAGES, Config, code_in
from reformer_jax.data.regions import round_up
from reformer_jax.errors import UserError
from reformer_jax.inference.folder import Trained, load_model
from reformer_jax.inference.shipped import FLICKR8K_MODEL, is_default, stand_in
from reformer_jax.model.card import Card
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training.planning import cards as growth
from reformer_jax.training.planning.first_weights import Vectors
from reformer_jax.training.planning.sources import Source
from reformer_jax.training.scst import SelfCritical
from reformer_jax.training.stages import Stage
from reformer_jax.training.stages.captions import Captions
from reformer_jax.training.stages.relations import Relations
from reformer_jax.training.workdir import Vocabularies, Workdir

_logger = logging.getLogger(__name__)


def first_model(config: Config, sources: Mapping[str, Source], workdir: Workdir) -> Trained:
    """That of `init_from`. `pretrained` is the Flickr8k model for its features, and for a run that began with it."""
    model = load_model(config.init_from, code_in(config.model).values())
    if is_default(model):
        flickr8k = load_model(FLICKR8K_MODEL)
        if workdir.inputs().get("init_from") == flickr8k.digest:
            return flickr8k
    featured = [source.dataset for source in sources.values() if source.has_features]
    other = stand_in(model, featured[-1].feature_dim, featured[-1].feature_source) if featured else None
    return other or model


def fit_to_devices(config: Config, devices: int) -> Config:
    """With `round_up_batches`, every batch size becomes the next that divides over the devices."""
    for name in STAGES if config.round_up_batches else ():
        settings = getattr(config, name)
        if (size := round_up(settings.batch_size, devices * settings.microbatches)) != settings.batch_size:
            _logger.warning(
                "%s.batch_size grows from %d to %d for %d devices, so an epoch has fewer updates. "
                "docs/scaling.md has learning rates for larger batches.",
                *(name, settings.batch_size, size, devices),
            )
            grown: dict[str, Any] = {name: dataclasses.replace(settings, batch_size=size)}
            config = dataclasses.replace(config, **grown)
    return config


def plan_stages(
    config: Config,
    sources: Mapping[str, Source],
    glove: Vectors,
    placement: Placement,
    start: Card | None,
    stored: Mapping[str, Vocabularies],
) -> list[Stage]:
    """The stages that will run.

    Args:
        start: The card of `init_from`.
        stored: The names of each stage that has begun. They outrank what the data gives today, so that a
            release which splits words differently moves no id under trained weights.
    """
    card = growth.first_card(config, start)
    stages: list[Stage] = []
    for kind in (Relations, Captions, SelfCritical):
        stage = kind(config, sources, glove, placement, card)
        if not (stage.is_possible and stage.steps):
            continue
        _check_batches(stage)
        if start and not config.inferred_labels.force:
            growth.check_source_features(start, stage.source, "leave init_from out to train a new model")
        stage.grow(stages[-1] if stages else None)
        card = stage.card = growth.with_vocabularies(stage.card, stored.get(stage.name, {}))
        stages.append(stage)
    if not stages:
        raise UserError(
            "No stage can run. The relations stage needs data.graphs and model.relation_head; the others need "
            "data.captions. Name the data, and give a stage more than 0 steps."
        )
    return stages


def _check_batches(stage: Stage) -> None:
    name, settings, devices = stage.name, stage.settings, stage.placement.size
    if not stage.draws.any():
        raise UserError(
            f"No image of data.{stage.role} is left for the {name} stage. Lower scst.min_references, or "
            "change data.overlap."
        )
    parts = devices * settings.microbatches
    if settings.batch_size % parts:
        nearest = max(round(settings.batch_size / parts), 1) * parts
        raise UserError(
            f"{name}.batch_size = {settings.batch_size} does not divide over {devices} device(s) times "
            f"{settings.microbatches} microbatch(es). Use a multiple of {parts}, such as "
            f"--config.{name}.batch_size={nearest}."
        )
