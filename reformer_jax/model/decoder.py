"""The caption decoder (ReFormer 3.4). Training and cached decoding run the same layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from reformer_jax.model.attention import CrossAttention, KeyValues, TokenAttention
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import PackedCaptions
from reformer_jax.model.layers import FeedForward, Parts, position_encoding
from reformer_jax.model.matmul import project, settled
from reformer_jax.model.noise import NO_NOISE, Noise


class Memory(NamedTuple):
    """The regions as each decoder layer sees them."""

    layers: list[KeyValues]
    mask: Bool[Array, "batch regions"]


class Decoded(NamedTuple):
    logits: Float[Array, "batch tokens words"]
    cache: list[KeyValues]
    attention: list[Float[Array, "batch heads tokens regions"]]


class DecoderLayer(nnx.Module):
    def __init__(self, parts: Parts) -> None:
        config = parts.config
        self.attention_norm = parts.norm()
        self.attention = TokenAttention(parts)
        self.cross_attention_norm = parts.norm()
        self.cross_attention = CrossAttention(parts)
        self.feed_forward_norm = parts.norm()
        self.feed_forward = FeedForward(parts, config.width, config.ffn_width, config.width, config.dropout)
        self.dropout = config.dropout

    def __call__(
        self,
        x: Float[Array, "batch tokens width"],
        visible: Bool[Array, "batch tokens slots"],
        regions: KeyValues,
        region_mask: Bool[Array, "batch regions"],
        cache: KeyValues | None,
        slot: Int[Array, ""] | None,
        noise: Noise,
    ) -> tuple[Float[Array, "batch tokens width"], KeyValues, Float[Array, "batch heads tokens regions"]]:
        attended, cache = self.attention(self.attention_norm(x), visible, cache, slot, noise)
        x = settled(x + noise.dropout(attended, self.dropout))
        attended, weights = self.cross_attention(self.cross_attention_norm(x), regions, region_mask, noise)
        x = settled(x + noise.dropout(attended, self.dropout))
        x = settled(x + noise.dropout(self.feed_forward(self.feed_forward_norm(x), noise), self.dropout))
        return x, cache, weights


class Decoder(nnx.Module):
    def __init__(self, parts: Parts, words: int) -> None:
        config = self.config = parts.config
        self.dtype = parts.dtype
        if config.weighted_layers:
            self.layer_logits = nnx.Param(jnp.zeros(config.encoder_layers))
        self.word_table = parts.table(words, config.width, std=0.5 * config.width**-0.5)
        self.layers = nnx.List([DecoderLayer(parts) for _ in range(config.decoder_layers)])
        self.norm = parts.norm()
        if not config.tie_embeddings:
            self.output_kernel = parts.table(config.width, words, std=0.5 * config.width**-0.5)
        self.output_bias = nnx.Param(jnp.zeros(words))

    def memory(self, encoded: Encoded) -> Memory:
        """The weighted sum of encoder layers (eq. 11), or the last one, projected for each decoder layer."""
        x = encoded.layers[-1]
        if self.config.weighted_layers:
            alphas = jax.nn.softmax(self.layer_logits[...])
            x = sum((alphas[i] * h for i, h in enumerate(encoded.layers[:-1])), alphas[-1] * x)
        return Memory([layer.cross_attention.project(x) for layer in self.layers], encoded.regions.mask)

    def __call__(self, memory: Memory, captions: PackedCaptions, noise: Noise = NO_NOISE) -> Decoded:
        """Teacher forcing: the logits of each target, given its caption so far."""
        return self.extend(memory, captions.inputs, captions.positions, captions.visible, noise=noise)

    def empty_cache(self, batch: int, slots: int) -> list[KeyValues]:
        shape = batch, self.config.heads, slots, self.config.width // self.config.heads
        return [KeyValues(jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)) for _ in self.layers]

    def extend(
        self,
        memory: Memory,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "#batch #tokens"],
        visible: Bool[Array, "batch tokens slots"],
        cache: list[KeyValues] | None = None,
        slot: Int[Array, ""] | None = None,
        noise: Noise = NO_NOISE,
    ) -> Decoded:
        """The logits that follow `tokens`, which go into the cache, if there is one, from `slot` on."""
        config = self.config
        x = jnp.take(self.word_table[...], tokens, axis=0, mode="clip") * config.width**0.5
        x = noise.dropout(
            x + position_encoding(positions, config.max_words + 1, config.width), config.dropout
        )
        new_cache, attention = [], []
        for i, layer in enumerate(self.layers):
            past = cache[i] if cache else None
            x, written, weights = layer(x, visible, memory.layers[i], memory.mask, past, slot, noise)
            new_cache.append(written)
            attention.append(weights)
        table = (self.word_table if config.tie_embeddings else self.output_kernel)[...]
        logits = project(
            self.norm(x), table, self.dtype, transposed=config.tie_embeddings, result=jnp.float32
        )
        return Decoded(logits + self.output_bias[...], new_cache, attention)
