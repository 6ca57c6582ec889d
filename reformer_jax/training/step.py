"""The training step: one compiled, sharded function of the state and a batch."""

import functools
import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key, UInt32

from reformer_jax.data.batches import Batch
from reformer_jax.data.feature_table import look_up
from reformer_jax.model.embedding import STANDARDIZER
from reformer_jax.model.network import Network, Weights
from reformer_jax.model.randomness import random_key
from reformer_jax.model.speedups import cpu_compiler_options
from reformer_jax.runtime import ahead, signals
from reformer_jax.training.feed import Dispatch, PaddedSizes
from reformer_jax.training.optimizer import learning_rate, optimizer
from reformer_jax.training.stages import Batches, Stage
from reformer_jax.training.stages.losses import Terms

Metrics = dict[str, Float[Array, ""]]
Tables = tuple[Float[Array, "rows feature"] | None, ...]  # `Stage.tables`, on the devices.
_COMPILERS = threading.Semaphore(min(ahead.cores(), 4))  # Each compilation can take a gigabyte.


class State(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    optimizer: optax.OptState


class Trainer:
    """Minimises a stage's loss."""

    def __init__(self, stage: Stage, steps_per_dispatch: int = 1) -> None:
        plan = stage.plan
        self._stage, self._placement, self._steps_per_dispatch = stage, plan.placement, steps_per_dispatch
        self._schedule = learning_rate(plan.settings, plan.steps, stage.order.steps_per_epoch)
        self._optimizer = optimizer(plan.settings, self._schedule)
        self._compiling: dict[PaddedSizes, Future[jax.stages.Compiled]] = {}
        self._compiled: dict[PaddedSizes, jax.stages.Compiled] = {}
        shapes = jax.eval_shape(self._start, Network.shapes(plan.card))
        self._shardings = self._placement.of_state(shapes)
        self.state_shapes: State = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        by_image, everywhere = self._placement.by_image, self._placement.everywhere
        self.jitted = jax.jit(
            self._dispatch,
            in_shardings=(self._shardings, by_image, everywhere, by_image, everywhere, everywhere, by_image),
            out_shardings=(self._shardings, everywhere),
            donate_argnums=0,
            compiler_options=cpu_compiler_options() if self._placement.platform == "cpu" else {},
        )

    def start(self, weights: Weights) -> State:
        """A fresh optimizer, born sharded."""
        return jax.jit(self._start, out_shardings=self._shardings)(weights)

    def step(self, state: State, dispatch: Dispatch) -> tuple[State, Metrics]:
        """Consumes `state`. The metrics are those of the last step."""
        if dispatch.shape not in self._compiled:
            self.compile_ahead(dispatch)
            self._compiled[dispatch.shape] = signals.wait_for(self._compiling[dispatch.shape])
        return self._compiled[dispatch.shape](state, *self._arguments(dispatch))

    def compile_ahead(self, dispatch: Dispatch) -> None:
        """In a thread, so that shapes compile side by side, and a signal need not wait for them."""
        arguments = self._arguments(dispatch)

        def in_turn() -> jax.stages.Compiled:
            with _COMPILERS:
                return self.jitted.lower(self.state_shapes, *arguments).compile()

        if dispatch.shape not in self._compiling:
            self._compiling[dispatch.shape] = signals.in_thread(in_turn)

    def _arguments(self, dispatch: Dispatch) -> tuple[Any, ...]:
        counts, stop_flags, fixed = self._on_devices
        return dispatch.batches, counts[dispatch.steps], *fixed, stop_flags[signals.pending() > 0]

    @functools.cached_property
    def _on_devices(self) -> tuple[Any, ...]:
        stage, placement = self._stage, self._placement
        counts = [np.asarray(count, np.int32) for count in range(self._steps_per_dispatch + 1)]
        shared = counts, stage.constants, np.asarray(stage.plan.seed, np.uint32)
        counts, *fixed = placement.put_state(shared, jax.tree.map(lambda _: placement.everywhere, shared))
        tables = tuple(table.put(placement) if table else None for table in stage.tables)
        # A flag rides along with each step, so that hosts agree on a signal without a collective of their own.
        devices = len(placement.local_rows(placement.size))
        stop_flags = [placement.put_rows(np.full(devices, is_on)) for is_on in (False, True)]
        return counts, stop_flags, (tables, *fixed)

    def _trained(self, weights: Weights) -> Weights:
        frozen = (*self._stage.frozen, STANDARDIZER)
        return {name: array for name, array in weights.items() if not name.startswith(frozen)}

    def _start(self, weights: Weights) -> State:
        return State(jnp.int32(0), weights, self._optimizer.init(self._trained(weights)))

    def _dispatch(
        self,
        state: State,
        batches: Batches,
        count: Int[Array, ""],
        tables: Tables,
        constants: Any,
        seed: UInt32[Array, ""],
        stop: Bool[Array, " devices"],
    ) -> tuple[State, Metrics]:
        if self._steps_per_dispatch == 1:
            state, metrics = self._step(state, batches, tables, constants, seed)
        else:

            @jax.jit  # So that it is traced once, for its shapes and for the loop.
            def nth(index: Array, state: State) -> tuple[State, Metrics]:
                batch = jax.tree.map(lambda x: x[:, index], batches)
                return self._step(state, batch, tables, constants, seed)

            nothing = jax.tree.map(jnp.zeros_like, nth.eval_shape(count, state)[1])
            state, metrics = lax.fori_loop(0, count, lambda i, last: nth(i, last[0]), (state, nothing))
        return state, metrics | {"stop": stop.any()}

    def _with_features(self, batch: Batch | None, table: Float[Array, "rows feature"] | None) -> Batch | None:
        if batch is None or table is None:
            return batch
        features = look_up(table, jnp.asarray(batch.regions.features), self._placement)
        return batch._replace(regions=batch.regions._replace(features=features))

    def _step(
        self, state: State, batches: Batches, tables: Tables, constants: Any, seed: UInt32[Array, ""]
    ) -> tuple[State, Metrics]:
        batches = Batches(*map(self._with_features, batches, tables))
        key = jax.random.fold_in(random_key(seed), state.step)
        gradients, metrics = self.gradients(state.weights, batches, constants, key)
        trained = self._trained(state.weights)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, trained)
        if self._placement.platform == "cpu":
            # Or the compiler would write out the squares that the norm shares with Adam.
            gradients = jax.tree.map(lax.optimization_barrier, gradients)
        metrics |= {
            "gradient_norm": jnp.sqrt(sum(jnp.vdot(x, x) for x in gradients.values())),
            "learning_rate": jnp.asarray(self._schedule(state.step)),
        }
        weights = state.weights | optax.apply_updates(trained, self._stage.boosted(updates))
        return State(state.step + 1, weights, optimizer), metrics

    def gradients(
        self, weights: Weights, batches: Batches, constants: Any, key: Key[Array, ""]
    ) -> tuple[Weights, Metrics]:
        """Of the weights that the stage trains. Microbatches, like devices, simply add up."""
        plan, placement, parts = self._stage.plan, self._placement, self._stage.plan.settings.microbatches
        # Gathering the weights leaves the compiler no reason to gather the batch instead.
        weights = lax.with_sharding_constraint(weights, placement.everywhere)

        def terms(trained: Weights, part: Batches, index: Array | int) -> Terms:
            network = Network.bind(plan.card, weights | trained, plan.dtype, placement.platform)
            return self._stage.loss(network, part, constants, nnx.Rngs(jax.random.fold_in(key, index)))

        # Only its divisors are used, which depend on the batch alone, so the compiler drops the rest.
        whole = terms({}, batches, 0) if parts > 1 else None

        def loss(trained: Weights, part: Batches, index: Array | int) -> tuple[Array, Metrics]:
            own = terms(trained, part, index)
            divisors = {name: jnp.maximum(term.divisor, 1) for name, term in (whole or own).items()}
            means = {name: term.total / divisors[name] for name, term in own.items()}
            weighted = [term.weight * means[name] for name, term in own.items() if term.weight]
            total = sum(weighted, jnp.float32(0))
            return total, {"loss": total, **means}

        def of_part(index: Array | int) -> tuple[Weights, Metrics]:
            # Every k-th row, so that each device keeps its own images.
            part = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:])[:, index], batches)
            part = lax.with_sharding_constraint(part, placement.by_image)
            return jax.grad(loss, has_aux=True)(self._trained(weights), part, index)

        if parts == 1:
            gradients, metrics = of_part(0)
        else:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_part, 0))
            gradients, metrics = lax.fori_loop(
                0, parts, lambda i, sums: jax.tree.map(jnp.add, sums, of_part(i)), zeros
            )
        # Whole first, or the compiler would gather the batch to fill each device's part of an embedding table.
        gradients = lax.with_sharding_constraint(gradients, placement.everywhere)
        return lax.with_sharding_constraint(gradients, placement.of_state(gradients)), metrics
