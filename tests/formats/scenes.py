"""Generates scenes with every field, compares them, and reads captions alone."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from reformer_jax import Scene
from reformer_jax.formats.parsing.piece import Context
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers import recognise

TEXT = st.text(max_size=8)


@st.composite
def scenes(draw, truth=True):
    def maybe(strategy):
        return draw(st.none() | strategy)

    count = draw(st.integers(0, 3))
    corners = np.sort(draw(arrays(np.float32, (count, 4), elements=st.floats(2, 4096, width=32))))
    box, name = st.integers(0, max(count - 1, 0)), st.text(min_size=1, max_size=8)
    edge = st.tuples(box, name, box, st.none() | st.floats(0, 1))
    features = maybe(arrays(np.float16, (count, 3), elements=st.floats(-65504, 65504, width=16)))
    return Scene(
        id=draw(st.integers(-(2**70), 2**70) | name | st.just("42")),
        width=draw(st.integers(1, 9999) | st.floats(0.5, 9999)),
        height=480,
        boxes=corners,
        labels=maybe(st.lists(TEXT, min_size=count, max_size=count)),
        scores=maybe(arrays(np.float32, count, elements=st.floats(0, 1, width=32))),
        features=features,
        feature_source=None if features is None else "test",
        captions=draw(st.lists(TEXT, max_size=2)),
        relations=maybe(st.lists(edge, max_size=3 * bool(count))),
        truth=maybe(scenes(truth=False)) if truth else None,
        split=maybe(st.sampled_from(["train", "val", "test_2"])),
        caption=maybe(TEXT),
    )


def assert_same(found, expected):
    assert vars(found).keys() == vars(expected).keys()
    for name, value in vars(expected).items():
        other = getattr(found, name)
        assert type(other) is type(value), name
        if isinstance(value, Scene):
            assert_same(other, value)
        elif isinstance(value, np.ndarray):
            np.testing.assert_array_equal(other, value, strict=True)
        else:
            assert other == value, name


def read_captions(path):
    pieces = recognise(path).read(path, Context(Report()))
    return ((piece.id, caption) for piece in pieces for caption in piece.captions)
