"""The pre-norm transformer that DINOv2, SigLIP and OWL-ViT share, and the vision transformer around it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from reformer_jax.detector.networks.layers import LayerNorm, Linear, Mlp, inner_linear, shares_trace
from reformer_jax.detector.networks.weights import Tensors

_Head = Float[Array, "batch tokens size"]

# By the names that Transformers' configs give them.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nnx.gelu, approximate=False),
    "gelu_pytorch_tanh": nnx.gelu,
    "quick_gelu": lambda x: x * nnx.sigmoid(1.702 * x),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the shapes of a transformer's tensors do not tell."""

    heads: int
    epsilon: float
    activation: Callable[[Array], Array]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Settings":
        if config["hidden_act"] not in ACTIVATIONS:
            raise ValueError(f"its hidden_act is none of {', '.join(ACTIVATIONS)}")
        heads = checked_heads(config["num_attention_heads"], config["hidden_size"])
        return cls(heads, float(config["layer_norm_eps"]), ACTIVATIONS[config["hidden_act"]])


def checked_heads(heads: int, width: int) -> int:
    if int(heads) < 1 or width % int(heads):
        raise ValueError(f"its attention heads do not divide its width, {width}")
    return int(heads)


class BlockNames(NamedTuple):
    """Where a checkpoint keeps a block's tensors."""

    norms: tuple[str, str]
    projections: tuple[str, str, str]
    output: str
    gains: tuple[str, ...] = ()


CLIP_NAMES = BlockNames(
    ("layer_norm1", "layer_norm2"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
)


class Block(nnx.Module):
    def __init__(self, layer: Tensors, settings: Settings, names: BlockNames = CLIP_NAMES) -> None:
        self.norms = nnx.List(LayerNorm(layer / name, settings.epsilon) for name in names.norms)
        self.query_key_value = inner_linear(*(layer / name for name in names.projections))
        self.output = inner_linear(layer / names.output)
        self.mlp = Mlp([layer / "mlp.fc1", layer / "mlp.fc2"], settings.activation, inner_linear)
        self.gains = nnx.List(nnx.Param(layer[name]) for name in names.gains)
        self.heads = settings.heads

    @shares_trace
    def __call__(
        self, x: Float[Array, "batch tokens width"], visible: Bool[Array, "tokens tokens"] | None = None
    ) -> Float[Array, "batch tokens width"]:
        attention_gain, mlp_gain = [gain[...] for gain in self.gains] or [1, 1]
        projected = self.query_key_value(self.norms[0](x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        heads = jnp.split(jnp.moveaxis(projected, 2, 0), 3)
        # One head's scores fit in a CPU's cache.
        at_once = None if jax.default_backend() == "cpu" else self.heads
        attended = jax.lax.map(lambda head: _attend(visible, *head), heads, batch_size=at_once)
        x += self.output(jnp.moveaxis(attended, 0, 2).reshape(x.shape)) * attention_gain
        return x + self.mlp(self.norms[1](x)) * mlp_gain


def _attend(visible: Bool[Array, "tokens tokens"] | None, query: _Head, key: _Head, value: _Head) -> _Head:
    scores = query / math.sqrt(query.shape[-1]) @ key.mT
    scores = scores if visible is None else jnp.where(visible, scores, -jnp.inf)
    # A softmax, divided only after the product, where there are fewer numbers.
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights @ value / weights.sum(axis=-1, keepdims=True)


class VisionTransformer(nnx.Module):
    """Dosovitskiy et al. 2021, at any size of picture.

    Args:
        patches: The convolution that embeds a patch.
        positions: A row for the class token, if there is one, then for each patch of a square picture.
    """

    def __init__(
        self,
        patches: Tensors,
        positions: Float[np.ndarray, "tokens width"],
        blocks: list[Block],
        last_norm: LayerNorm,
        class_token: Float[np.ndarray, "*ones width"] | None = None,
        first_norm: LayerNorm | None = None,
    ) -> None:
        self.patch = patches["weight"].shape[-1]
        self.from_patch = Linear(patches, bias=first_norm is None)  # CLIP's has a norm in its place.
        side = math.isqrt(len(positions))
        self.class_token = None if class_token is None else nnx.Param(class_token.ravel() + positions[0])
        self.positions = nnx.Param(positions[-side * side :].reshape(side, side, -1))
        self.first_norm, self.blocks, self.last_norm = first_norm, nnx.List(blocks), last_norm

    def __call__(
        self, image: Float[Array, "batch height width 3"]
    ) -> tuple[Float[Array, "batch y x channels"], Float[Array, "batch channels"] | None]:
        """A map with a cell for each patch, and the class token, which sums the image up."""
        batch, rows, columns = len(image), image.shape[1] // self.patch, image.shape[2] // self.patch
        patches = image.reshape(batch, rows, self.patch, columns, self.patch, 3).transpose(0, 1, 3, 5, 2, 4)
        positions = self.positions[...]
        if positions.shape[:2] != (rows, columns):
            resamplers = (_bicubic(len(positions), cells) for cells in (rows, columns))
            positions = jnp.einsum("yi,xj,ijc->yxc", *resamplers, positions)
        x = self.from_patch(patches.reshape(batch, rows * columns, -1))
        x += positions.reshape(rows * columns, -1)
        if self.class_token is not None:
            x = jnp.concatenate([jnp.tile(self.class_token[...], (batch, 1, 1)), x], axis=1)
        if self.first_norm is not None:
            x = self.first_norm(x)
        for block in self.blocks:
            x = block(x)
        x = self.last_norm(x)
        cells = x[:, -rows * columns :].reshape(batch, rows, columns, -1)
        return cells, None if self.class_token is None else x[:, 0]


def _bicubic(inputs: int, outputs: int) -> Float[np.ndarray, "outputs inputs"]:
    """Resamples as PyTorch does. `jax.image.resize` has another kernel, and treats the edges otherwise."""
    a = -0.75
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    weights = np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
    return np.einsum("ot,oti->oi", weights, np.eye(inputs)[taps.clip(0, inputs - 1)]).astype(np.float32)
