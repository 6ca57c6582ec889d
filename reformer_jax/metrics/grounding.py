"""Grounding accuracy, by the protocol of Flickr30k Entities (Plummer et al. 2015)."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from reformer_jax.boxes import enclosing, iou
from reformer_jax.metrics.arguments import paired_lists
from reformer_jax.metrics.graphs import IOU_THRESHOLD


def score_grounding(
    predicted: Sequence[ArrayLike], true: Sequence[ArrayLike], candidates: Sequence[ArrayLike] | None = None
) -> dict[str, float]:
    """The percentage of phrases whose predicted boxes, merged into one, fit their merged true boxes.

    Each argument has a list of pixel boxes for each phrase. One without a predicted box is a miss, and one without
    a true box is left out. `candidates` add the accuracy of their "best_box", and the "ceiling" of their best set.

    >>> score_grounding([[[0, 0, 9, 9]], []], [[[0, 0, 9, 4], [0, 5, 9, 9]], [[0, 0, 4, 4]]])
    {'accuracy': 50.0}
    """
    offered, hits = [()] * len(true) if candidates is None else candidates, []
    for phrase in zip(*paired_lists(predicted=predicted, true=true, candidates=offered), strict=True):
        ours, theirs, choices = (np.reshape(boxes, (-1, 4)) for boxes in phrase)
        if len(target := enclosing(theirs)):
            is_hit = _fits(enclosing(ours), target)
            hits.append([is_hit, _fits(choices, target), _some_set_fits(choices, target)])
    names = ["accuracy"] if candidates is None else ["accuracy", "best_box", "ceiling"]
    return dict(zip(names, (100 * np.mean(hits, axis=0)).tolist(), strict=False)) if hits else {}


def _fits(boxes: Float[np.ndarray, "boxes 4"], target: Float[np.ndarray, "1 4"]) -> bool:
    return bool((iou(boxes, target) >= IOU_THRESHOLD).any())


def _some_set_fits(boxes: Float[np.ndarray, "boxes 4"], target: Float[np.ndarray, "1 4"]) -> bool:
    """A merged box has four sides, so four boxes make any. With its start negated, merging is a maximum."""
    signs, merged = np.array([-1, -1, 1, 1]), boxes
    for _ in range(3):
        merged = merged[_area(merged) <= _area(target) / IOU_THRESHOLD]  # A larger one can never fit.
        if _fits(merged, target):
            return True
        merged = signs * np.unique(np.maximum(signs * merged[:, None], signs * boxes).reshape(-1, 4), axis=0)
    return _fits(merged, target)


def _area(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
    return (boxes[:, 2:] - boxes[:, :2] + 1).prod(axis=1)
