"""Non-maximum suppression with fixed shapes, and the rules that choose Faster R-CNN's regions by it.

A score of minus infinity marks a box that is not there.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from reformer_jax.feature_source import RegionRule

Boxes = Float[Array, "boxes 4"]
BoxScores = Float[Array, " boxes"]

_CONFIDENT = 0.2


def suppress(boxes: Boxes, scores: BoxScores, overlap: float | Array, most: int | None = None) -> BoxScores:
    """The scores of the best `most` boxes that overlap no better one of them by more than `overlap`."""
    starts, ends = boxes[:, :2].T, boxes[:, 2:].T
    areas = jnp.multiply(*(ends - starts))

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        waiting, _, count = state
        return (waiting.max() > -jnp.inf) & (count < (most or len(boxes)))

    def keep_best(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        waiting, kept, count = state
        best = waiting.argmax()
        sides = jnp.minimum(ends, ends[:, best, None]) - jnp.maximum(starts, starts[:, best, None])
        shared = jnp.multiply(*sides.clip(0))
        is_best = jnp.arange(len(boxes)) == best
        is_decided = is_best | (shared / (areas + areas[best] - shared) > overlap)
        return jnp.where(is_decided, -jnp.inf, waiting), kept | is_best, count + 1

    start = scores, jnp.zeros(len(boxes), bool), jnp.int32(0)
    return jnp.where(jax.lax.while_loop(is_unfinished, keep_best, start)[1], scores, -jnp.inf)


def within_classes(boxes: Boxes, scores: Float[Array, "boxes classes"], rule: RegionRule) -> BoxScores:
    """Anderson et al.'s confidence: a box's best score among the classes in which it survives, or else 0."""
    survivors = jax.vmap(lambda of_class: suppress(boxes, of_class, rule.overlap))(scores.T)
    return jnp.maximum(survivors.max(axis=0), jnp.minimum(scores[:, 0], 0))


def across_classes(boxes: Boxes, scores: Float[Array, "boxes classes"], rule: RegionRule) -> BoxScores:
    """The PyTorch ports' confidence: one suppression for all, eased in tenths until enough boxes are left."""
    overlaps = np.append(np.arange(rule.overlap, 0.999, 0.1), 1)
    survivors = jax.vmap(lambda overlap: suppress(boxes, scores.max(axis=1), overlap, rule.most))(overlaps)
    counts = (survivors > -jnp.inf).sum(axis=1)
    return survivors[jnp.minimum(counts, rule.least).argmax()]


def choose(confidence: BoxScores, rule: RegionRule) -> tuple[Int[Array, " most"], Int[Array, ""]]:
    """The best boxes in order, and how many of them count: the confident ones, within the rule's bounds."""
    best, order = jax.lax.top_k(confidence, min(rule.most, len(confidence)))
    return order, jnp.minimum((best >= _CONFIDENT).sum().clip(rule.least), (best > -jnp.inf).sum())
