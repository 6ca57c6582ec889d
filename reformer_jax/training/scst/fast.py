"""Drawing the captions of a self-critical step, and keeping what their gradient can use again."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from reformer_jax.config import ModelConfig
from reformer_jax.model import speedups
from reformer_jax.model.attention import Memory
from reformer_jax.model.decoder import Decoded, Decoder
from reformer_jax.model.decoding.prefixes import Rules
from reformer_jax.model.decoding.sampling import sample
from reformer_jax.model.randomness import key_by_slot

Products = list[Float[Array, "batch slots _"]]


class Rollout(NamedTuple):
    """Sampled captions, END from their end on.

    Attributes:
        products: What each of the decoder's `token_layers` gave, by slot of the cache. Only a CPU keeps them,
            since only there has it been measured to beat multiplying again.
    """

    tokens: Int[Array, "batch captions max_words"]
    log_probabilities: Float[Array, "batch captions"]
    products: Products


def roll_out(
    decoder: Decoder,
    memory: Memory,
    seeds: UInt32[Array, " batch"],
    samples: int,
    with_greedy: bool = False,
    with_dropout: bool = False,
) -> Rollout:
    """`with_greedy` adds the greedy caption last. It never has dropout, so then it takes a pass of its own."""
    if with_greedy and with_dropout:
        drawn = roll_out(decoder, memory, seeds, samples, with_dropout=True)
        speakers = [(speedups.for_decoding(decoder, len(seeds)), memory)]
        greedy, _ = sample(speakers, seeds, 0, Rules(), with_greedy=True)
        return Rollout(
            jnp.concatenate([drawn.tokens, greedy.tokens], axis=1),
            jnp.concatenate([drawn.log_probabilities, greedy.log_probabilities], axis=1),
            drawn.products,
        )
    quick = speedups.for_decoding(decoder, len(seeds) * (samples + with_greedy))
    speaker = _Recorder(quick, seeds if with_dropout else None)
    captions, [(_, products)] = sample([(speaker, memory)], seeds, samples, Rules(), with_greedy=with_greedy)
    return Rollout(*captions, products)


def masks(decoder: Decoder, seeds: UInt32[Array, " batch"], first_slot: Int[Array, ""] | int = 0) -> nnx.Rngs:
    """A device's dropout, which follows from the seed of its first image."""
    key = key_by_slot(seeds[0], first_slot)
    # A variant's draws need not have an axis of tokens, so each of its steps takes a key of its own.
    return nnx.Rngs(jax.random.fold_in(key, first_slot) if speedups.has_variant(decoder) else key)


def replaying(decoder: Decoder, products: Products) -> Decoder:
    """The decoder for one pass over the tokens that gave these products. It multiplies only for its gradient."""
    matmuls: list[speedups.Matmul] = [functools.partial(speedups.dot_general, known=x) for x in products]
    return speedups.with_matmuls(decoder, matmuls) if products else decoder


@dataclasses.dataclass
class _Recorder:
    """A `Speaker` whose cache is the decoder's, and the products."""

    decoder: Decoder
    dropout_seeds: UInt32[Array, " batch"] | None

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    @property
    def _layers(self) -> list[Any]:
        return speedups.token_layers(self.decoder) if speedups.is_tuned(self.decoder) else []

    def empty_cache(self, batch: int, slots: int) -> tuple[Any, Products]:
        def empty(layer: Any) -> Array:
            if layer is self.decoder:
                return jnp.zeros((batch, slots, len(layer.output_bias[...])), jnp.float32)
            return jnp.zeros((batch, slots, layer.out_features), layer.dtype)

        return self.decoder.empty_cache(batch, slots), [empty(layer) for layer in self._layers]

    def extend(
        self,
        memory: Memory,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "#batch #tokens"],
        visible: Bool[Array, "batch tokens slots"],
        cache: tuple[Any, Products],
        slot: Int[Array, ""],
    ) -> Decoded:
        key_values, products = cache[0], list(cache[1])

        def recorded(index: int, matmul: speedups.Matmul, *arguments: Any, **options: Any) -> Array:
            product = matmul(*arguments, **options)
            products[index] = lax.dynamic_update_slice_in_dim(products[index], product, slot, axis=1)
            return product

        matmuls: list[speedups.Matmul] = [
            functools.partial(recorded, index, layer.dot_general) for index, layer in enumerate(self._layers)
        ]
        decoder = speedups.with_matmuls(self.decoder, matmuls) if matmuls else self.decoder
        rngs = None if self.dropout_seeds is None else masks(decoder, self.dropout_seeds, slot)
        decoded = decoder.extend(memory, tokens, positions, visible, key_values, slot, rngs)
        return decoded._replace(cache=(decoded.cache, products))  # type: ignore[arg-type]
