"""Which stages run, and from which model. Whatever can be refused is refused here, before anything compiles."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from reformer_jax.config import STAGES, Config, DataConfig, InferredLabelsConfig, StageConfig, code_in
from reformer_jax.data.order import steps_per_epoch
from reformer_jax.data.regions import round_up
from reformer_jax.errors import UserError
from reformer_jax.inference.folder import SHIPPED, Trained, load_model
from reformer_jax.inference.predictor import Predictor
from reformer_jax.model.card import Card
from reformer_jax.runtime.devices import matmul_dtype
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training.planning import cards
from reformer_jax.training.planning.first_weights import Vectors, read_vectors
from reformer_jax.training.planning.sources import Sources, TrainingData

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class StagePlan:
    """All that is known of a stage before it has weights.

    Attributes:
        name: Of its config keys and its folder.
        card: The model as this stage leaves it.
        source: The data that it learns, and is scored on.
        draws: How often an epoch shows each training image of `source`.
        graphs: The run's true graphs, of which each batch has `graphs_per_batch`.
        relation_weight: Of L_r beside a caption loss, or 0 in a stage that keeps no graph.
        phrase_weight: Of the loss of linking phrases to boxes, or 0 in a stage without it.
    """

    name: str
    card: Card
    settings: StageConfig
    source: TrainingData
    draws: Float[np.ndarray, " images"]
    steps: int
    seed: int
    graphs: TrainingData | None
    graphs_per_batch: int
    relation_weight: float
    phrase_weight: float
    freeze_encoder: bool
    batching: DataConfig
    inferred_labels: InferredLabelsConfig
    glove: Vectors
    placement: Placement
    dtype: jnp.dtype

    @property
    def keeps_graph(self) -> bool:
        return self.relation_weight > 0

    @property
    def infers_labels(self) -> bool:
        return self.keeps_graph and self.inferred_labels.pairs > 0

    def predictor(self, model: Trained) -> Predictor:
        """On this run's devices."""
        return Predictor([model], self.dtype, self.placement)


def first_model(config: Config, began_from: str | None = None) -> Trained:
    """That of `init_from`. A run that began when `pretrained` was another model has that one's digest."""
    if began_from and config.init_from == "pretrained":
        for shipped in map(load_model, SHIPPED.values()):
            if shipped.digest == began_from:
                return shipped
    return load_model(config.init_from, code_in(config.model).values())


def fit_to_devices(config: Config, devices: int) -> Config:
    """With `round_up_batches`, every batch size becomes the next that divides over the devices."""
    for name in STAGES if config.round_up_batches else ():
        settings = getattr(config, name)
        if (size := round_up(settings.batch_size, devices * settings.microbatches)) != settings.batch_size:
            _logger.warning(
                f"{name}.batch_size grows from {settings.batch_size} to {size} for {devices} devices, so an "
                "epoch has fewer updates. docs/scaling.md has learning rates for larger batches."
            )
            grown: dict[str, Any] = {name: dataclasses.replace(settings, batch_size=size)}
            config = dataclasses.replace(config, **grown)
    return config


def plan_stages(
    config: Config,
    sources: Sources,
    placement: Placement,
    start: Card | None,
    stored: Mapping[str, cards.Vocabularies],
) -> list[StagePlan]:
    """The stages that will run. `start` is the card of `init_from`, and `stored` has those that have begun."""
    glove = read_vectors(config.data.glove, [source.corpus for source in sources.values()])
    if start and stored and any(source.has_unnamed_features for source in sources.values()):
        start = start.replace(feature_source=None)  # It began when unnamed features were taken on trust.
    card = cards.first_card(config, start, sources)
    plans: list[StagePlan] = []
    for number, name in enumerate(STAGES):
        settings, source = getattr(config, name), sources.get("graphs" if name == "relations" else "captions")
        if source is None or (name == "relations" and not card.config.relation_head):
            continue
        draws = source.draws(config.scst.min_references if name == "scst" else 1)
        epoch = max(steps_per_epoch(draws, settings.batch_size), 1)
        steps = math.ceil(settings.epochs * epoch) if settings.steps is None else settings.steps
        if not steps:
            continue
        _check_batches(name, settings, draws, placement.size)
        if start and not config.inferred_labels.force:
            source.check_features(start, "leave init_from out to train a new model", must_be_named=True)

        phrase_weight = config.phrase_weight if name == "captions" and len(source.corpus.links) else 0.0
        relation_weight, share = _graph_beside_captions(config, card, sources)
        if name == "relations":
            relation_weight, share = 0.0, 1.0
            card = cards.for_relations(card, config, sources, glove)
        elif not plans or plans[-1].source is not source:
            infers_labels = relation_weight > 0 and config.inferred_labels.pairs > 0
            card = cards.for_captions(card, config, sources, glove, infers_labels, share > 0)
        if phrase_weight and "phrases" not in card.outputs:
            card = card.replace(outputs=(*card.outputs, "phrases"))
        card = cards.with_stored_names(card, name, stored.get(name, {}))
        plans.append(
            StagePlan(
                name=name,
                card=card,
                settings=settings,
                source=source,
                draws=draws,
                steps=steps,
                seed=int(np.random.SeedSequence([config.seed, number]).generate_state(1)[0]),
                graphs=sources.get("graphs"),
                graphs_per_batch=math.ceil(settings.batch_size * share),
                relation_weight=relation_weight,
                phrase_weight=phrase_weight,
                freeze_encoder=config.freeze_encoder,
                batching=config.data,
                inferred_labels=config.inferred_labels,
                glove=glove,
                placement=placement,
                dtype=matmul_dtype(config.precision, placement.platform, card.config.width),
            )
        )
    _check_scoring(plans, config.report_split)
    return plans


def _graph_beside_captions(config: Config, card: Card, sources: Sources) -> tuple[float, float]:
    """The weight of L_r, and the true graphs in a batch as a share of its size. Both are 0 if no graph is kept."""
    share = config.graph_batch_share if "graphs" in sources else 0.0
    is_taught = "relations" in card.outputs and (share or config.inferred_labels.pairs)
    is_kept = is_taught and config.relation_weight and not config.freeze_encoder
    return (config.relation_weight, share) if is_kept else (0.0, 0.0)


def _check_batches(
    name: str, settings: StageConfig, draws: Float[np.ndarray, " images"], devices: int
) -> None:
    if not draws.any():
        raise UserError(
            f"No training image is left for the {name} stage. Lower scst.min_references, or if all are held out "
            "too, train on them with --config.data.overlap=warn."
        )
    parts = devices * settings.microbatches
    if settings.batch_size % parts:
        nearest = max(round(settings.batch_size / parts), 1) * parts
        raise UserError(
            f"{name}.batch_size = {settings.batch_size} does not divide over {devices} device(s) times "
            f"{settings.microbatches} microbatch(es). Use a multiple of {parts}, such as "
            f"--config.{name}.batch_size={nearest}."
        )


def _check_scoring(plans: list[StagePlan], report_split: str) -> None:
    """Held-out data that could not be scored is refused now, and not after hours of training."""
    if not plans:
        raise UserError(
            "No stage can run. The relations stage needs data.graphs and model.relation_head; the others need "
            "data.captions. Name the data, and give a stage more than 0 steps."
        )
    for plan in {plan.source.role: plan for plan in plans}.values():
        for name in dict.fromkeys(["val", report_split]):
            plan.source.check_held_out(name, plan.card)
    if report_split != "test" and not any(plan.source.held_out(report_split) for plan in plans):
        _logger.warning("The data has no split %r, so the run will end without scores.", report_split)
