"""The pieces that the pretrained networks share."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.networks import int8
from reformer_jax.detector.networks.weights import Tensors

Colour = tuple[float, float, float]

shares_trace = jax.jit  # Among layers of one shape.


def normalized(
    pixels: UInt8[Array, "*image 3"],
    mean: Colour = (0.485, 0.456, 0.406),
    deviation: Colour = (0.229, 0.224, 0.225),
) -> Float[Array, "*image 3"]:
    """By default with ImageNet's statistics."""
    return (pixels.astype(jnp.float32) / 255 - np.array(mean, np.float32)) / np.array(deviation, np.float32)


def corners(boxes: Float[Array, "*batch 4"]) -> Float[Array, "*batch 4"]:
    """From centres and sizes."""
    centres, sizes = jnp.split(boxes, 2, axis=-1)
    return jnp.concatenate([centres - sizes / 2, centres + sizes / 2], axis=-1)


def product(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "outputs inputs"]
) -> Float[Array, "*batch outputs"]:
    """In the kernel's type. A CPU uses its bfloat16 instructions only for two matrices and a float32 result."""
    rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    return jnp.einsum("mi,oi->mo", rows, kernel, preferred_element_type=jnp.float32).reshape(
        *x.shape[:-1], -1
    )


class Linear(nnx.Module):
    """One layer of a checkpoint, or several that read the same input, side by side."""

    def __init__(self, *layers: Tensors, bias: bool = True) -> None:
        weight = np.concatenate([layer["weight"] for layer in layers], dtype=layers[0].checkpoint.float_type)
        self.kernel = nnx.Param(weight.reshape(len(weight), -1))
        self.bias = nnx.Param(np.concatenate([layer["bias"] for layer in layers])) if bias else None

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = product(x, self.kernel[...])
        return y if self.bias is None else y + self.bias[...]


def inner_linear(*layers: Tensors) -> Linear | int8.Linear:
    """One of the large layers inside a transformer. Those that read pixels or write boxes need more than 8 bits."""
    return int8.Linear(*layers) if layers[0].checkpoint.dtype == np.int8 else Linear(*layers)


class Mlp(nnx.Module):
    def __init__(
        self,
        layers: Iterable[Tensors],
        activation: Callable[[Array], Array] = nnx.relu,
        linear: Callable[[Tensors], Callable[[Array], Array]] = Linear,
    ) -> None:
        self.layers = nnx.List(map(linear, layers))
        self.activation = activation

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        *hidden_layers, last_layer = self.layers
        for layer in hidden_layers:
            x = self.activation(layer(x))
        return last_layer(x)


class LayerNorm(nnx.Module):
    def __init__(self, tensors: Tensors, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(tensors["weight"])
        self.bias = nnx.Param(tensors["bias"])
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return nnx.standardize(x, epsilon=self.epsilon) * self.scale[...] + self.bias[...]
