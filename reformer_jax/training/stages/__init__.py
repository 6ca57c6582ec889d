"""`Stage`: all that the loop knows of one. Each kind adds its loss, and the score that picks its best weights."""

import abc
import dataclasses
import functools
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from reformer_jax.data.batches import Batch, CaptionBatches, GraphBatches
from reformer_jax.data.feature_table import FeatureTable
from reformer_jax.data.order import Order
from reformer_jax.data.pairs import PairTargets
from reformer_jax.data.regions import round_up
from reformer_jax.inference.evaluation import Evaluation, obstacle
from reformer_jax.inference.folder import Trained
from reformer_jax.inference.predictor import Predictor
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.network import Network, Weights
from reformer_jax.runtime import hosts
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training.planning import StagePlan
from reformer_jax.training.planning.first_weights import (
    WORD_AXES,
    initial_weights,
    with_words_like,
    words_instead,
)
from reformer_jax.training.stages.losses import Term, Terms

_LEAST_STEPS_BETWEEN_VALIDATIONS = 50


class Batches(NamedTuple):
    """What a step trains on: captioned images, images with true graphs, or both."""

    captions: Batch | None = None
    graphs: Batch | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Stage(abc.ABC):
    """A plan, with what it takes from the earlier models. `run.make_stage` makes one.

    Attributes:
        teaches: The output that it is scored on.
        previous: The model that it starts from.
        inferred: The relation labels of the captioned images.
        constants: Arrays that every step's loss gets: for SCST, its table of n-grams.
    """

    teaches: ClassVar[str]

    plan: StagePlan
    previous: Trained | None = None
    inferred: PairTargets | None = None
    constants: Any = None

    @abc.abstractmethod
    def loss(self, network: Network, batches: Batches, constants: Any, rngs: nnx.Rngs) -> Terms:
        """What it minimises and what it logs, by name."""

    @property
    @abc.abstractmethod
    def frozen(self) -> list[str]:
        """Prefixes of the weights that it leaves alone."""

    @abc.abstractmethod
    def best_by(self, scores: dict[str, float]) -> float | None:
        """The validation score that picks the best weights. None keeps the last."""

    def first_weights(self) -> Weights:
        plan, previous = self.plan, self.previous.weights if self.previous else {}
        if self.previous and 0 < len(self.previous.card.words) < len(plan.card.words) and not plan.glove:
            old = Predictor([self.previous], plan.dtype, Placement.of(devices=jax.local_devices()[:1]))
            instead = hosts.on_leader(words_instead, old, plan.card, plan.source.train, plan.source.corpus)
            previous = with_words_like(previous, instead)
        return initial_weights(plan.card, previous, plan.glove, plan.seed, plan.placement, plan.source.train)

    def boosted(self, updates: Weights) -> Weights:
        """Words that are new to the model may learn faster than the rest, which then keeps what it knows."""
        boost, boosted = self.plan.settings.new_word_boost, dict(updates)
        if boost == 1 or not self.previous:
            return updates
        for name in sorted(WORD_AXES.keys() & updates.keys()):
            words = jax.lax.broadcasted_iota(jnp.int32, updates[name].shape, WORD_AXES[name])
            boosted[name] *= jnp.where(words < self.previous.card.word_count, 1, boost)
        return boosted

    @property
    def order(self) -> Order:
        """Of the images of its own source."""
        batches = self._captions or self._graphs
        assert batches is not None
        return batches.order

    def batches(self, step: int) -> Batches:
        """This host's rows of the batch that follows `step` updates."""
        plan, rows = self.plan, self.plan.placement.local_rows
        graph_rows = round_up(plan.graphs_per_batch, plan.placement.size * plan.settings.microbatches)
        return Batches(
            self._captions(step, rows(plan.settings.batch_size)) if self._captions else None,
            self._graphs(step, rows(graph_rows)) if self._graphs else None,
        )

    @property
    def tables(self) -> list[FeatureTable | None]:
        """For each part of its `Batches`, the table that it names rows of, with `data.on_devices`."""
        return [part.table if part else None for part in (self._captions, self._graphs)]

    def validates_at(self, step: int) -> bool:
        """At step 0 only weights that can already do what the stage is scored on, and so compete."""
        if step == 0:
            return self.previous is not None and self.teaches in self.previous.card.outputs
        epoch = self.order.steps_per_epoch
        by_default = epoch * math.ceil(_LEAST_STEPS_BETWEEN_VALIDATIONS / epoch)
        return step % (self.plan.settings.validate_every or by_default) == 0 or step == self.plan.steps

    def validate(self, weights: Weights) -> dict[str, float]:
        """On the val splits that there are. Graphs get SGDet where they have detections, and otherwise PredCls."""
        plan, scores = self.plan, dict[str, float]()
        evaluation = Evaluation(plan.predictor(Trained(plan.card, weights)))
        if plan.graphs and (split := plan.graphs.seen_by(plan.card).held_out("val")):
            task = "predcls" if obstacle("sgdet", plan.card, split) else "sgdet"
            scores |= evaluation.graphs(split, [task])
        if self.teaches == "captions" and (split := plan.source.held_out("val")):
            scores |= evaluation.captions(split)
        return scores

    @functools.cached_property
    def _captions(self) -> CaptionBatches | None:
        if self.teaches != "captions":
            return None
        plan, source = self.plan, self.plan.source
        return CaptionBatches(
            source.train,
            source.corpus,
            plan.card,
            plan.batching,
            plan.settings.batch_size,
            seed=[plan.seed, 1],
            inferred=self.inferred,
            as_references=plan.name == "scst",
            draws=plan.draws,
        )

    @functools.cached_property
    def _graphs(self) -> GraphBatches | None:
        plan = self.plan
        if not (plan.graphs and plan.graphs_per_batch):
            return None
        source = plan.graphs.seen_by(plan.card)
        return GraphBatches(
            source.train,
            plan.card,
            plan.batching,
            plan.graphs_per_batch,
            # Beside captions one shape, or every caption shape would compile once more for each.
            buckets=1 if self._captions else plan.batching.buckets,
            seed=[plan.seed, 0],
            draws=source.draws(),
            unannotated=source.unannotated(plan.card),
        )

    def _users_loss(self, network: Network, encoded: Encoded, batch: Batch) -> Terms:
        if not callable(extra_loss := self.plan.settings.extra_loss):
            return {}
        images = len(batch.regions.mask)
        return {"extra_loss": Term(images * jnp.mean(extra_loss(network, encoded, batch)), images)}
