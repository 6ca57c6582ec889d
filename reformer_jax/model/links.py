"""The link head: which boxes each phrase of a caption names, and a cue that steers a caption to boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float

from reformer_jax.config import ModelConfig
from reformer_jax.model.attention import TokenAttention
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import PackedCaptions
from reformer_jax.model.layers import FeedForward, layer_norm, linear

LONGEST_PHRASE = 8  # Words. A longer one is known by its end.
_POSSIBLE, _AS_LIKELY = 0.3, 0.3  # Chosen on Flickr8k's validation photographs.


class Links(NamedTuple):
    """Logits for the word that each token reads, which is the one before its target.

    Attributes:
        lengths: How many words the phrase has that ends with this word. 0 if none does.
        boxes: Whether that phrase names each region. It may name several, or none.
    """

    lengths: Float[Array, "batch tokens lengths"]
    boxes: Float[Array, "batch tokens regions"]


class LinkHead(nnx.Module):
    """Unlike the decoder it reads ahead, since "a man" is often told apart only by "in a red shirt"."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        width = config.width
        self.attention = TokenAttention(config, rngs)
        self.norm = layer_norm(width, rngs)
        self.to_query = FeedForward(width, width, width // 2 + 1 + LONGEST_PHRASE, rngs)
        self.to_key = linear(2 * width, width // 2, rngs)
        self.to_cue = linear(2 * width, width, rngs, bias=False)

    def __call__(
        self,
        encoded: Encoded,
        states: Float[Array, "batch tokens width"],
        captions: PackedCaptions,
        rngs: nnx.Rngs | None = None,
    ) -> Links:
        """`states` are the decoder's."""
        x = self.norm(states + self.attention(states, captions.together, None, None, rngs)[0])
        lengths, queries = jnp.split(self.to_query(x).astype(jnp.float32), [1 + LONGEST_PHRASE], axis=-1)
        keys = self.to_key(_described(encoded)).astype(jnp.float32)
        scores = jnp.matmul(queries, keys.mT, precision=self.to_key.precision)
        return Links(lengths, scores * keys.shape[-1] ** -0.5 - 2)  # Most regions are not named.

    def cue(
        self, encoded: Encoded, about: Bool[Array, "batch tokens regions"]
    ) -> Float[Array, "batch tokens width"]:
        """For `Memory.cue`. It is zero for a caption that is about nothing in particular."""
        shares = about / jnp.sqrt(jnp.maximum(about.sum(axis=-1, keepdims=True), 1))
        cues = self.to_cue(_described(encoded)).astype(jnp.float32)
        return jnp.matmul(shares, cues, precision=self.to_cue.precision) / 2


def phrase_spans(lengths: Float[np.ndarray, "words lengths"]) -> list[range]:
    """A caption's phrases, from probabilities. They are read from the right, so "a dog bed" is one."""
    spans, end = [], len(lengths)
    while end:
        if is_end := lengths[end - 1, 0] < 0.5:
            spans.append(range(max(end - 1 - int(lengths[end - 1, 1:].argmax()), 0), end))
        end = spans[-1].start if is_end else end - 1
    return spans[::-1]


def named_boxes(
    probabilities: Float[np.ndarray, " boxes"], labels: Sequence[str] | None = None, is_one: bool = False
) -> tuple[int, ...]:
    """The likeliest box and any of its label that are nearly as likely, unless all together are unlikely."""
    if labels:
        probabilities = np.where(np.array(labels) == labels[int(probabilities.argmax())], probabilities, 0)
    likely = np.flatnonzero(probabilities >= _AS_LIKELY * probabilities.max(initial=0))
    if probabilities[likely].sum() < _POSSIBLE:
        return ()
    return (int(probabilities.argmax()),) if is_one else tuple(likely.tolist())


def _described(encoded: Encoded) -> Float[Array, "batch regions double_width"]:
    return jnp.concatenate([encoded.layers[-1], encoded.embedded], axis=-1)
