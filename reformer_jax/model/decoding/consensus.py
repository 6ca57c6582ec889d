"""Minimum Bayes risk decoding (Kumar and Byrne 2004): of a beam's captions, the one most like the model's samples.

The likeliest caption is short and leaves out what the model could say in several ways. This one does not.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from reformer_jax.model.decoding.beam import beam_search
from reformer_jax.model.decoding.prefixes import Candidates, Rules, Speakers
from reformer_jax.model.decoding.sampling import sample
from reformer_jax.model.inputs import END, FIRST_WORD

_ROUNDS, _TEMPERATURE = 2, 0.7  # Each round draws as many samples as there are beams.
_LONGEST_NGRAM, _LENGTH_SIGMA = 4, 6.0  # As in CIDEr-D.
_FUNCTION_WORDS = 8  # Ids are in order of frequency, so these are "a", "on", "of" and the like.
Caption = Int[Array, " max_words"]


def consensus(speakers: Speakers, beams: int, rules: Rules) -> Candidates:
    """One caption for each image. The seeds are fixed, so it depends on nothing else."""
    found = beam_search(speakers, beams, rules, beams)
    batch = len(found.tokens)

    def draw(seed: Array) -> Int[Array, "batch samples max_words"]:
        return sample(speakers, jnp.full(batch, seed), beams, rules, _TEMPERATURE)[0].tokens

    # The beam votes too. Its captions cost nothing more, and are worth as many samples again.
    votes = jnp.concatenate([found.tokens, *jax.lax.map(draw, jnp.arange(_ROUNDS, dtype=jnp.uint32))], axis=1)
    return _only(found, jax.lax.map(lambda image: _elected(*image), (found, votes)))


def without_doubles(found: Candidates) -> Candidates:
    """Each image's first caption that doubles no phrase, or else its first."""
    doubles = jax.vmap(jax.vmap(doubles_a_phrase))(found.tokens)
    return _only(found, (jnp.isfinite(found.log_probabilities) & ~doubles).argmax(axis=1))


def _only(found: Candidates, chosen: Int[Array, " batch"]) -> Candidates:
    return jax.tree.map(lambda x: x[jnp.arange(len(chosen)), chosen, None], found)


def _elected(found: Candidates, votes: Int[Array, "samples max_words"]) -> Int[Array, ""]:
    each_pair = jax.vmap(jax.vmap(likeness, (None, 0)), (0, None))
    merits = each_pair(found.tokens, votes).mean(axis=1) - jax.vmap(doubles_a_phrase)(found.tokens)
    return jnp.where(jnp.isfinite(found.log_probabilities), merits, -jnp.inf).argmax()


def likeness(caption: Caption, other: Caption) -> Float[Array, ""]:
    """CIDEr-D with one reference, from 0 to 1. A model holds no document frequencies, so its words' ranks stand in."""
    rarity = jnp.maximum(jnp.log(jnp.maximum(jnp.stack([caption, other]) - FIRST_WORD + 1, 1)) - 1.5, 0)
    pairs = (caption, caption), (caption, other), (other, other)
    alike = jnp.stack([(left[:, None] == right) & (right != END) for left, right in pairs])
    matches, weights, total = alike, rarity, 0.0
    for extra in range(1, _LONGEST_NGRAM + 1):
        # How often the n-gram at each place occurs. Each of an n-gram's places stands for its share of it.
        own, shared, others = matches.sum(axis=-1)
        ours, theirs = jnp.minimum(weights, 6) ** 2
        overlap = (ours * jnp.minimum(own, shared) * shared / jnp.maximum(own, 1)).sum()
        total += overlap / jnp.sqrt((ours * own).sum() * (theirs * others).sum() + 1e-9)
        matches = matches[:, :-1, :-1] & alike[:, extra:, extra:]
        weights = weights[:, :-1] + rarity[:, extra:]
    difference = (caption != END).sum() - (other != END).sum()
    return total / _LONGEST_NGRAM * jnp.exp(-(difference**2) / (2 * _LENGTH_SIGMA**2))


def doubles_a_phrase(caption: Caption) -> Bool[Array, ""]:
    """Whether a word that ends a phrase occurs twice: "a toilet and a toilet", but not "a red bus and a red car"."""
    has_content = caption >= FIRST_WORD + _FUNCTION_WORDS
    ends_phrase = has_content & ~jnp.append(has_content[1:], False)
    return (ends_phrase & ((caption[:, None] == caption).sum(axis=1) > 1)).any()
