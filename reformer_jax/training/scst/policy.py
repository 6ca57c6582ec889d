"""Self-critical sequence training (Rennie et al. 2017), with nothing done for speed.

The decoder is a policy p. For each image, `roll_out` samples captions w from it, and each gets a reward r(w).
The gradient of the expected reward is then estimated as (r(w) - b) * grad log p(w), for a baseline b:

    drawn = roll_out(decoder, memory, seeds, method)
    loss(advantages(reward(drawn.tokens), method), rescore(decoder, memory, seeds, drawn, method))

`fast` has quicker forms of `roll_out` and `rescore`, with the same results.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from reformer_jax.config import ModelConfig
from reformer_jax.model.attention import Memory
from reformer_jax.model.decoder import Decoded, Decoder
from reformer_jax.model.decoding.prefixes import Candidates, Prefixes, Rules
from reformer_jax.model.decoding.sampling import sample
from reformer_jax.model.inputs import END, log_probability
from reformer_jax.model.randomness import key_by_slot
from reformer_jax.training.scst.reward import through_end


class Method(NamedTuple):
    """The choices of a self-critical step. `widths` change no result: `fast` packs an image's samples in them."""

    samples: int
    greedy_baseline: bool = False
    dropout: bool = False
    widths: tuple[int, ...] = ()


def roll_out(decoder: Decoder, memory: Memory, seeds: UInt32[Array, " batch"], method: Method) -> Candidates:
    """Each image's samples. If the greedy caption is the baseline it comes last, written without dropout."""
    policy = Policy(decoder, seeds if method.dropout else None)
    drawn, _ = sample([(policy, memory)], seeds, method.samples, Rules())
    return with_greedy(drawn, decoder, memory, seeds) if method.greedy_baseline else drawn


def with_greedy(
    drawn: Candidates, decoder: Decoder, memory: Memory, seeds: UInt32[Array, " batch"]
) -> Candidates:
    greedy, _ = sample([(decoder, memory)], seeds, 0, Rules(), with_greedy=True)
    return Candidates(*(jnp.concatenate(both, axis=1) for both in zip(drawn, greedy, strict=True)))


def advantages(rewards: Float[Array, "batch captions"], method: Method) -> Float[Array, "batch samples"]:
    """r(w) - b. The baseline is the greedy caption's reward, or the mean of the other samples' (Luo 2020)."""
    if method.greedy_baseline:
        return rewards[:, :-1] - rewards[:, -1:]
    return rewards - (rewards.sum(axis=1, keepdims=True) - rewards) / (method.samples - 1)


def rescore(
    decoder: Decoder, memory: Memory, seeds: UInt32[Array, " batch"], drawn: Candidates, method: Method
) -> Float[Array, "batch samples"]:
    """The log p(w) of each sample, now with a gradient. The policy takes the same steps, and is told each word."""
    speakers = [(Policy(decoder, seeds if method.dropout else None), memory)]

    def step(prefixes: Prefixes, words: Int[Array, "batch samples"]) -> tuple[Prefixes, Array]:
        prefixes, logits = prefixes.advance(speakers)
        scores = jnp.where(words >= 0, log_probability(logits, words), 0)
        return prefixes.append(jnp.maximum(words, END)), scores

    words_by_step = jnp.moveaxis(through_end(drawn.tokens[:, : method.samples]), -1, 0)
    _, scores = lax.scan(step, Prefixes.start(speakers, method.samples), words_by_step)
    return scores.sum(axis=0)


def loss(
    advantage: Float[Array, "batch samples"], log_probabilities: Float[Array, "batch samples"]
) -> Float[Array, ""]:
    """A sum whose gradient is the policy gradient, negated."""
    return -(advantage * log_probabilities).sum()


@dataclasses.dataclass(frozen=True)
class Policy:
    """The decoder as a `Speaker`, with dropout if it has seeds.

    A mask follows from its image's seed and its token's slot. So a caption is scored under the very masks that it
    was drawn with. Others would bias the gradient.
    """

    decoder: Decoder
    dropout_seeds: UInt32[Array, " batch"] | None

    @property
    def config(self) -> ModelConfig:
        return self.decoder.config

    def empty_cache(self, batch: int, slots: int) -> Any:
        return self.decoder.empty_cache(batch, slots)

    def extend(
        self, memory: Memory, tokens: Array, positions: Array, visible: Array, cache: Any, slot: Array
    ) -> Decoded:
        return self.decoder.extend(memory, tokens, positions, visible, cache, slot, self._masks(slot))

    def _masks(self, slot: Int[Array, ""]) -> nnx.Rngs | None:
        if self.dropout_seeds is None:
            return None
        key = key_by_slot(self.dropout_seeds, slot)
        # A variant's draws need not have an axis of tokens, so each of its steps takes a key of its own.
        return nnx.Rngs(jax.random.fold_in(key, slot) if self.decoder.has_variant else key)
