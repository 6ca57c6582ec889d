"""SigLIP's image tower (Zhai et al. 2023) for inference. Its own pooling head describes any part of a picture."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.networks.layers import LayerNorm, Linear, Mlp
from reformer_jax.detector.networks.transformer import Block, Settings, VisionTransformer
from reformer_jax.detector.networks.weights import Checkpoint

# A config leaves out what equals Transformers' default.
_DEFAULTS = {
    "hidden_size": 768,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def _settings(checkpoint: Checkpoint) -> Settings:
    with checkpoint.config(model_type="siglip") as config:
        return Settings.of(_DEFAULTS | config["vision_config"])


def trained_size(checkpoint: Checkpoint) -> int:
    """The side of the squares that it was trained on."""
    tensors = checkpoint.tensors / "vision_model.embeddings"
    return tensors["patch_embedding.weight"].shape[-1] * math.isqrt(len(tensors["position_embedding.weight"]))


class Siglip(nnx.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings, tensors = _settings(checkpoint), checkpoint.tensors / "vision_model"
        self.transformer = VisionTransformer(
            tensors / "embeddings.patch_embedding",
            tensors["embeddings.position_embedding.weight"],
            [Block(layer, settings) for layer in (tensors / "encoder.layers").numbered()],
            LayerNorm(tensors / "post_layernorm", settings.epsilon),
        )

    def __call__(self, pixels: UInt8[Array, "batch size size 3"]) -> tuple[Float[Array, "batch y x width"]]:
        return (self.transformer(pixels.astype(jnp.float32) / 127.5 - 1)[0],)


class SiglipHead(nnx.Module):
    """One learned query attends to the patches. Over the whole picture, that is SigLIP's image embedding."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tensors, settings = checkpoint.tensors / "vision_model.head", _settings(checkpoint)
        to_query, to_key, to_value = np.split(tensors["attention.in_proj_weight"], 3)
        query_bias, _, value_bias = np.split(tensors["attention.in_proj_bias"], 3)
        query = (to_query @ tensors["probe"].ravel() + query_bias).reshape(settings.heads, -1)
        # The query is fixed, so it folds into the keys' map. Their bias shifts all logits alike.
        to_logits = np.einsum("hd,hdw->wh", query, to_key.reshape(*query.shape, -1))
        self.to_logits = nnx.Param(to_logits / math.sqrt(query.shape[1]))
        self.to_value, self.value_bias = nnx.Param(to_value.T), nnx.Param(value_bias)
        self.output = Linear(tensors / "attention.out_proj")
        self.norm = LayerNorm(tensors / "layernorm", settings.epsilon)
        self.mlp = Mlp([tensors / "mlp.fc1", tensors / "mlp.fc2"], settings.activation)

    def __call__(
        self, patches: Float[Array, "cells width"], shares: Float[Array, "regions cells"]
    ) -> Float[Array, "regions width"]:
        """A patch draws a region's attention in proportion to its share of the region."""
        logits = (patches @ self.to_logits[...]).T
        values = patches @ self.to_value[...] + self.value_bias[...]
        weights = nnx.softmax(logits[:, None] + jnp.log(shares))
        attended = jnp.einsum("hrc,chd->rhd", weights, values.reshape(len(patches), len(logits), -1))
        x = self.output(attended.reshape(len(shares), -1))
        return x + self.mlp(self.norm(x))
