"""DETR (Carion et al. 2020) for inference: a head that makes a fixed set of boxes from a feature map."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.checkpoint import DetrCheckpoint
from reformer_jax.detector.hub import Tensors
from reformer_jax.detector.layers import LayerNorm, Linear, corners, traced_once
from reformer_jax.detector.resnet import ResNet


class Attention(nnx.Module):
    """Attention with its skip and norm. Positions are added to queries and keys, but not to values."""

    def __init__(self, layer: Tensors, name: str, heads: int) -> None:
        self.query = Linear(layer / name / "q_proj")
        self.key = Linear(layer / name / "k_proj")
        self.value = Linear(layer / name / "v_proj")
        self.output = Linear(layer / name / "out_proj")
        self.norm = LayerNorm(layer / f"{name}_layer_norm")
        self.heads = heads

    @traced_once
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
        self.widen = Linear(layer / "fc1")
        self.narrow = Linear(layer / "fc2")
        self.norm = LayerNorm(layer / "final_layer_norm")

    @traced_once
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return self.norm(x + self.narrow(nnx.relu(self.widen(x))))


class EncoderLayer(nnx.Module):
    def __init__(self, layer: Tensors, heads: int) -> None:
        self.attention = Attention(layer, "self_attn", heads)
        self.feed_forward = FeedForward(layer)


class DecoderLayer(EncoderLayer):
    def __init__(self, layer: Tensors, heads: int) -> None:
        super().__init__(layer, heads)
        self.cross_attention = Attention(layer, "encoder_attn", heads)


class DetrHead(nnx.Module):
    def __init__(self, checkpoint: DetrCheckpoint) -> None:
        tensors = checkpoint.tensors
        self.projection = Linear(tensors / "model.input_projection")
        self.encoder = nnx.List(
            EncoderLayer(layer, checkpoint.encoder_heads)
            for layer in (tensors / "model.encoder.layers").numbered()
        )
        self.queries = nnx.Param(tensors["model.query_position_embeddings.weight"])
        self.decoder = nnx.List(
            DecoderLayer(layer, checkpoint.decoder_heads)
            for layer in (tensors / "model.decoder.layers").numbered()
        )
        self.norm = LayerNorm(tensors / "model.decoder.layernorm")
        self.classifier = Linear(tensors / "class_labels_classifier")
        self.box_layers = nnx.List(map(Linear, (tensors / "bbox_predictor.layers").numbered()))

    def __call__(
        self, feature_map: Float[Array, "batch y x channels"]
    ) -> tuple[Float[Array, "batch queries classes"], Float[Array, "batch queries 4"]]:
        """Class probabilities, the last for "no object", and box corners as fractions of the image."""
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

        probabilities = nnx.softmax(self.classifier(x))
        *hidden_layers, last_layer = self.box_layers
        for hidden_layer in hidden_layers:
            x = nnx.relu(hidden_layer(x))
        return probabilities, corners(nnx.sigmoid(last_layer(x)))


class Detr(nnx.Module):
    def __init__(self, checkpoint: DetrCheckpoint) -> None:
        self.backbone = ResNet(checkpoint.tensors / "model.backbone.conv_encoder.model")
        self.head = DetrHead(checkpoint)

    def __call__(self, pixels: UInt8[Array, "batch height width 3"]) -> tuple[Array, Array, Array]:
        """The backbone's feature map, then what the head makes of it."""
        feature_map = self.backbone(pixels)
        return feature_map, *self.head(feature_map)


def sine_positions(rows: int, columns: int, width: int) -> Float[np.ndarray, "cells width"]:
    """Interleaved sines and cosines of each cell's row, then of its column, both scaled to end at 2 pi."""
    frequencies = 2 * np.pi / 10_000 ** (np.arange(width // 4) / (width // 4))
    cells = (np.indices((rows, columns)).reshape(2, -1).T + 1) / (np.array([rows, columns]) + 1e-6)
    angles = cells[:, :, None] * frequencies
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, width).astype(np.float32)
