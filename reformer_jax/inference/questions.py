"""What can be asked of trained networks, as functions of arrays, and the one compiled program that asks it.

A question takes each network of an ensemble with its encoding, then arrays whose first axis is the image.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from reformer_jax.inference.decoding import Decoding
from reformer_jax.model.attention import Memory
from reformer_jax.model.card import Card
from reformer_jax.model.decoder import Decoder
from reformer_jax.model.decoding.beam import beam_search
from reformer_jax.model.decoding.consensus import consensus, without_doubles
from reformer_jax.model.decoding.prefixes import Candidates, Rules, mixed
from reformer_jax.model.decoding.sampling import sample
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import (
    END,
    FIRST_LABEL,
    FIRST_PREDICATE,
    PackedCaptions,
    Regions,
    log_probability,
)
from reformer_jax.model.links import Links
from reformer_jax.model.network import Network, Weights
from reformer_jax.model.speedups import cpu_compiler_options, flipped, for_decoding
from reformer_jax.runtime import caches
from reformer_jax.runtime.sharding import Placement

BEST_RELATIONS = 100
Readings = Sequence[tuple[Network, Encoded]]


@functools.cache
def jitted(platform: str) -> Any:
    """Each distinct question compiles once a shape."""
    options = cpu_compiler_options() if platform == "cpu" else {}
    return jax.jit(
        _answer,
        static_argnames=("question", "cards", "dtype", "placement", "caches_trace"),
        compiler_options=options,
    )


def _answer(
    weights: Sequence[Weights],
    regions: Sequence[Regions],
    *arrays: Any,
    question: Callable[..., Any],
    cards: tuple[Card, ...],
    dtype: jnp.dtype,
    placement: Placement,
    caches_trace: bool = False,
) -> Any:
    """Every device answers for its own images. The weights come `flipped`."""

    def local(weights: Sequence[Weights], images: tuple[Sequence[Regions], Any]) -> Any:
        networks = [
            Network.bind(card, flipped(own, placement.platform), dtype, placement.platform)
            for card, own in zip(cards, weights, strict=True)
        ]
        readings = [(network, network.encoder(own)) for network, own in zip(networks, images[0], strict=True)]
        return question(readings, *images[1])

    if caches_trace and isinstance(question, Describe):
        return caches.cached_trace(local, (weights, (regions, arrays)), repr((question, cards, dtype)))
    return placement.per_device(local)(weights, (regions, arrays))


def region_states(readings: Readings) -> Float[Array, "batch regions width"]:
    return jnp.concatenate([encoded.layers[-1] for _, encoded in readings], axis=-1)


def predicate_probabilities(readings: Readings) -> Float[Array, "batch regions regions predicates"]:
    """A region paired with itself gets NaN."""
    logits = mixed([network.relation_head.all_pairs(encoded) for network, encoded in readings])
    return jnp.where(jnp.eye(logits.shape[1], dtype=bool)[..., None], jnp.nan, jax.nn.softmax(logits))


def token_log_probabilities(readings: Readings, captions: PackedCaptions) -> Float[Array, "batch tokens"]:
    logits = mixed([decoder(memory, captions).logits for decoder, memory in _speakers(readings)])
    return log_probability(logits, captions.targets)


def attention(
    readings: Readings, captions: PackedCaptions
) -> tuple[Float[Array, "batch tokens regions"], Float[Array, "batch regions regions"]]:
    """From each word and from each region, as means over layers and heads."""
    of_words = [
        layer for decoder, memory in _speakers(readings) for layer in decoder(memory, captions).attention
    ]
    of_regions = [layer for _, encoded in readings for layer in encoded.attention]
    return jnp.concatenate(of_words, axis=1).mean(axis=1), jnp.concatenate(of_regions, axis=1).mean(axis=1)


def links(readings: Readings, captions: PackedCaptions) -> Links:
    """As probabilities, for the word that each token reads."""
    each = [
        network.link_head(encoded, decoder(memory, captions).states, captions)
        for (network, encoded), (decoder, memory) in zip(readings, _speakers(readings), strict=True)
    ]
    lengths, boxes = map(jnp.stack, zip(*each, strict=True))
    return Links(jax.nn.softmax(lengths).mean(axis=0), jax.nn.sigmoid(boxes).mean(axis=0))


def _speakers(readings: Readings) -> list[tuple[Decoder, Memory]]:
    return [(network.decoder, network.decoder.memory(encoded)) for network, encoded in readings]


class Steering(NamedTuple):
    """The regions that a caption is to be about, and the automaton of what it must say."""

    about: Bool[Array, "batch regions"]
    transitions: Int[Array, "batch states words"]


class Ranked(NamedTuple):
    """Relations, best first. Where an image has too few, the probability is -1."""

    triples: Int[Array, "batch relations 3"]  # subject, predicate, object
    probabilities: Float[Array, "batch relations"]


class GraphAnswer(NamedTuple):
    one_a_pair: Ranked
    unconstrained: Ranked
    labels: Int[Array, "batch regions"]
    label_scores: Float[Array, "batch regions"]


for _kind in Candidates, Links, GraphAnswer, Ranked:
    jax.export.register_namedtuple_serialization(_kind, serialized_name=f"reformer_jax.{_kind.__name__}")


@dataclasses.dataclass(frozen=True)
class Describe:
    """The question of an image's captions and graph.

    Attributes:
        outputs: Which of "captions", "phrases" and "relations" to give.
        left_out: Predicates, by id, that no relation may have.
    """

    card: Card
    decoding: Decoding
    outputs: tuple[str, ...]
    left_out: tuple[int, ...] = ()

    def __call__(
        self,
        readings: Readings,
        seeds: UInt32[Array, " batch"],
        box_scores: Float[Array, "batch regions"],
        is_object: Bool[Array, "batch regions"],
        steering: Steering | None = None,
    ) -> tuple[Candidates | None, Links | None, GraphAnswer | None]:
        """Graphs join the regions of `is_object`. A box score of -1 asks for the model's own."""
        captions = self._captions(readings, seeds, steering) if "captions" in self.outputs else None
        return (
            captions,
            links(readings, _best_of(captions)) if captions and "phrases" in self.outputs else None,
            self._graph(readings, box_scores, is_object) if "relations" in self.outputs else None,
        )

    def _captions(
        self, readings: Readings, seeds: UInt32[Array, " batch"], steering: Steering | None
    ) -> Candidates:
        """Best first."""
        how, repeatable = self.decoding, self.card.config.repeatable_words
        count, table = how.hypotheses(self.card.beam_size), steering.transitions if steering else None
        # As in ORT's code, only plain greedy decoding may write the unknown word.
        rules = Rules(
            count == 1 and not (how.samples or repeatable or steering), repeatable, how.no_repeat_ngram
        )
        speakers = []
        for (network, encoded), (decoder, memory) in zip(readings, _speakers(readings), strict=True):
            if steering and hasattr(network, "link_head"):
                memory = memory._replace(cue=network.link_head.cue(encoded, steering.about[:, None]))
            speakers.append((for_decoding(decoder), memory))
        if how.is_by_consensus(self.card.beam_size) and not steering:
            return consensus(speakers, count, rules)
        if steering and not (self.card.beam_size or how.n_best):
            return without_doubles(beam_search(speakers, count, rules, count, how.length_penalty, table))
        if not how.samples:
            return beam_search(speakers, count, rules, max(how.n_best, 1), how.length_penalty, table)
        tokens, scores = sample(speakers, seeds, count, rules, how.temperature, how.top_p)[0]
        lengths = jnp.minimum((tokens != END).sum(axis=-1) + 1, tokens.shape[-1])
        order = jnp.argsort(-scores / lengths**how.length_penalty)
        return Candidates(_pick(tokens, order), _pick(scores, order))

    def _graph(
        self,
        readings: Readings,
        box_scores: Float[Array, "batch regions"],
        mask: Bool[Array, "batch regions"],
    ) -> GraphAnswer:
        batch, regions = mask.shape
        naming = readings if "labels" in self.card.outputs else readings[:1]
        label_logits = mixed([network.relation_head.labels(encoded) for network, encoded in naming])
        label_probabilities = jax.nn.softmax(label_logits).at[..., :FIRST_LABEL].set(0)
        label_scores = label_probabilities.max(axis=-1)
        box_scores = jnp.where(box_scores < 0, label_scores, box_scores)

        is_pair = (mask[:, :, None] & mask[:, None] & ~jnp.eye(regions, dtype=bool)).reshape(batch, -1)
        pair_scores = (box_scores[:, :, None] * box_scores[:, None]).reshape(batch, -1)
        # Background is dropped without renormalising, as in the benchmark's protocol.
        probabilities = predicate_probabilities(readings).reshape(batch, regions**2, -1)[
            ..., FIRST_PREDICATE:
        ]
        probabilities = self._adjusted(probabilities)
        pairs = _best(jnp.where(is_pair, pair_scores * probabilities.max(axis=-1), -1))

        # The best relations of all lie within the best pairs, so only those are searched again.
        is_pair, pair_scores = _pick(is_pair, pairs)[..., None], _pick(pair_scores, pairs)[..., None]
        probabilities = jnp.where(is_pair, _pick(probabilities, pairs), -1)
        chosen = _best(jnp.where(is_pair, pair_scores * probabilities, -1).reshape(batch, -1))
        places, predicates = jnp.divmod(chosen, probabilities.shape[-1])

        def triples(pairs: Array, predicates: Array) -> Array:
            return jnp.stack([pairs // regions, predicates + FIRST_PREDICATE, pairs % regions], axis=-1)

        return GraphAnswer(
            Ranked(triples(pairs, probabilities.argmax(axis=-1)), probabilities.max(axis=-1)),
            Ranked(
                triples(_pick(pairs, places), predicates), _pick(probabilities.reshape(batch, -1), chosen)
            ),
            label_probabilities.argmax(axis=-1),
            label_scores,
        )

    def _adjusted(
        self, probabilities: Float[Array, "*pairs predicates"]
    ) -> Float[Array, "*pairs predicates"]:
        """Divided by their frequencies to the power `tail`, keeping each pair's total. Those left out get -1."""
        is_allowed = ~np.isin(np.arange(FIRST_PREDICATE, self.card.predicate_count), self.left_out)
        if self.decoding.tail:
            frequencies = np.array(self.card.predicate_frequencies)
            # One that the last training never showed gets no lift.
            rarity = frequencies.max() / np.where(frequencies > 0, frequencies, frequencies.max())
            lifts = (self.decoding.tail * np.log(rarity)).astype(np.float32)
            total = probabilities.sum(axis=-1, keepdims=True, where=is_allowed)
            probabilities = total * jax.nn.softmax(jnp.log(probabilities + 1e-37) + lifts, where=is_allowed)
        return jnp.where(is_allowed, probabilities, -1)


def _best_of(captions: Candidates) -> PackedCaptions:
    targets = jnp.pad(captions.tokens[:, 0], ((0, 0), (0, 1)), constant_values=END)
    slots = jnp.arange(targets.shape[1])
    return PackedCaptions(targets, jnp.where(slots <= (targets != END).sum(axis=1, keepdims=True), slots, -1))


def _pick(values: Array, indices: Int[Array, "batch picked"]) -> Array:
    return jax.vmap(operator.getitem)(values, indices)


def _best(scores: Float[Array, "batch candidates"]) -> Int[Array, "batch best"]:
    return lax.top_k(scores, min(BEST_RELATIONS, scores.shape[1]))[1]
