"""Pooling and suppression with fixed shapes, against plain loops."""

import jax
import numpy as np
import pytest

from reformer_jax.detector.networks import suppression
from reformer_jax.detector.networks.roi_pool import roi_pool, window_maxima
from reformer_jax.feature_source import RegionRule


def random_boxes(random, count, width, height):
    return np.sort(random.random((count, 2, 2), np.float32), axis=1).reshape(-1, 4) * np.float32(
        [width, height] * 2
    )


def test_pooling_is_the_maximum_of_each_bin():
    random = np.random.default_rng(0)
    feature_map = random.random((38, 63, 2), np.float32)
    boxes = np.vstack(
        [random_boxes(random, 60, 63, 38), [0, 0, 63, 38], [63, 38, 63, 38], [0.5, 2.5, 1.5, 4.5]]
    )

    def bins(first, last):
        first, last = int(first + 0.5), int(last + 0.5)
        edges = np.arange(15, dtype=np.float32) * (np.float32(last - first + 1) / np.float32(14))
        return [slice(first + int(edges[n]), first + int(np.ceil(edges[n + 1]))) for n in range(14)]

    expected = [
        [[feature_map[y, x].max(axis=(0, 1), initial=0) for x in bins(x1, x2)] for y in bins(y1, y2)]
        for x1, y1, x2, y2 in boxes
    ]
    pool = jax.jit(lambda cells, boxes: jax.vmap(roi_pool, (None, 0))(window_maxima(cells), boxes))
    np.testing.assert_array_equal(pool(feature_map, boxes), expected)


@pytest.mark.parametrize("most", [None, 7])
def test_suppression_keeps_what_a_greedy_loop_keeps(most):
    random = np.random.default_rng(1)
    boxes, scores = random_boxes(random, 80, 50, 50), random.standard_normal(80, np.float32)
    scores[::9] = -np.inf

    def overlap(a, b):
        shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    kept = []
    for box in np.argsort(-scores)[: np.isfinite(scores).sum()]:
        if all(overlap(boxes[box], boxes[other]) <= 0.3 for other in kept):
            kept.append(box)
    found = jax.jit(suppression.suppress, static_argnums=3)(boxes, scores, 0.3, most)
    assert np.flatnonzero(np.isfinite(found)).tolist() == sorted(kept[:most])


@pytest.mark.parametrize(
    ("regions", "confident", "present", "expected"),
    [("36", 3, 300, 36), ("36", 90, 300, 36), ("36", 3, 20, 20), ("10-100", 3, 300, 10), ("10-100", 60, 300, 60),
     ("10-100", 200, 300, 100), ("paper", 60, 300, 50)],
)  # fmt: skip
def test_the_confident_are_kept_within_the_rules_bounds(regions, confident, present, expected):
    confidence = np.full(300, -np.inf, np.float32)
    confidence[:present] = np.append(
        np.linspace(0.9, 0.21, confident), np.linspace(0.19, 0, present - confident)
    )
    order, count = jax.jit(suppression.choose, static_argnums=1)(confidence[::-1], RegionRule.of(regions))
    assert np.asarray(order)[: int(count)].tolist() == list(range(299, 299 - expected, -1))


def test_a_suppressed_box_may_fill_up_and_padding_may_not():
    boxes = np.float32([[0, 0, 9, 9], [0, 0, 9, 8], [0, 0, 8, 9], [20, 20, 29, 29]])
    scores = np.float32([[0.6, 0.1], [0.5, 0.25], [0.4, 0.2], [-np.inf, -np.inf]])
    within = jax.jit(suppression.within_classes, static_argnums=2)(boxes, scores, RegionRule())
    np.testing.assert_allclose(within, [0.6, 0.25, 0, -np.inf])
    across = jax.jit(suppression.across_classes, static_argnums=2)(boxes, scores, RegionRule())
    np.testing.assert_allclose(across, [0.6, 0.5, 0.4, -np.inf])
