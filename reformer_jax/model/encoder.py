"""The encoder: pre-norm transformer layers over regions, with optional box-relation attention."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float

from reformer_jax.model import geometry
from reformer_jax.model.attention import RegionAttention
from reformer_jax.model.embedding import RegionEmbedding
from reformer_jax.model.inputs import Regions
from reformer_jax.model.layers import FeedForward, Parts, position_encoding
from reformer_jax.model.matmul import settled
from reformer_jax.model.noise import NO_NOISE, Noise


class Encoded(NamedTuple):
    """An encoded batch. What a compiled program leaves unused is never computed."""

    regions: Regions
    embedded: Float[Array, "batch regions width"]  # v
    layers: list[Float[Array, "batch regions width"]]  # h, normalised, from each layer
    attention: list[Float[Array, "batch heads regions regions"]]


class BoxWeights(nnx.Module):
    """log(w_G) of ORT eq. 7, for every layer and head from one embedding of the boxes, in float32."""

    def __init__(self, parts: Parts) -> None:
        config = self.config = parts.config
        inputs, outputs = 64 if config.box_sinusoids else 4, config.encoder_layers * config.heads
        # Weights start near 1, where the ReLU is open and the layer is plain attention.
        self.kernel = parts.table(inputs, outputs, std=0.02)
        self.bias = nnx.Param(jnp.ones(outputs))

    def __call__(
        self, boxes: Float[Array, "batch regions 4"]
    ) -> list[Float[Array, "batch heads regions regions"]]:
        embedded = geometry.displacements(boxes, self.config.box_size_plus_one)
        if self.config.box_sinusoids:
            embedded = geometry.sinusoids(embedded)
        weights = jnp.dot(embedded, self.kernel[...], precision=lax.Precision.HIGHEST) + self.bias[...]
        logs = jnp.log(jnp.maximum(weights, 1e-6)).transpose(0, 3, 1, 2)
        return jnp.split(logs, self.config.encoder_layers, axis=1)


class EncoderLayer(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        config = parts.config
        self.attention_norm = parts.norm()
        self.attention = RegionAttention(parts)
        self.feed_forward_norm = parts.norm()
        self.feed_forward = FeedForward(parts, config.width, config.ffn_width, config.width, config.dropout)
        self.dropout = config.dropout

    def __call__(
        self,
        x: Float[Array, "batch regions width"],
        mask: Bool[Array, "batch regions"],
        log_box_weights: Float[Array, "batch heads regions regions"] | float,
        noise: Noise,
    ) -> tuple[Float[Array, "batch regions width"], Float[Array, "batch heads regions regions"]]:
        attended, weights = self.attention(self.attention_norm(x), mask, log_box_weights, noise)
        x = settled(x + noise.dropout(attended, self.dropout))
        x = settled(x + noise.dropout(self.feed_forward(self.feed_forward_norm(x), noise), self.dropout))
        return x, weights


class Encoder(nnx.Module):
    def __init__(self, parts: Parts, feature_dim: int, labels: int) -> None:
        self.config = parts.config
        self.embedding = RegionEmbedding(parts, feature_dim, labels)
        if self.config.box_attention:
            self.box_weights = BoxWeights(parts)
        self.layers = nnx.List([EncoderLayer(parts) for _ in range(self.config.encoder_layers)])
        self.norm = parts.norm()

    def __call__(self, regions: Regions, noise: Noise = NO_NOISE) -> Encoded:
        config = self.config
        x = embedded = noise.dropout(self.embedding(regions, noise), config.input_dropout)
        if config.region_order != "none":
            ranks = geometry.region_ranks(regions.boxes, regions.mask, config.region_order)
            x += position_encoding(ranks, ranks.shape[1], config.width)
        biases: Sequence[Array | float] = [0.0] * len(self.layers)
        if config.box_attention:
            biases = self.box_weights(regions.boxes)
        outputs, attention = [], []
        for layer, bias in zip(self.layers, biases, strict=True):
            x, weights = layer(x, regions.mask, bias, noise)
            outputs.append(self.norm(x))
            attention.append(weights)
        return Encoded(regions, embedded, outputs, attention)
