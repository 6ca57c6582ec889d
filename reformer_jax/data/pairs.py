"""The regions that stand for true boxes: the pairs that the relation head learns, and what phrases name."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from reformer_jax.boxes import enclosing, iou, is_view
from reformer_jax.config import DataConfig
from reformer_jax.data.regions import kept_boxes
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import BACKGROUND, NO_LABEL
from reformer_jax.scene import Scene

_MATCH_IOU, _AS_GOOD = 0.5, 0.1
_FEW_EXAMPLES = 10  # Keeps a predicate that was seen once or twice from outweighing all others.


class PairTargets(NamedTuple):
    """Listed pairs, each with weights on a few predicates. Padding has weight 0.

    A pair that was sampled weighs as many pairs as it stands for, so the loss is an unbiased estimate of
    the mean over all pairs (ReFormer eq. 3).
    """

    pairs: Int[Array | np.ndarray, "*batch pairs 2"]
    predicates: Int[Array | np.ndarray, "*batch pairs choices"]
    weights: Float[Array | np.ndarray, "*batch pairs choices"]


def predicate_weights(card: Card, data: DataConfig) -> Float[np.ndarray, " predicates"]:
    """What a pair of each predicate weighs in the loss, background first.

    R@K counts every relation alike, and mR@K counts each by 1 / frequency. `rare_weight` mixes in the second.
    """
    weights = np.ones(len(card.predicates))
    if data.rare_weight:
        frequencies = np.array(card.predicate_frequencies)
        weights += data.rare_weight * frequencies.mean() / (frequencies + _FEW_EXAMPLES)
        weights /= np.average(weights, weights=frequencies)
    return np.append(data.background_weight, weights).astype(np.float32)


def matched_boxes(scene: Scene, kept: Int[np.ndarray, " kept"]) -> Int[np.ndarray, " kept"]:
    """The true box that each kept region stands for, or -1. A detection takes the one it overlaps most."""
    if scene.truth is None:
        return kept
    if not len(scene.truth.boxes):
        return np.full(len(kept), -1)
    overlaps = iou(scene.boxes[kept], scene.truth.boxes)
    enough = overlaps >= _MATCH_IOU
    if scene.labels and scene.truth.labels:  # Between a man and his coat, the name decides.
        overlaps = overlaps + (np.array(scene.labels)[kept, None] == np.array(scene.truth.labels))
    return np.where(enough.any(axis=1), np.where(enough, overlaps, 0).argmax(axis=1), -1)


def named_regions(scene: Scene, boxes: Sequence[int]) -> Sequence[int]:
    """The detections that overlap one of a phrase's true boxes, or that together fill a group's one box."""
    if scene.truth is None or not boxes:
        return boxes
    true, objects = scene.truth.boxes[list(boxes)], np.flatnonzero(~is_view(scene))
    overlaps = iou(scene.boxes[objects], true)
    if not overlaps.size or overlaps.max() >= _MATCH_IOU:
        is_best = overlaps >= overlaps.max(axis=0, initial=0) - _AS_GOOD
        return objects[(is_best & (overlaps >= _MATCH_IOU)).any(axis=1)].tolist()
    whole, found = enclosing(true), scene.boxes[objects]
    centres, labels = (found[:, :2] + found[:, 2:]) / 2, np.array(scene.labels or [""] * len(scene.boxes))
    inside = objects[((centres > whole[:, :2]) & (centres < whole[:, 2:])).all(axis=1)]
    groups = [inside[labels[inside] == label] for label in np.unique(labels[inside])]
    fits = [iou(enclosing(scene.boxes[group]), whole).item() for group in groups]
    return groups[np.argmax(fits)].tolist() if max(fits, default=0) >= _MATCH_IOU else ()


def true_labels(scene: Scene, matched: Int[np.ndarray, " kept"], card: Card) -> Int[np.ndarray, " kept"]:
    names = scene.annotated.labels
    return np.array([*card.label_ids(names), NO_LABEL])[matched] if names else np.full(len(matched), NO_LABEL)


def true_pairs(
    scene: Scene, matched: Int[np.ndarray, " kept"], card: Card, slots: int, random: np.random.Generator
) -> PairTargets:
    """Every related pair and every other pair as background, or a sample where `slots` cannot hold them."""
    relations = scene.annotated.relations or ()
    subjects, objects = np.array([(r.subject, r.object) for r in relations], np.int64).reshape(-1, 2).T
    predicates = np.array(card.predicate_ids(r.predicate for r in relations), np.int64)
    is_object = ~is_view(scene)[kept_boxes(scene, card.max_regions)]
    distinct = ~np.eye(len(matched), dtype=bool) & is_object & is_object[:, None]
    hits = (subjects[:, None] == matched)[:, :, None] & (objects[:, None] == matched)[:, None] & distinct
    relation, first, second = np.nonzero(hits)
    related = np.stack([first, second, predicates[relation]], axis=1)
    first, second = np.nonzero(distinct & ~hits.any(axis=0))
    unrelated = np.stack([first, second, np.full_like(first, BACKGROUND)], axis=1)

    listed, weights, used = np.zeros((slots, 3), np.int32), np.zeros((slots, 1), np.float32), 0
    for rows, room in ((related, max(slots // 2, slots - len(unrelated))), (unrelated, slots)):
        count = min(len(rows), room - used)
        if count:
            listed[used : used + count] = rows[random.permutation(len(rows))[:count]]
            weights[used : used + count] = len(rows) / count
            used += count
    return PairTargets(listed[:, :2], listed[:, 2:], weights)
