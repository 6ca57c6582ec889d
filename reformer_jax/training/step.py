"""The training step: one compiled, sharded function of the state and a batch."""

import functools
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
from reformer_jax.runtime import signals
from reformer_jax.runtime.compiling import Program
from reformer_jax.training.feed import Dispatch
from reformer_jax.training.optimizer import learning_rate, optimizer
from reformer_jax.training.stages import Batches, Stage
from reformer_jax.training.stages.losses import Terms

Metrics = dict[str, Float[Array, ""]]
Tables = tuple[Float[Array, "rows feature"] | None, ...]  # `Stage.tables`, on the devices.


class State(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    optimizer: optax.OptState


class Trainer:
    """Minimises a stage's loss."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._placement = stage, stage.placement
        self._schedule = learning_rate(stage.settings, stage.steps, stage.order.steps_per_epoch)
        self._optimizer = optimizer(stage.settings, self._schedule)
        shapes = jax.eval_shape(self._start, Network.shapes(stage.card))
        self._shardings = self._placement.of_state(shapes)
        self.state_shapes: State = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        by_image, everywhere = self._placement.by_image, self._placement.everywhere
        self.program = Program(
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
        return self.program(state, *self._arguments(dispatch))

    def compile_ahead(self, dispatch: Dispatch) -> None:
        self.program.compile_ahead(self.state_shapes, *self._arguments(dispatch))

    def _arguments(self, dispatch: Dispatch) -> tuple[Any, ...]:
        counts, constants, seed = self._shared
        stop = self._stop_flags[signals.pending() > 0]
        return dispatch.batches, counts[dispatch.steps], self._tables, constants, seed, stop

    @functools.cached_property
    def _shared(self) -> Any:
        counts = [np.asarray(count, np.int32) for count in range(self._stage.config.steps_per_dispatch + 1)]
        shared = counts, self._stage.constants, np.asarray(self._stage.seed, np.uint32)
        return self._placement.put_state(shared, jax.tree.map(lambda _: self._placement.everywhere, shared))

    @functools.cached_property
    def _tables(self) -> Tables:
        return tuple(table.put(self._placement) if table else None for table in self._stage.tables)

    @functools.cached_property
    def _stop_flags(self) -> list[Bool[Array, " devices"]]:
        """One rides along with each step, so that hosts agree on a signal without a collective of their own."""
        devices = len(self._placement.local_rows(self._placement.size))
        return [self._placement.put_rows(np.full(devices, is_on)) for is_on in (False, True)]

    def _trained(self, weights: Weights) -> Weights:
        return {
            name: x for name, x in weights.items() if not name.startswith((*self._stage.frozen, STANDARDIZER))
        }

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
        if self._stage.config.steps_per_dispatch == 1:
            state, metrics = self._step(state, batches, tables, constants, seed)
        else:

            @jax.jit  # So that it is traced once, for its shapes and for the loop.
            def nth(index: Array, state: State) -> tuple[State, Metrics]:
                return self._step(
                    state, jax.tree.map(lambda x: x[:, index], batches), tables, constants, seed
                )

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
        return State(
            state.step + 1, state.weights | optax.apply_updates(trained, updates), optimizer
        ), metrics

    def gradients(
        self, weights: Weights, batches: Batches, constants: Any, key: Key[Array, ""]
    ) -> tuple[Weights, Metrics]:
        """Of the weights that the stage trains. Microbatches, like devices, simply add up."""
        stage, placement, parts = self._stage, self._placement, self._stage.settings.microbatches
        # Gathering the weights leaves the compiler no reason to gather the batch instead.
        weights = lax.with_sharding_constraint(weights, placement.everywhere)

        def terms(trained: Weights, part: Batches, index: Array | int) -> Terms:
            network = Network.bind(stage.card, weights | trained, stage.dtype, placement.platform)
            return stage.loss(network, part, constants, nnx.Rngs(jax.random.fold_in(key, index)))

        def loss(trained: Weights, part: Batches, index: Array | int) -> tuple[Array, Metrics]:
            own = terms(trained, part, index)
            means = {
                name: term.total / jnp.maximum((whole or own)[name].divisor, 1) for name, term in own.items()
            }
            total = sum(
                (term.weight * means[name] for name, term in own.items() if term.weight), jnp.float32(0)
            )
            return total, {"loss": total, **means}

        def of_part(index: Array | int) -> tuple[Weights, Metrics]:
            # Every k-th row, so that each device keeps its own images.
            part = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:])[:, index], batches)
            part = lax.with_sharding_constraint(part, placement.by_image)
            return jax.grad(loss, has_aux=True)(self._trained(weights), part, index)

        # Only its divisors are used, which depend on the batch alone, so the compiler drops the rest.
        whole = terms({}, batches, 0) if parts > 1 else None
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
