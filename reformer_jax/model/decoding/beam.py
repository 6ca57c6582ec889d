"""Batched beam search. With one beam it is greedy decoding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from reformer_jax.model.decoding.constraints import DONE
from reformer_jax.model.decoding.prefixes import Candidates, Prefixes, Rules, Speakers
from reformer_jax.model.inputs import END


class _Search(NamedTuple):
    prefixes: Prefixes
    scores: Float[Array, "batch beams"]  # -inf for a beam that has finished or not yet begun
    best: Candidates
    merits: Float[Array, "batch captions"]  # What `best` is ranked by.


def beam_search(
    speakers: Speakers,
    beams: int,
    rules: Rules,
    n_best: int = 1,
    length_penalty: float = 0.0,
    transitions: Int[Array, "batch states words"] | None = None,
) -> Candidates:
    """Keeps the `beams` likeliest extensions at each step. One that ends leaves the beam, as in ORT's code.

    Finished captions are ranked by log-probability / tokens ** `length_penalty`, the end token included.
    With the `transitions` of a constraint, each of its states has a beam of its own (Anderson et al. 2017).
    """
    states = 1 if transitions is None else transitions.shape[1]
    prefixes = Prefixes.start(speakers, states * beams)
    batch, hypotheses, steps = prefixes.tokens.shape

    def can_improve(search: _Search) -> Bool[Array, ""]:
        # Scores only fall, so a prefix can at best keep its own, and end at the kindest length.
        kindest = steps if length_penalty >= 0 else search.prefixes.length + 1.0
        return (search.scores.max(axis=1) / kindest**length_penalty > search.merits[:, -1]).any()

    def step(search: _Search) -> _Search:
        prefixes, logits = search.prefixes.advance(speakers)
        extended = search.scores[..., None] + prefixes.restrict(jax.nn.log_softmax(logits), rules)
        if transitions is not None:
            leads_to = transitions.repeat(beams, axis=1)[:, None] == jnp.arange(states)[:, None, None]
            extended = jnp.where(leads_to, extended[:, None], -jnp.inf)
        scores, chosen = (
            x.reshape(batch, -1) for x in lax.top_k(extended.reshape(batch * states, -1), beams)
        )
        parents, words = jnp.divmod(chosen, logits.shape[-1])
        prefixes = prefixes.reorder(parents).append(words)
        ended = (words == END) | (prefixes.length == steps)

        is_whole = ended if transitions is None else ended & (jnp.arange(hypotheses) // beams == DONE)
        finished = Candidates(prefixes.tokens, jnp.where(is_whole, scores, -jnp.inf))
        merits = finished.log_probabilities / prefixes.length.astype(jnp.float32) ** length_penalty
        merits, places = lax.top_k(jnp.concatenate([search.merits, merits], axis=1), n_best)
        pick = jax.vmap(lambda old, new, places: jnp.concatenate([old, new])[places])
        best = jax.tree.map(lambda old, new: pick(old, new, places), search.best, finished)
        return _Search(prefixes, jnp.where(ended, -jnp.inf, scores), best, merits)

    nothing = jnp.full((batch, n_best), -jnp.inf, jnp.float32)
    scores = jnp.full((batch, hypotheses), -jnp.inf, jnp.float32).at[:, 0].set(0)
    best = Candidates(jnp.full((batch, n_best, steps), END, jnp.int32), nothing)
    return lax.while_loop(can_improve, step, _Search(prefixes, scores, best, nothing)).best
