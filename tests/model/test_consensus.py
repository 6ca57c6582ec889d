"""Consensus decoding, against n-grams that are counted one by one."""

import collections
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, load
from reformer_jax.inference.decoding import Decoding
from reformer_jax.model.decoding import consensus
from reformer_jax.model.decoding.prefixes import Candidates
from reformer_jax.model.inputs import FIRST_WORD

WORDS = ["a", "on", "of", "the", "in", "with", "and", "is", "red", "bus", "car", "toilet", "street"]
captions = st.lists(st.sampled_from([0, 3, 7, 20, 500]), max_size=8)
likeness = jax.jit(consensus.likeness)


def tokens(ranks):
    ranks = [WORDS.index(word) for word in ranks.split()] if isinstance(ranks, str) else ranks
    return np.pad(np.array(ranks, np.int32) + FIRST_WORD, (0, 8 - len(ranks)))


def weighted_ngrams(ranks, size):
    counts = collections.Counter(zip(*(ranks[start:] for start in range(size)), strict=False))
    return {
        ngram: count * min(sum(max(math.log(rank + 1) - 1.5, 0) for rank in ngram), 6)
        for ngram, count in counts.items()
    }


@given(captions, captions)
def test_likeness_is_cider_d_with_ranks_for_frequencies(caption, other):
    cosines = []
    for size in (1, 2, 3, 4):
        ours, theirs = weighted_ngrams(caption, size), weighted_ngrams(other, size)
        overlap = sum(min(ours.get(ngram, 0), weight) * weight for ngram, weight in theirs.items())
        cosines.append(overlap and overlap / math.hypot(*ours.values()) / math.hypot(*theirs.values()))
    expected = np.mean(cosines) * math.exp(-((len(caption) - len(other)) ** 2) / 72)
    assert likeness(tokens(caption), tokens(other)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("candidates", "winner"),
    [
        (["a bus", "a red bus and a red car", "a car"], 1),
        (["a bus", "a red bus and a red bus", "a toilet"], 0),
        (["a toilet and a toilet", "a red car and a red car", None], 1),
    ],
)
def test_the_caption_most_like_the_samples_wins_unless_it_doubles_a_phrase(candidates, winner):
    scores = np.array([-1.0 - place if text else -np.inf for place, text in enumerate(candidates)])
    found = Candidates(np.stack([tokens(text or "a red bus") for text in candidates]), scores)
    votes = np.stack([tokens("a red bus and a red car"), tokens("a red bus on the street")])
    assert consensus._elected(found, votes) == winner


@pytest.mark.parametrize(
    ("candidates", "winner"),
    [
        (["a toilet and a toilet", "a red bus and a red car", "a car"], 1),
        (["a toilet and a toilet", "a red car and a red car", None], 0),
    ],
)
def test_a_steered_caption_is_the_first_that_doubles_no_phrase(candidates, winner):
    scores = np.array([-1.0 - place if text else -np.inf for place, text in enumerate(candidates)])
    found = Candidates(np.stack([tokens(text or "a red bus") for text in candidates])[None], scores[None])
    assert consensus.without_doubles(found).tokens.tolist() == [[found.tokens[0, winner].tolist()]]


def test_the_shipped_model_s_caption_is_of_its_beam_and_depends_on_no_id_or_neighbour():
    model, boxes = load(), [[100, 20, 200, 250], [60, 120, 320, 380]]
    pairs = ["person", "horse"], ["cat", "laptop"], ["person", "horse"]
    scenes = [Scene(id=n, width=400, height=400, boxes=boxes, labels=pair) for n, pair in enumerate(pairs)]
    first, second, again = (found.caption for found in model.describe(scenes))
    assert first == again != second
    beam = model.describe(scenes[0], n_best=Decoding().hypotheses(0)).candidates
    assert first in [caption for caption, _ in beam]
