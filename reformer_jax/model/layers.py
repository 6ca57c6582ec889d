"""The small pieces that the encoder, the decoder and the heads share."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from reformer_jax.config import ModelConfig
from reformer_jax.model.noise import Noise, uniform


@dataclasses.dataclass(frozen=True)
class Parts:
    """Makes layers with one initialisation and matmul type. Weights and norms are always float32."""

    config: ModelConfig
    dtype: jnp.dtype
    noise: Noise
    rngs: nnx.Rngs = dataclasses.field(default_factory=lambda: nnx.Rngs(0))  # Flax asks for them; unused.

    @property
    def precision(self) -> lax.Precision | None:
        # An accelerator rounds float32 matmuls unless told not to.
        return lax.Precision.HIGHEST if self.dtype == jnp.float32 else None

    def linear(self, inputs: int, outputs: int, *, fused: int = 1, bias: bool = True) -> nnx.Linear:
        """`fused` Xavier-initialised maps of the same input, side by side in one matmul."""
        return nnx.Linear(
            inputs,
            fused * outputs,
            use_bias=bias,
            kernel_init=lambda _key, shape, _dtype=None: self._draw(shape, (2 / (inputs + outputs)) ** 0.5),
            dtype=self.dtype,
            precision=self.precision,
            rngs=self.rngs,
        )

    def table(self, rows: int, width: int, std: float) -> nnx.Param:
        return nnx.Param(self._draw((rows, width), std))

    def norm(self) -> nnx.LayerNorm:
        return nnx.LayerNorm(self.config.width, use_fast_variance=False, dtype=jnp.float32, rngs=self.rngs)

    def _draw(self, shape: Sequence[int], std: float) -> Float[Array, "..."]:
        return (2 * uniform(self.noise.bits(shape)) - 1) * (std * 3**0.5)


class FeedForward(nnx.Module):
    """Two linear maps around a ReLU (ReFormer eq. 7, ORT eq. 5)."""

    def __init__(self, parts: Parts, inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> None:
        self.expand = parts.linear(inputs, hidden)
        self.contract = parts.linear(hidden, outputs)
        self.dropout = dropout

    def __call__(self, x: Float[Array, "*rows inputs"], noise: Noise) -> Float[Array, "*rows outputs"]:
        return self.contract(noise.dropout(jax.nn.relu(self.expand(x)), self.dropout))


def position_encoding(
    positions: Int[Array, "*shape"], count: int, width: int
) -> Float[Array, "*shape width"]:
    """The transformer's interleaved sines and cosines, for positions below `count`."""
    angles = np.arange(count)[:, None] * 10_000.0 ** (-np.arange(0, width, 2) / width)
    table = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(count, width)
    return jnp.take(jnp.asarray(table, jnp.float32), positions, axis=0, mode="clip")
