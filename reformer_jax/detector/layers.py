"""The pieces that the pretrained networks share."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.hub import Tensors

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def normalized(pixels: UInt8[Array, "*image 3"]) -> Float[Array, "*image 3"]:
    return (pixels.astype(jnp.float32) / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION


class Linear(nnx.Module):
    def __init__(self, tensors: Tensors) -> None:
        weight = tensors["weight"]
        self.kernel = nnx.Param(weight.reshape(len(weight), -1).T)
        self.bias = nnx.Param(tensors["bias"])

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return x @ self.kernel.get_value() + self.bias.get_value()


class LayerNorm(nnx.Module):
    def __init__(self, tensors: Tensors, epsilon: float = 1e-5) -> None:
        self.scale = nnx.Param(tensors["weight"])
        self.bias = nnx.Param(tensors["bias"])
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return nnx.standardize(x, epsilon=self.epsilon) * self.scale.get_value() + self.bias.get_value()
