"""The small pieces that the encoder, the decoder and the heads share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from reformer_jax.config import ModelConfig


def linear(inputs: int, outputs: int, rngs: nnx.Rngs, *, fused: int = 1, bias: bool = True) -> nnx.Linear:
    """`fused` Xavier-initialised maps of the same input, side by side in one matmul."""
    xavier = nnx.initializers.variance_scaling(2 * inputs / (inputs + outputs), "fan_in", "uniform")
    return nnx.Linear(inputs, fused * outputs, use_bias=bias, kernel_init=xavier, rngs=rngs)


def layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, use_fast_variance=False, rngs=rngs)


def closing_norm(config: ModelConfig, rngs: nnx.Rngs) -> Callable[[Array], Array]:
    """For a stack's output. With `post_norm` its last sublayer has normalised it already."""
    return _unchanged if config.post_norm else layer_norm(config.width, rngs)


def _unchanged(x: Array) -> Array:
    return x


def table(rows: int, width: int, std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), (rows, width)))


def dropout(x: Float[Array, "*shape"], rate: float, rngs: nnx.Rngs | None) -> Float[Array, "*shape"]:
    """Throughout the network, a call with `rngs` is training, and one without drops nothing."""
    return x if rngs is None else nnx.Dropout(rate)(x, rngs=rngs)


class Residual(nnx.Module):
    """The skip connection around a sublayer f, with its layer norm.

    Both papers describe norm(x + f(x)), which is `post_norm`. ORT's code computes x + f(norm(x)).
    """

    def __init__(self, config: ModelConfig) -> None:
        self.rate, self.post_norm = config.dropout, config.post_norm
        self.add: Callable[[Array, Array], Array] = jnp.add

    def input(self, x: Float[Array, "*shape"], norm: nnx.LayerNorm) -> Float[Array, "*shape"]:
        """What the sublayer reads."""
        return x if self.post_norm else norm(x)

    def __call__(
        self,
        x: Float[Array, "*shape"],
        update: Float[Array, "*shape"],
        norm: nnx.LayerNorm,
        rngs: nnx.Rngs | None,
    ) -> Float[Array, "*shape"]:
        x = self.add(x, dropout(update, self.rate, rngs))
        return norm(x) if self.post_norm else x


class FeedForward(nnx.Module):
    """Two linear maps around a ReLU (ReFormer eq. 7, ORT eq. 5)."""

    def __init__(self, inputs: int, hidden: int, outputs: int, rngs: nnx.Rngs, rate: float = 0.0) -> None:
        self.expand = linear(inputs, hidden, rngs)
        self.contract = linear(hidden, outputs, rngs)
        self.rate = rate

    def __call__(
        self, x: Float[Array, "*rows inputs"], rngs: nnx.Rngs | None = None
    ) -> Float[Array, "*rows outputs"]:
        return self.contract(dropout(jax.nn.relu(self.expand(x)), self.rate, rngs))


def position_encoding(
    positions: Int[Array, "*shape"], count: int, width: int
) -> Float[Array, "*shape width"]:
    """The transformer's interleaved sines and cosines, for positions below `count`."""
    angles = np.arange(count)[:, None] * 10_000.0 ** (-np.arange(0, width, 2) / width)
    rows = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(count, width)
    return jnp.take(jnp.asarray(rows, jnp.float32), positions, axis=0, mode="clip")
