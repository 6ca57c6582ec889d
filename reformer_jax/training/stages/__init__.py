"""`Stage`: all that the loop knows of one."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from reformer_jax.config import STAGES, Config, StageConfig
from reformer_jax.data.batches import Batch, GraphBatches
from reformer_jax.data.feature_table import FeatureTable
from reformer_jax.data.order import Order, steps_per_epoch
from reformer_jax.inference.evaluation import Evaluation, obstacle
from reformer_jax.inference.folder import Trained
from reformer_jax.inference.model import Model
from reformer_jax.model.card import Card
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.network import Network, Weights
from reformer_jax.runtime.devices import matmul_dtype
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training.planning.first_weights import Vectors, initial_weights
from reformer_jax.training.planning.sources import Source
from reformer_jax.training.stages.losses import Term, Terms

_LEAST_STEPS_BETWEEN_VALIDATIONS = 50
Scores = dict[str, float]
Earlier = Mapping[str, Trained]  # The models so far, in order: that of "init_from", then each stage's.


class Batches(NamedTuple):
    """What a step trains on: captioned images, images with true graphs, or both."""

    captions: Batch | None = None
    graphs: Batch | None = None


@dataclasses.dataclass(eq=False)
class Stage(abc.ABC):
    """A run calls `grow` on every stage before anything compiles, and `prepare` on each when its turn comes.

    Attributes:
        name: Of its config keys and its folder.
        role: Its data: "graphs" or "captions".
        teaches: The output that it is scored on.
        card: After `grow`, the model as this stage leaves it.
        previous: After `prepare`, the model that it starts from.
        constants: After `prepare`, arrays that every step's loss gets.
    """

    name: ClassVar[str]
    role: ClassVar[str]
    teaches: ClassVar[str]

    config: Config
    sources: Mapping[str, Source]
    glove: Vectors
    placement: Placement
    card: Card
    previous: Trained | None = None
    constants: Any = None

    @abc.abstractmethod
    def grow(self, before: "Stage | None") -> None:
        """Adds the inputs and names of its data to `card`, or refuses what cannot be trained."""

    @property
    @abc.abstractmethod
    def order(self) -> Order:
        """Of the images of its own `role`."""

    @abc.abstractmethod
    def batches(self, step: int) -> Batches:
        """This host's rows of the batch that follows `step` updates."""

    @property
    @abc.abstractmethod
    def tables(self) -> tuple[FeatureTable | None, FeatureTable | None]:
        """For each part of its `Batches`, the table that it names rows of, with `data.on_devices`."""

    @abc.abstractmethod
    def loss(self, network: Network, batches: Batches, constants: Any, rngs: nnx.Rngs) -> Terms:
        """What it minimises and what it logs, by name."""

    @property
    @abc.abstractmethod
    def frozen(self) -> tuple[str, ...]:
        """Prefixes of the weights that it leaves alone."""

    @abc.abstractmethod
    def validate(self, weights: Weights) -> tuple[float | None, Scores]:
        """The score that picks the best weights (None keeps the last), and all scores."""

    @property
    def is_possible(self) -> bool:
        return self.role in self.sources

    def needs(self, earlier: Earlier) -> list[Trained]:
        """The models that its work depends on. If one changes, the stage starts again."""
        return list(earlier.values())[-1:]

    def prepare(self, earlier: Earlier, workdir: epath.Path) -> None:
        self.previous = next(iter(self.needs(earlier)), None)

    def first_weights(self) -> Weights:
        previous = self.previous.weights if self.previous else {}
        return initial_weights(self.card, previous, self.glove, self.seed, self.placement, self.source.train)

    @property
    def settings(self) -> StageConfig:
        return getattr(self.config, self.name)

    @property
    def source(self) -> Source:
        return self.sources[self.role]

    @property
    def seed(self) -> int:
        return int(np.random.SeedSequence([self.config.seed, STAGES.index(self.name)]).generate_state(1)[0])

    @property
    def dtype(self) -> jnp.dtype:
        return matmul_dtype(self.config.precision, self.placement.platform)

    @property
    def draws(self) -> Float[np.ndarray, " images"]:
        """How often an epoch shows each training image."""
        return self.source.draws()

    @functools.cached_property
    def steps(self) -> int:
        epoch = max(steps_per_epoch(self.draws, self.settings.batch_size), 1)
        return math.ceil(self.settings.epochs * epoch) if self.settings.steps is None else self.settings.steps

    def validates_at(self, step: int) -> bool:
        """At step 0 only weights that can already do what the stage is scored on, and so compete."""
        if step == 0:
            return self.previous is not None and self.teaches in self.previous.card.outputs
        epoch = self.order.steps_per_epoch
        every = self.settings.validate_every or epoch * math.ceil(_LEAST_STEPS_BETWEEN_VALIDATIONS / epoch)
        return step % every == 0 or step == self.steps

    def model(self, trained: Trained) -> Model:
        """On this run's devices."""
        return Model(trained, precision=self.dtype.name, placement=self.placement)

    def _graph_batches(self, source: Source, size: int, buckets: int) -> GraphBatches:
        draws, unannotated = source.draws(), source.unannotated(self.card)
        return GraphBatches(
            source.train, self.card, self.config.data, size, buckets, [self.seed, 0], draws, unannotated
        )

    def _graph_scores(self, evaluation: Evaluation) -> Scores:
        """On validation graphs, if there are any: SGDet where they have detections, and otherwise PredCls."""
        graphs = self.sources.get("graphs")
        split = graphs.seen_by(self.card).held_out("val") if graphs else None
        if split is None:
            return {}
        return evaluation.graphs(split, ["predcls" if obstacle("sgdet", self.card, split) else "sgdet"])

    def _users_loss(self, network: Network, encoded: Encoded, batch: Batch) -> Terms:
        if not callable(extra_loss := self.settings.extra_loss):
            return {}
        images = len(batch.regions.mask)
        return {"extra_loss": Term(images * jnp.mean(extra_loss(network, encoded, batch)), images)}
