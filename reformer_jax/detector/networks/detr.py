"""DETR (Carion et al. 2020) for inference: a fixed set of boxes from a ResNet's feature map."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.networks.layers import LayerNorm, Linear, Mlp, corners, inner_linear, shares_trace
from reformer_jax.detector.networks.resnet import ResNet
from reformer_jax.detector.networks.transformer import checked_heads
from reformer_jax.detector.networks.weights import Checkpoint, Tensors


class Attention(nnx.Module):
    """Attention with its skip and norm. Positions are added to queries and keys, but not to values."""

    def __init__(self, layer: Tensors, name: str, heads: int) -> None:
        self.query = Linear(layer / name / "q_proj")
        self.key = Linear(layer / name / "k_proj")
        self.value = Linear(layer / name / "v_proj")
        self.output = Linear(layer / name / "out_proj")
        self.norm = LayerNorm(layer / f"{name}_layer_norm")
        self.heads = heads

    @shares_trace
    def __call__(
        self,
        x: Float[Array, "batch queries width"],
        positions: Float[Array, "queries width"],
        memory: Float[Array, "batch keys width"],
        memory_positions: Float[Array, "keys width"],
    ) -> Float[Array, "batch queries width"]:
        query, key, value = (
            projected.reshape(*projected.shape[:2], self.heads, -1)
            for projected in (
                self.query(x + positions),
                self.key(memory + memory_positions),
                self.value(memory),
            )
        )
        return self.norm(x + self.output(nnx.dot_product_attention(query, key, value).reshape(x.shape)))


class FeedForward(nnx.Module):
    def __init__(self, layer: Tensors) -> None:
        self.mlp = Mlp([layer / "fc1", layer / "fc2"], linear=inner_linear)
        self.norm = LayerNorm(layer / "final_layer_norm")

    @shares_trace
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return self.norm(x + self.mlp(x))


class EncoderLayer(nnx.Module):
    def __init__(self, layer: Tensors, heads: int) -> None:
        self.attention = Attention(layer, "self_attn", heads)
        self.feed_forward = FeedForward(layer)


class DecoderLayer(EncoderLayer):
    def __init__(self, layer: Tensors, heads: int) -> None:
        super().__init__(layer, heads)
        self.cross_attention = Attention(layer, "encoder_attn", heads)


class Detr(nnx.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        with checkpoint.config() as config:
            if config.get("dilation") or config.get("activation_function", "relu") != "relu":
                raise ValueError("it has dilation, or no ReLU")
            encoder_heads = checked_heads(config["encoder_attention_heads"], config["d_model"])
            decoder_heads = checked_heads(config["decoder_attention_heads"], config["d_model"])
        tensors, model = checkpoint.tensors, checkpoint.tensors / "model"
        self.backbone = ResNet(model / "backbone.conv_encoder.model")
        self.projection = Linear(model / "input_projection")
        self.encoder = nnx.List(EncoderLayer(x, encoder_heads) for x in (model / "encoder.layers").numbered())
        self.queries = nnx.Param(model["query_position_embeddings.weight"])
        self.decoder = nnx.List(DecoderLayer(x, decoder_heads) for x in (model / "decoder.layers").numbered())
        self.norm = LayerNorm(model / "decoder.layernorm")
        self.classifier = Linear(tensors / "class_labels_classifier")
        self.to_box = Mlp((tensors / "bbox_predictor.layers").numbered())

    def __call__(self, pixels: UInt8[Array, "batch height width 3"]) -> tuple[Array, Array, Array]:
        """The backbone's map, and each query's class probabilities ("no object" last) and corners, as fractions."""
        feature_map = self.backbone(pixels)
        batch, rows, columns, _ = feature_map.shape
        queries = jnp.asarray(self.queries[...])
        positions = jnp.asarray(sine_positions(rows, columns, queries.shape[1]))

        memory = self.projection(feature_map.reshape(batch, rows * columns, -1))
        for layer in self.encoder:
            memory = layer.feed_forward(layer.attention(memory, positions, memory, positions))

        x = jnp.zeros((batch, *queries.shape))
        for layer in self.decoder:
            x = layer.attention(x, queries, x, queries)
            x = layer.feed_forward(layer.cross_attention(x, queries, memory, positions))
        x = self.norm(x)
        return feature_map, nnx.softmax(self.classifier(x)), corners(nnx.sigmoid(self.to_box(x)))


def class_names(checkpoint: Checkpoint) -> tuple[str, ...]:
    count = len(checkpoint.tensors["class_labels_classifier.bias"]) - 1
    with checkpoint.config() as config:
        return tuple(config["id2label"].get(str(index), "N/A") for index in range(count))


def sine_positions(rows: int, columns: int, width: int) -> Float[np.ndarray, "cells width"]:
    """Interleaved sines and cosines of each cell's row, then of its column, both scaled to end at 2 pi."""
    frequencies = 2 * np.pi / 10_000 ** (np.arange(width // 4) / (width // 4))
    cells = (np.indices((rows, columns)).reshape(2, -1).T + 1) / (np.array([rows, columns]) + 1e-6)
    angles = cells[:, :, None] * frequencies
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, width).astype(np.float32)
