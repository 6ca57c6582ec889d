"""A CPU's stand-ins for stock operations. They change no equation, and docs/results.md has each one's gain."""

import functools
import operator
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

from reformer_jax.config import ModelConfig, code_in
from reformer_jax.model.decoder import Decoder
from reformer_jax.model.encoder import Encoder
from reformer_jax.model.layers import Residual

Matmul = Callable[..., Array]  # Called as `lax.dot_general` is.


def cpu_compiler_options() -> dict[str, Any]:
    """Keeps the barriers below, which the compiler would drop, and spares it work that makes no step faster."""
    quick: dict[str, Any] = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
    if jax.__version_info__ >= (0, 10, 2):
        quick["xla_cpu_opt_preset"] = "CPU_OPT_PRESET_FAST_COMPILE"
    unset = {name: value for name, value in quick.items() if name not in os.environ.get("XLA_FLAGS", "")}
    return {"xla_disable_hlo_passes": "cse_barrier_expander", **unset}


def tune_for_cpu(network: nnx.Module, config: ModelConfig) -> None:
    """Sets the attributes through which layers are called, and take their matmul and their residual sum."""
    has_stock_matmul = nnx.All(
        nnx.Any(nnx.Linear, Decoder), lambda _, layer: layer.dot_general is lax.dot_general
    )
    # Between matmuls everything stays in float32, since a CPU has no other arithmetic in bfloat16.
    network.set_attributes(
        nnx.All(nnx.Linear, has_stock_matmul), dtype=jnp.float32, promote_dtype=_as_they_are
    )
    network.set_attributes(has_stock_matmul, dot_general=dot_general)
    network.set_attributes(Residual, add=add_once)
    if not code_in(config):  # A variant need not be a pure function of arrays.
        network.set_attributes(nnx.Any(Encoder, Decoder), run_layer=traced_once)


def _as_they_are(arrays: tuple[Array | None, ...], **_: Any) -> tuple[Array | None, ...]:
    return arrays


def traced_once(layer: nnx.Module, *arguments: Any) -> Any:
    """Calls a layer, `rngs` last, as a function that all of its stack share. The compiler then optimises only one."""
    outputs, draws = _call(layer, *arguments)
    if (rngs := arguments[-1]) is not None:
        rngs["dropout"].count[...] = draws
    return outputs


@jax.jit
def _call(layer: Any, *arguments: Any) -> tuple[Any, Array | None]:
    outputs, rngs = layer(*arguments), arguments[-1]
    return outputs, None if rngs is None else rngs["dropout"].count[...]


def is_tuned(decoder: Decoder) -> bool:
    return decoder.dot_general is not lax.dot_general


def token_layers(decoder: Decoder) -> list[Any]:
    """Those whose matmul runs once a pass, on each token by itself. A variant's may do anything, so it has none."""
    layers = []
    for layer in decoder.layers:
        layers += [layer.attention.query_key_value, layer.attention.output]
        if not decoder.has_variant:
            layers += [layer.cross_attention.query, layer.cross_attention.output]
        layers += [layer.feed_forward.expand, layer.feed_forward.contract]
    return [*layers, decoder]


def with_matmuls(decoder: Decoder, matmuls: list[Matmul]) -> Decoder:
    """A copy with one for each of its `token_layers`."""
    copy = nnx.clone(decoder)
    copy.run_layer = operator.call  # Its layers now differ.
    for layer, matmul in zip(token_layers(copy), matmuls, strict=True):
        layer.dot_general = matmul
    return copy


def flipped(weights: dict[str, Any], platform: str) -> dict[str, Any]:
    """Undoes itself. A program that is handed these, and flips them back, has nothing to transpose for decoding."""
    return {
        name: x.T if platform == "cpu" and name.startswith("decoder.") and name.endswith("kernel") else x
        for name, x in weights.items()
    }


def for_decoding(decoder: Decoder) -> Decoder:
    """A tuned decoder for a search, which cannot be differentiated.

    With few rows a matmul waits for its weights. The kernels read them in order only if an output's weights lie
    together, so they are transposed once for all steps.
    """

    def matmul(layer: Any) -> Matmul:
        weights = layer.output_table if layer is decoder else layer.kernel[...].T
        return functools.partial(_thin_matmul, lax.optimization_barrier(weights.astype(decoder.dtype)))

    if not is_tuned(decoder):
        return decoder
    return with_matmuls(decoder, [matmul(layer) for layer in token_layers(decoder)])


def _thin_matmul(
    weights: Float[Array, "outputs inputs"], x: Float[Array, "*rows inputs"], *_: Any, **__: Any
) -> Float[Array, "*rows outputs"]:
    rows = x.reshape(-1, x.shape[-1]).astype(weights.dtype)
    return _dot(rows, weights, True).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _unfused(x: Array) -> Array:
    return lax.optimization_barrier(x)


_unfused.defvjp(lambda x: (_unfused(x), None), lambda _, gradient: (_unfused(gradient),))


def add_once(x: Float[Array, "*shape"], y: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """XLA's CPU compiler fuses a sum into each consumer, and so repeats the whole residual stream many times."""
    return _unfused(x + y)


def dot_general(
    x: Float[Array, "*rows inputs"],
    kernel: Float[Array, "_ _"],
    axes: Any,
    known: Float[Array, "*rows outputs"] | None = None,
    **_: Any,
) -> Float[Array, "*rows outputs"]:
    """x @ kernel or x @ kernel.T, with a gradient whose matmuls all reach the CPU's fast kernels.

    It multiplies in the kernel's type. Where the product is `known`, only the gradient is computed.
    """
    is_transposed = tuple(axes[0][1]) == (1,)
    x_rows, known_rows = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), (x, known))
    rows = _matmul(is_transposed, x_rows.astype(jnp.float32), kernel, known_rows)
    return rows.reshape(*x.shape[:-1], -1)


def _dot(left: Array, right: Array, transposed: bool) -> Array:
    """Only a float32 result gets the processor's bfloat16 instructions."""
    return lax.dot_general(left, right, (((1,), (int(transposed),)), ((), ())), None, jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(transposed: bool, x: Array, kernel: Array, known: Array | None) -> Array:
    return _dot(x.astype(kernel.dtype), kernel, transposed) if known is None else known


def _forward(transposed: bool, x: Array, kernel: Array, known: Array | None) -> tuple[Array, Any]:
    x = lax.optimization_barrier(x.astype(kernel.dtype))
    return _matmul(transposed, x, kernel, known), (x, kernel)


def _backward(transposed: bool, saved: Any, gradient: Array) -> tuple[Array, Array, None]:
    x, kernel = saved
    gradient = lax.optimization_barrier(gradient.astype(x.dtype))
    # The fast kernels take a transposed right operand, but not a left one. Flat, it has only one layout.
    columns = lax.optimization_barrier(x.T.ravel()).reshape(x.T.shape)
    of_kernel = lax.optimization_barrier(_dot(columns, gradient, False)).astype(x.dtype)
    return _dot(gradient, kernel, not transposed), of_kernel.T if transposed else of_kernel, None


_matmul.defvjp(_forward, _backward)
