"""Box overlap as the scene-graph benchmarks define it."""

import numpy as np
from jaxtyping import Float


def iou(a: Float[np.ndarray, "a 4"], b: Float[np.ndarray, "b 4"]) -> Float[np.ndarray, "a b"]:
    """Intersection over union of every pair of boxes, given as pixel corners.

    Both corner pixels belong to a box, so its width is x2 - x1 + 1. The arithmetic is float32, like the
    benchmark's, which decides overlaps that lie right at a threshold.
    """
    a, b = a.astype(np.float32)[:, None], b.astype(np.float32)[None]
    common = _area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    return common / (_area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - common)


def _area(
    start: Float[np.ndarray, "*boxes 2"], end: Float[np.ndarray, "*boxes 2"]
) -> Float[np.ndarray, "*boxes"]:
    return np.maximum(end - start + 1, 0).prod(axis=-1)
