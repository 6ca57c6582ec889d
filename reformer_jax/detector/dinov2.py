"""DINOv2's vision transformer (Oquab et al. 2023) for inference. It describes boxes, and finds none."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.checkpoint import Dinov2Checkpoint
from reformer_jax.detector.hub import Tensors
from reformer_jax.detector.layers import LayerNorm, Linear, normalized

_PATCH = 14


class Block(nnx.Module):
    def __init__(self, layer: Tensors, heads: int, epsilon: float) -> None:
        self.attention_norm = LayerNorm(layer / "norm1", epsilon)
        self.projections = nnx.List(
            Linear(layer / "attention.attention" / name) for name in ("query", "key", "value")
        )
        self.output = Linear(layer / "attention.output.dense")
        self.attention_gain = nnx.Param(layer["layer_scale1.lambda1"])
        self.feed_forward_norm = LayerNorm(layer / "norm2", epsilon)
        self.widen = Linear(layer / "mlp.fc1")
        self.narrow = Linear(layer / "mlp.fc2")
        self.feed_forward_gain = nnx.Param(layer["layer_scale2.lambda1"])
        self.heads = heads

    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens width"]:
        normed = self.attention_norm(x)
        query, key, value = (
            projection(normed).reshape(*x.shape[:2], self.heads, -1) for projection in self.projections
        )
        attended = nnx.dot_product_attention(query, key, value).reshape(x.shape)
        x += self.output(attended) * self.attention_gain.get_value()
        hidden = nnx.gelu(self.widen(self.feed_forward_norm(x)), approximate=False)
        return x + self.narrow(hidden) * self.feed_forward_gain.get_value()


class Dinov2(nnx.Module):
    def __init__(self, checkpoint: Dinov2Checkpoint) -> None:
        tensors = checkpoint.tensors
        self.from_patch = Linear(tensors / "embeddings.patch_embeddings.projection")
        positions = tensors["embeddings.position_embeddings"][0]
        side = math.isqrt(len(positions) - 1)
        self.class_token = nnx.Param(tensors["embeddings.cls_token"] + positions[0])
        self.positions = nnx.Param(positions[1:].reshape(side, side, -1))
        self.blocks = nnx.List(
            Block(layer, checkpoint.heads, checkpoint.epsilon)
            for layer in (tensors / "encoder.layer").numbered()
        )
        self.norm = LayerNorm(tensors / "layernorm", checkpoint.epsilon)

    def __call__(
        self, pixels: UInt8[Array, "batch height width 3"]
    ) -> tuple[Float[Array, "batch y x channels"], Float[Array, "batch channels"]]:
        """A map with a cell for each patch, and the class token, which sums the image up."""
        batch, rows, columns = len(pixels), pixels.shape[1] // _PATCH, pixels.shape[2] // _PATCH
        patches = (
            normalized(pixels).reshape(batch, rows, _PATCH, columns, _PATCH, 3).transpose(0, 1, 3, 5, 2, 4)
        )
        table = self.positions.get_value()
        positions = jnp.einsum(
            "yi,xj,ijc->yxc", _bicubic(len(table), rows), _bicubic(len(table), columns), table
        )
        x = self.from_patch(patches.reshape(batch, rows * columns, -1)) + positions.reshape(
            rows * columns, -1
        )
        x = jnp.concatenate([jnp.repeat(self.class_token.get_value(), batch, axis=0), x], axis=1)
        for block in self.blocks:
            x = block(x)
        x = self.norm(x)
        return x[:, 1:].reshape(batch, rows, columns, -1), x[:, 0]


def _bicubic(inputs: int, outputs: int) -> Float[np.ndarray, "outputs inputs"]:
    """Resamples as PyTorch does. `jax.image.resize` has another kernel, and treats the edges otherwise."""
    a = -0.75
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("ot,oti->oi", weights, np.eye(inputs)[taps.clip(0, inputs - 1)]).astype(np.float32)
