"""Captions in the making, with the key/value cache that every search shares.

An image's hypotheses share one row of the cache, laid out step by step. Each hypothesis has a mask of the slots
that hold its own past. Beam search then reorders a few booleans and never copies keys or values, and
attention is one matmul an image instead of a vector product a hypothesis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from reformer_jax.config import ModelConfig
from reformer_jax.model.attention import Memory
from reformer_jax.model.decoder import Decoded
from reformer_jax.model.inputs import END, FIRST_WORD, UNKNOWN_WORD


@runtime_checkable
class Speaker(Protocol):
    """What a search asks of a `Decoder`."""

    @property
    def config(self) -> ModelConfig: ...

    def empty_cache(self, batch: int, slots: int) -> Any: ...

    def extend(
        self, memory: Memory, tokens: Array, positions: Array, visible: Array, cache: Any, slot: Array
    ) -> Decoded: ...


# Each decoder with the memory that it reads. Several are an ensemble.
Speakers = Sequence[tuple[Speaker, Memory]]


class Candidates(NamedTuple):
    """Finished captions, END from their end on. Where there are too few, the log-probability is -inf."""

    tokens: Int[Array, "batch captions max_words"]
    log_probabilities: Float[Array, "batch captions"]


class Rules(NamedTuple):
    """Which words a caption may not go on with.

    Attributes:
        unknown: Whether the unknown word may be written.
        repeatable_words: If not 0, only that many of the commonest words may occur twice.
        no_repeat_ngram: If not 0, no run of that many words may occur twice.
    """

    unknown: bool = True
    repeatable_words: int = 0
    no_repeat_ngram: int = 0


def mixed(logits: Sequence[Float[Array, "*rows words"]]) -> Float[Array, "*rows words"]:
    """The logits of an ensemble's mean probability."""
    return logits[0] if len(logits) == 1 else jax.nn.logsumexp(jax.nn.log_softmax(jnp.stack(logits)), axis=0)


class Prefixes(NamedTuple):
    """Each image's hypotheses, all `length` tokens long so far."""

    length: Int[Array, ""]
    tokens: Int[Array, "batch hypotheses max_words"]
    visible: Bool[Array, "batch hypotheses slots"]
    caches: list[Any]  # By speaker.

    @classmethod
    def start(cls, speakers: Speakers, hypotheses: int) -> "Prefixes":
        batch, steps = len(speakers[0][1].mask), min(decoder.config.max_words for decoder, _ in speakers)
        return cls(
            length=jnp.int32(0),
            tokens=jnp.full((batch, hypotheses, steps), END, jnp.int32),
            visible=jnp.zeros((batch, hypotheses, steps * hypotheses), bool),
            caches=[decoder.empty_cache(batch, steps * hypotheses) for decoder, _ in speakers],
        )

    def advance(self, speakers: Speakers) -> tuple["Prefixes", Float[Array, "batch hypotheses words"]]:
        """Feeds each hypothesis its last token, and gives the logits of its next one."""
        hypotheses, slots = self.visible.shape[1:]
        first_slot = self.length * hypotheses
        visible = self.visible | (jnp.arange(slots) == first_slot + jnp.arange(hypotheses)[:, None])
        # At the start this reads the last column, which is still END.
        last = lax.dynamic_index_in_dim(self.tokens, self.length - 1, axis=2, keepdims=False)
        decoded = [
            decoder.extend(memory, last, self.length[None, None], visible, cache, first_slot)
            for (decoder, memory), cache in zip(speakers, self.caches, strict=True)
        ]
        advanced = self._replace(visible=visible, caches=[each.cache for each in decoded])
        return advanced, mixed([each.logits for each in decoded])

    def restrict(
        self, scores: Float[Array, "batch hypotheses words"], rules: Rules
    ) -> Float[Array, "batch hypotheses words"]:
        """The scores of each next word, with -inf for those that break a rule."""
        if not rules.unknown:
            scores = jnp.where(jnp.arange(scores.shape[-1]) == UNKNOWN_WORD, -jnp.inf, scores)
        if not (rules.repeatable_words or rules.no_repeat_ngram):
            return scores
        banned = jnp.zeros(self.tokens.shape, bool)  # Places whose word may not come next.
        if rules.repeatable_words:
            banned |= self.tokens >= FIRST_WORD + rules.repeatable_words
        if 0 < (size := rules.no_repeat_ngram) < self.tokens.shape[2]:
            follows_alike = (self.tokens != END) & (jnp.arange(self.tokens.shape[2]) >= size - 1)
            for back in range(1, size):
                earlier = jnp.roll(self.tokens, back, axis=2)
                follows_alike &= earlier == lax.dynamic_index_in_dim(earlier, self.length, axis=2)
            banned |= follows_alike
        penalise = jax.vmap(jax.vmap(lambda row, words, penalties: row.at[words].add(penalties)))
        return penalise(scores, self.tokens, jnp.where(banned, -jnp.inf, 0))

    def reorder(self, parents: Int[Array, "batch hypotheses"]) -> "Prefixes":
        tokens, visible = (
            jnp.take_along_axis(x, parents[..., None], axis=1) for x in (self.tokens, self.visible)
        )
        return self._replace(tokens=tokens, visible=visible)

    def append(self, words: Int[Array, "batch hypotheses"]) -> "Prefixes":
        here = jnp.arange(self.tokens.shape[2]) == self.length
        return self._replace(length=self.length + 1, tokens=jnp.where(here, words[..., None], self.tokens))
