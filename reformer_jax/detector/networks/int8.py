"""Products in 8-bit integers, which a CPU with VNNI computes over three times as fast as those in float32.

Weights are rounded once, and inputs as they come. So nothing is calibrated, and no photograph depends on another.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jaxtyping import Array, Float, Int8, Int32, UInt8

from reformer_jax.detector.networks.weights import Tensors

_MIXED_CHANNELS = 32
_TINY = 1e-30  # The step of what is all zeros.


class Kernel(nnx.Module):
    """Each output's weights have a step of their own."""

    def __init__(self, weight: Float[np.ndarray, "outputs inputs"]) -> None:
        steps = np.abs(weight).max(axis=1) / 127 + _TINY
        self.counts = nnx.Param(np.rint(weight / steps[:, None]).astype(np.int8))
        self.steps = nnx.Param(steps)

    def __call__(self, x: UInt8[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        sums = dot(x.reshape(-1, x.shape[-1]), self.counts[...])
        return sums.reshape(*x.shape[:-1], -1) * self.steps[...]

    def convolve(
        self, x: Float[Array, "batch y x inputs"], windows: Callable[[Array], Array]
    ) -> Float[Array, "batch y2 x2 outputs"]:
        """Of a ReLU's output. It is rounded before `windows` copies it."""
        step = x.max(axis=(1, 2, 3), keepdims=True) / 255 + _TINY
        return self(windows((x * (1 / step) + 0.5).astype(jnp.uint8))) * step


class Linear(nnx.Module):
    """A transformer's few huge channels would set a token's step, and leave the others almost no bits.

    So inputs and weights are turned by the same Hadamard matrix, which spreads those channels and keeps the
    product (Ashkboos et al. 2024).
    """

    def __init__(self, *layers: Tensors) -> None:
        self.kernel = Kernel(_turned(np.concatenate([layer["weight"] for layer in layers])))
        self.of_zero = nnx.Param(128 * self.kernel.counts[...].sum(1, np.float32) * self.kernel.steps[...])
        self.bias = nnx.Param(np.concatenate([layer["bias"] for layer in layers]))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        x = _turned(x)
        step = jnp.abs(x).max(axis=-1, keepdims=True) / 127 + _TINY
        rounded = (x * (1 / step) + 128.5).astype(jnp.uint8)
        return (self.kernel(rounded) - self.of_zero[...]) * step + self.bias[...]


def _turned(x: Any) -> Any:
    size = math.gcd(x.shape[-1], _MIXED_CHANNELS)
    hadamard = np.ones((1, 1), np.float32)
    while len(hadamard) < size:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / math.sqrt(2)
    return (x.reshape(-1, size) @ hadamard).reshape(x.shape)


def dot(
    rows: UInt8[Array, "rows inputs"], counts: Int8[Array, "outputs inputs"]
) -> Int32[Array, "rows outputs"]:
    """VNNI multiplies unsigned by signed bytes. `lax.dot_general` would first widen such a pair to 32 bits."""
    return _dot.bind(rows, counts)


def _lower(context: mlir.LoweringRuleContext, rows: ir.Value, counts: ir.Value) -> list[ir.Value]:
    sums = ir.RankedTensorType.get(context.avals_out[0].shape, ir.IntegerType.get_signless(32))
    return [stablehlo.dot_general(sums, rows, counts, stablehlo.DotDimensionNumbers.get([], [], [1], [1]))]


_dot = core.Primitive("uint8_times_int8")
_dot.def_abstract_eval(lambda rows, counts: jax.core.ShapedArray((rows.shape[0], counts.shape[0]), np.int32))
mlir.register_lowering(_dot, _lower)
