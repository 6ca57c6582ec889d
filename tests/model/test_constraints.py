"""Constrained search against brute force, and its automaton against a regular expression."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import UserError
from reformer_jax.model.decoding.beam import beam_search
from reformer_jax.model.decoding.constraints import DONE, Demand, transitions
from reformer_jax.model.decoding.prefixes import Rules
from reformer_jax.model.links import named_boxes, phrase_spans
from tests.model.test_decoding import CAPTIONS, log_probabilities, members, speakers


def accepts(table, words):
    state = 0
    for word in words:
        state = table[state, word]
    return state == DONE


@given(st.lists(st.integers(1, 7), max_size=9))
def test_the_automaton_takes_what_the_expression_does(words):
    relation = Demand([{(1,)}, {(2, 3)}, {(4,), (5,)}], breaks={6})
    for caption in (words, [1, *words[:3], 2, 3, *words[3:6], 5, *words[6:], 7]):
        text = "".join(map(str, caption))
        expected = bool(re.search("1.*23[^6]*[45]", text)) and "7" in text
        assert accepts(transitions([relation, Demand([{(7,)}])], 8), caption) == expected


def test_a_wide_search_finds_the_likeliest_caption_that_says_it():
    table = transitions([Demand([{(3, 2)}])], 4)
    tables = np.stack([table] * 6)
    found = jax.jit(lambda w: beam_search(speakers(w), 81, Rules(), transitions=tables))(members(0))
    allowed = [(3, 2) in zip(words, words[1:], strict=False) for words in CAPTIONS]  # noqa: RUF007
    scores = np.where(allowed, log_probabilities((0,)), -np.inf)
    np.testing.assert_allclose(found.log_probabilities[:, 0], scores.max(axis=1), atol=1e-4)
    assert [tuple(row[row > 0]) for row in np.asarray(found.tokens[:, 0])] == [
        CAPTIONS[best] for best in scores.argmax(axis=1)
    ]


def test_too_many_demands_are_refused():
    with pytest.raises(UserError, match="fewer"):
        transitions([Demand([{(word,)}]) for word in range(1, 30)], 30)


def test_the_longer_phrase_wins_and_a_doubtful_one_has_no_box():
    assert phrase_spans(np.eye(9)[[0, 2, 3, 0, 1]]) == [range(3), range(4, 5)]  # a dog bed for cats
    found = [named_boxes(np.array(each)) for each in ([0.9, 0.6, 0.2], [0.1, 0.35, 0.1], [0.29, 0.05], [])]
    assert found == [(0, 1), (1,), (), ()]
    assert named_boxes(np.array([0.6, 0.7, 0.9]), ["dog", "hat", "dog"]) == (0, 2)
