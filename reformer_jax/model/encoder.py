"""The encoder: transformer layers over regions, with optional box-relation attention."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float

from reformer_jax.config import ModelConfig, chosen
from reformer_jax.model import geometry
from reformer_jax.model.attention import RegionAttention
from reformer_jax.model.card import Card
from reformer_jax.model.embedding import RegionEmbedding
from reformer_jax.model.inputs import Regions
from reformer_jax.model.layers import (
    FeedForward,
    Residual,
    closing_norm,
    dropout,
    layer_norm,
    position_encoding,
    table,
)


class Encoded(NamedTuple):
    """An encoded batch. What a compiled program leaves unused is never computed."""

    regions: Regions
    embedded: Float[Array, "batch regions width"]  # v
    layers: list[Float[Array, "batch regions width"]]  # h, normalised, from each layer
    attention: list[Float[Array, "batch heads regions regions"]]
    extras: Any = None  # A variant's own arrays, by image. They reach the decoder as `Memory.extras`.


class BoxWeights(nnx.Module):
    """log(w_G) of ORT eq. 7, for every layer and head from one embedding of the boxes, in float32."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        outputs = config.encoder_layers * config.heads
        # Weights start near 1, where the ReLU is open and the layer is plain attention.
        self.kernel = table(64 if config.box_sinusoids else 4, outputs, 0.02, rngs)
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
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = layer_norm(config.width, rngs)
        self.attention = chosen(config.attention, RegionAttention)(config, rngs)
        self.feed_forward_norm = layer_norm(config.width, rngs)
        self.feed_forward = FeedForward(config.width, config.ffn_width, config.width, rngs, config.dropout)
        self.residual = Residual(config)

    def __call__(
        self,
        x: Float[Array, "batch regions width"],
        regions: Regions,
        log_box_weights: Float[Array, "batch heads regions regions"] | float,
        rngs: nnx.Rngs | None,
    ) -> tuple[Float[Array, "batch regions width"], Float[Array, "batch heads regions regions"]]:
        skip = self.residual
        attended, weights = self.attention(skip.input(x, self.attention_norm), regions, log_box_weights, rngs)
        x = skip(x, attended, self.attention_norm, rngs)
        fed = self.feed_forward(skip.input(x, self.feed_forward_norm), rngs)
        x = skip(x, fed, self.feed_forward_norm, rngs)
        return x, weights


class Encoder(nnx.Module):
    """From regions to their states after each layer."""

    run_layer: Callable[..., Any] = operator.call

    def __init__(self, card: Card, rngs: nnx.Rngs) -> None:
        config = self.config = card.config
        self.embedding = RegionEmbedding(card, rngs)
        if config.box_attention:
            self.box_weights = BoxWeights(config, rngs)
        self.layers = nnx.List([EncoderLayer(config, rngs) for _ in range(config.encoder_layers)])
        self.norm = closing_norm(config, rngs)

    def __call__(self, regions: Regions, rngs: nnx.Rngs | None = None) -> Encoded:
        config = self.config
        x = embedded = dropout(self.embedding(regions, rngs), config.input_dropout, rngs)
        if config.region_order != "none":
            ranks = geometry.region_ranks(regions.boxes, regions.mask, config.region_order)
            x += position_encoding(ranks, ranks.shape[1], config.width)
        biases: Sequence[Array | float] = [0.0] * len(self.layers)
        if config.box_attention:
            biases = self.box_weights(regions.boxes)
        outputs, attention = [], []
        for layer, bias in zip(self.layers, biases, strict=True):
            x, weights = self.run_layer(layer, x, regions, bias, rngs)
            outputs.append(self.norm(x))
            attention.append(weights)
        return Encoded(regions, embedded, outputs, attention)
