"""Multi-head attention (ReFormer eq. 4-6, ORT eq. 1-4), with ORT's geometric weights (eq. 8)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from reformer_jax.config import ModelConfig
from reformer_jax.model.inputs import Regions
from reformer_jax.model.layers import dropout, linear


class KeyValues(NamedTuple):
    """What attention looks at: an image's regions, or the tokens so far."""

    keys: Float[Array, "batch heads slots size"]
    values: Float[Array, "batch heads slots size"]

    def write(self, new: "KeyValues", slot: Int[Array, ""]) -> "KeyValues":
        return jax.tree.map(lambda old, part: lax.dynamic_update_slice_in_dim(old, part, slot, 2), self, new)


class Memory(NamedTuple):
    """What the encoder hands to the decoder. Every path passes it on whole, and images are its first axis."""

    layers: list[KeyValues]  # The regions, as each decoder layer sees them.
    mask: Bool[Array, "batch regions"]
    boxes: Float[Array, "batch regions 4"]
    extras: Any = None  # `Encoded.extras`
    cue: Float[Array, "batch #tokens width"] | None = None  # What a steered caption is to be about.


class Attention(nnx.Module):
    """What the three kinds share."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.output = linear(config.width, config.width, rngs)

    def split(
        self, x: Float[Array, "batch rows fused"], count: int
    ) -> list[Float[Array, "batch heads rows size"]]:
        """`count` projections that lie side by side, each by head."""
        x = x.reshape(*x.shape[:2], count * self.config.heads, -1).swapaxes(1, 2)
        return jnp.split(x, count, axis=1)

    def attend(
        self,
        queries: Float[Array, "batch heads rows size"],
        source: KeyValues,
        visible: Bool[Array, "batch #rows slots"],
        bias: Float[Array, "batch #heads #rows slots"] | float,
        rngs: nnx.Rngs | None,
    ) -> tuple[Float[Array, "batch rows width"], Float[Array, "batch heads rows slots"]]:
        """softmax(QK^T / sqrt(size) + bias) V with the heads joined again, and that softmax."""
        precision = self.output.precision
        scores = jnp.einsum(
            "bhqd,bhkd->bhqk", queries, source.keys, precision=precision, preferred_element_type=jnp.float32
        )
        scores = jnp.where(visible[:, None], scores * queries.shape[-1] ** -0.5 + bias, -1e9)
        # A row that sees nothing, as in an image without boxes, attends to nothing rather than to padding.
        weights = jnp.where(visible[:, None], jax.nn.softmax(scores), 0)
        kept = dropout(weights, self.config.dropout, rngs).astype(source.values.dtype)
        heads = jnp.einsum("bhqk,bhkd->bhqd", kept, source.values, precision=precision).swapaxes(1, 2)
        return heads.reshape(*heads.shape[:2], -1), weights


class RegionAttention(Attention):
    """The encoder's self-attention. With log(w_G) as its `bias`, it is ORT's eq. 8."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.query_key_value = linear(config.width, config.width, rngs, fused=3)

    def __call__(
        self,
        x: Float[Array, "batch regions width"],
        regions: Regions,
        bias: Float[Array, "batch #heads #regions regions"] | float,
        rngs: nnx.Rngs | None,
    ) -> tuple[Float[Array, "batch regions width"], Float[Array, "batch heads regions regions"]]:
        queries, keys, values = self.split(self.query_key_value(x), 3)
        heads, weights = self.attend(queries, KeyValues(keys, values), regions.mask[:, None], bias, rngs)
        return self.output(heads + x if self.config.extra_skip else heads), weights


class TokenAttention(Attention):
    """The decoder's self-attention. Given a cache, it writes the new tokens at `slot` and reads it all."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.query_key_value = linear(config.width, config.width, rngs, fused=3)

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        visible: Bool[Array, "batch tokens slots"],
        cache: KeyValues | None,
        slot: Int[Array, ""] | None,
        rngs: nnx.Rngs | None,
    ) -> tuple[Float[Array, "batch tokens width"], KeyValues]:
        queries, keys, values = self.split(self.query_key_value(x), 3)
        source = KeyValues(keys, values)
        if cache is not None and slot is not None:
            source = cache.write(source, slot)
        return self.output(self.attend(queries, source, visible, 0.0, rngs)[0]), source


class CrossAttention(Attention):
    """From tokens to regions. An image is projected once, for all of its captions and steps."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.query = linear(config.width, config.width, rngs)
        self.key_value = linear(config.width, config.width, rngs, fused=2)

    def project(self, states: Float[Array, "batch regions width"]) -> KeyValues:
        return KeyValues(*self.split(self.key_value(states), 2))

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        source: KeyValues,
        memory: Memory,
        rngs: nnx.Rngs | None,
        bias: Float[Array, "batch #heads #tokens regions"] | float = 0.0,
    ) -> tuple[Float[Array, "batch tokens width"], Float[Array, "batch heads tokens regions"]]:
        """`source` is this layer's entry in `memory.layers`."""
        heads, weights = self.attend(
            self.split(self.query(x), 1)[0], source, memory.mask[:, None], bias, rngs
        )
        return self.output(heads), weights
