"""The matmul that every layer uses, and the one hint that XLA's CPU compiler needs.

That compiler fuses elementwise work into each of its consumers. Along a residual stream, and above all
into the transposes that weight gradients need, this repeats the work many times over, in a bad memory
order, and slows compiling too. `settled` marks values that should be computed once. It does nothing on an
accelerator, and on a CPU only under `runtime.compiler_options`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float


@jax.jit
def _barrier(x: Array) -> Array:
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


@jax.custom_vjp
def settled(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`x`, with no fusion across it or across its gradient."""
    return _barrier(x)


settled.defvjp(lambda x: (_barrier(x), None), lambda _, gradient: (_barrier(gradient),))


def precision_of(dtype: jnp.dtype) -> lax.Precision | None:
    """An accelerator rounds float32 matmuls unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def project(
    x: Float[Array, "*rows inputs"],
    kernel: Float[Array, "_ _"],
    dtype: jnp.dtype,
    transposed: bool = False,
    result: DTypeLike | None = None,
) -> Float[Array, "*rows outputs"]:
    """x @ kernel, or x @ kernel.T, as one two-dimensional matmul of `dtype` inputs, rounded to `result`."""
    rows = x.astype(dtype).reshape(-1, x.shape[-1])
    return _matmul(rows, kernel.astype(dtype), transposed, result).reshape(*x.shape[:-1], -1)


def _dot(left: Array, right: Array, transposed: bool, result: DTypeLike | None = None) -> Array:
    axes = ((1,), (int(transposed),)), ((), ())
    return lax.dot_general(left, right, axes, precision_of(left.dtype), result)


def _forward(
    x: Array, kernel: Array, transposed: bool, result: DTypeLike | None
) -> tuple[Array, tuple[Array, Array]]:
    x = _barrier(x)
    return _dot(x, kernel, transposed, result), (x, kernel)


def _backward(
    transposed: bool, _: DTypeLike | None, saved: tuple[Array, Array], gradient: Array
) -> tuple[Array, Array]:
    x, kernel = saved
    gradient = _barrier(gradient.astype(x.dtype))
    # The fast CPU kernels take a transposed right operand, but not a left one.
    kernel_gradient = _barrier(_dot(_barrier(x.T), gradient, False))
    return _dot(gradient, kernel, not transposed), kernel_gradient.T if transposed else kernel_gradient


_matmul = functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))(_dot)
_matmul.defvjp(_forward, _backward)
