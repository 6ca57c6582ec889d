"""Multi-head attention (ReFormer eq. 4-6, ORT eq. 1-4), with ORT's geometric weights (eq. 8)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from reformer_jax.model.layers import Parts
from reformer_jax.model.matmul import precision_of
from reformer_jax.model.noise import Noise


class KeyValues(NamedTuple):
    """What attention looks at: an image's regions, or the tokens so far."""

    keys: Float[Array, "batch heads slots size"]
    values: Float[Array, "batch heads slots size"]

    def write(self, new: "KeyValues", slot: Int[Array, ""]) -> "KeyValues":
        return jax.tree.map(lambda old, part: lax.dynamic_update_slice_in_dim(old, part, slot, 2), self, new)


class _Attention(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        self.output = parts.linear(parts.config.width, parts.config.width)
        self.heads = parts.config.heads
        self.dropout = parts.config.dropout
        self.precision = precision_of(parts.dtype)

    def _split(
        self, x: Float[Array, "batch rows fused"], count: int
    ) -> list[Float[Array, "batch heads rows size"]]:
        x = x.reshape(*x.shape[:2], count * self.heads, -1).swapaxes(1, 2)
        return jnp.split(x, count, axis=1)

    def _attend(
        self,
        queries: Float[Array, "batch heads rows size"],
        source: KeyValues,
        visible: Bool[Array, "batch #rows slots"],
        noise: Noise,
        bias: Float[Array, "batch heads rows slots"] | float = 0.0,
    ) -> tuple[Float[Array, "batch rows width"], Float[Array, "batch heads rows slots"]]:
        scores = jnp.einsum(
            "bhqd,bhkd->bhqk",
            queries,
            source.keys,
            precision=self.precision,
            preferred_element_type=jnp.float32,
        )
        scores = jnp.where(visible[:, None], scores * queries.shape[-1] ** -0.5 + bias, -1e9)
        # A row that sees nothing, as in an image without boxes, attends to nothing rather than to padding.
        weights = jnp.where(visible[:, None], jax.nn.softmax(scores), 0)
        kept = noise.dropout(weights, self.dropout).astype(source.values.dtype)
        heads = jnp.einsum("bhqk,bhkd->bhqd", kept, source.values, precision=self.precision).swapaxes(1, 2)
        return heads.reshape(*heads.shape[:2], -1), weights


class RegionAttention(_Attention):
    """The encoder's self-attention. Adding log(w_G) to the scores is ORT's eq. 8."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.query_key_value = parts.linear(parts.config.width, parts.config.width, fused=3)
        self.extra_skip = parts.config.extra_skip

    def __call__(
        self,
        x: Float[Array, "batch regions width"],
        mask: Bool[Array, "batch regions"],
        log_box_weights: Float[Array, "batch heads regions regions"] | float,
        noise: Noise,
    ) -> tuple[Float[Array, "batch regions width"], Float[Array, "batch heads regions regions"]]:
        queries, keys, values = self._split(self.query_key_value(x), 3)
        heads, weights = self._attend(queries, KeyValues(keys, values), mask[:, None], noise, log_box_weights)
        return self.output(heads + x if self.extra_skip else heads), weights


class TokenAttention(_Attention):
    """The decoder's self-attention. Given a cache, it writes the new tokens at `slot` and reads it all."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.query_key_value = parts.linear(parts.config.width, parts.config.width, fused=3)

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        visible: Bool[Array, "batch tokens slots"],
        cache: KeyValues | None,
        slot: Int[Array, ""] | None,
        noise: Noise,
    ) -> tuple[Float[Array, "batch tokens width"], KeyValues]:
        queries, keys, values = self._split(self.query_key_value(x), 3)
        source = KeyValues(keys, values)
        if cache is not None and slot is not None:
            source = cache.write(source, slot)
        return self.output(self._attend(queries, source, visible, noise)[0]), source


class CrossAttention(_Attention):
    """From tokens to regions. An image is projected once, for all of its captions and steps."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.query = parts.linear(parts.config.width, parts.config.width)
        self.key_value = parts.linear(parts.config.width, parts.config.width, fused=2)

    def project(self, memory: Float[Array, "batch regions width"]) -> KeyValues:
        return KeyValues(*self._split(self.key_value(memory), 2))

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        source: KeyValues,
        mask: Bool[Array, "batch regions"],
        noise: Noise,
    ) -> tuple[Float[Array, "batch tokens width"], Float[Array, "batch heads tokens regions"]]:
        heads, weights = self._attend(self._split(self.query(x), 1)[0], source, mask[:, None], noise)
        return self.output(heads), weights
