"""The caption decoder (ReFormer 3.4). Training and cached decoding run the same layers."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from reformer_jax.config import ModelConfig, chosen
from reformer_jax.model.attention import CrossAttention, KeyValues, Memory, TokenAttention
from reformer_jax.model.card import Card
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import PackedCaptions
from reformer_jax.model.layers import (
    FeedForward,
    Residual,
    closing_norm,
    dropout,
    layer_norm,
    position_encoding,
    table,
)


class Decoded(NamedTuple):
    logits: Float[Array, "batch tokens words"]
    cache: list[KeyValues]
    attention: list[Float[Array, "batch heads tokens regions"]]
    states: Float[Array, "batch tokens width"]


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.attention_norm = layer_norm(config.width, rngs)
        self.attention = TokenAttention(config, rngs)
        self.cross_attention_norm = layer_norm(config.width, rngs)
        self.cross_attention = chosen(config.cross_attention, CrossAttention)(config, rngs)
        self.feed_forward_norm = layer_norm(config.width, rngs)
        self.feed_forward = FeedForward(config.width, config.ffn_width, config.width, rngs, config.dropout)
        self.residual = Residual(config)

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        visible: Bool[Array, "batch tokens slots"],
        regions: KeyValues,
        memory: Memory,
        cache: KeyValues | None,
        slot: Int[Array, ""] | None,
        rngs: nnx.Rngs | None,
    ) -> tuple[Float[Array, "batch tokens width"], KeyValues, Float[Array, "batch heads tokens regions"]]:
        skip = self.residual
        attended, cache = self.attention(skip.input(x, self.attention_norm), visible, cache, slot, rngs)
        x = skip(x, attended, self.attention_norm, rngs)
        attended, weights = self.cross_attention(
            skip.input(x, self.cross_attention_norm), regions, memory, rngs
        )
        x = skip(x, attended, self.cross_attention_norm, rngs)
        fed = self.feed_forward(skip.input(x, self.feed_forward_norm), rngs)
        x = skip(x, fed, self.feed_forward_norm, rngs)
        return x, cache, weights


class Decoder(nnx.Module):
    run_layer: Callable[..., Any] = operator.call

    def __init__(self, card: Card, rngs: nnx.Rngs) -> None:
        config = self.config = card.config
        std = 0.5 * config.width**-0.5
        if config.weighted_layers:
            self.layer_logits = nnx.Param(jnp.zeros(config.encoder_layers))
        self.word_table = table(card.word_count, config.width, std, rngs)
        self.layers = nnx.List([DecoderLayer(config, rngs) for _ in range(config.decoder_layers)])
        self.norm = closing_norm(config, rngs)
        if not config.tie_embeddings:
            self.output_kernel = table(config.width, card.word_count, std, rngs)
        self.output_bias = nnx.Param(jnp.zeros(card.word_count))
        # As `nnx.Linear` has them. The output layer cannot be one, since it may share the word table.
        self.dtype, self.precision, self.dot_general = jnp.dtype("float32"), None, lax.dot_general

    def memory(self, encoded: Encoded) -> Memory:
        """The weighted sum of encoder layers (eq. 11), or the last one, projected for each decoder layer."""
        x = encoded.layers[-1]
        if self.config.weighted_layers:
            alphas = jax.nn.softmax(self.layer_logits[...])
            x = sum((alphas[i] * h for i, h in enumerate(encoded.layers[:-1])), alphas[-1] * x)
        layers = [layer.cross_attention.project(x) for layer in self.layers]
        return Memory(layers, encoded.regions.mask, encoded.regions.boxes, encoded.extras)

    def __call__(self, memory: Memory, captions: PackedCaptions, rngs: nnx.Rngs | None = None) -> Decoded:
        """Teacher forcing: the logits of each target, given its caption so far."""
        return self.extend(memory, captions.inputs, captions.positions, captions.visible, rngs=rngs)

    def empty_cache(self, batch: int, slots: int) -> list[KeyValues]:
        shape = batch, self.config.heads, slots, self.config.width // self.config.heads
        empty = jnp.zeros(shape, self.layers[0].attention.query_key_value.dtype)
        return [KeyValues(empty, empty) for _ in self.layers]

    def extend(
        self,
        memory: Memory,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "#batch #tokens"],
        visible: Bool[Array, "batch tokens slots"],
        cache: list[KeyValues] | None = None,
        slot: Int[Array, ""] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Decoded:
        """The logits that follow `tokens`, which go into the cache, if there is one, from `slot` on."""
        width = self.config.width
        x = jnp.take(self.word_table[...], tokens, axis=0, mode="clip") * width**0.5
        if memory.cue is not None:
            x += memory.cue
        x = dropout(x + position_encoding(positions, visible.shape[-1], width), self.config.dropout, rngs)
        new_cache, attention = [], []
        for i, layer in enumerate(self.layers):
            x, written, weights = self.run_layer(
                layer, x, visible, memory.layers[i], memory, cache[i] if cache else None, slot, rngs
            )
            new_cache.append(written)
            attention.append(weights)
        x = self.norm(x)
        return Decoded(self._logits(x), new_cache, attention, x)

    @property
    def has_variant(self) -> bool:
        """Whether it runs code of the user's, which may multiply and draw random numbers in any way."""
        return type(self.layers[0].cross_attention) is not CrossAttention

    @property
    def output_table(self) -> Float[Array, "words width"]:
        return self.word_table[...] if self.config.tie_embeddings else self.output_kernel[...].T

    def _logits(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens words"]:
        tied = self.config.tie_embeddings
        kernel = (self.word_table if tied else self.output_kernel)[...].astype(self.dtype)
        axes = ((2,), (1 if tied else 0,)), ((), ())
        logits = self.dot_general(
            x.astype(self.dtype), kernel, axes, precision=self.precision, preferred_element_type=jnp.float32
        )
        return logits + self.output_bias[...]
