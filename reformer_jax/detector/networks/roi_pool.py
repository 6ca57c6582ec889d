"""RoI pooling (Girshick 2015) with fixed shapes: the maximum over each of a box's 14 by 14 bins.

Bins differ in size, but four windows whose sides are powers of two cover any of them. So the maxima of all
such windows are tabulated once for an image, and a bin is four look-ups.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

BINS = 14

Maxima = Float[Array, "heights widths y x channels"]


def window_maxima(feature_map: Float[Array, "y x channels"]) -> Maxima:
    """Entry (i, j, y, x) is the maximum over 2**i by 2**j cells from (y, x) on. No feature may be negative."""

    def widening(maxima: Array, axis: int) -> Array:
        levels = [maxima]
        while 2 ** len(levels) <= _bins(maxima.shape[axis])[1].max():
            step, padding = 2 ** (len(levels) - 1), [(0, 0, 0)] * maxima.ndim
            padding[axis] = (-step, step, 0)
            levels.append(jnp.maximum(levels[-1], jax.lax.pad(levels[-1], 0.0, padding)))
        return jnp.stack(levels)

    return widening(widening(feature_map, axis=-2), axis=-3)


def roi_pool(maxima: Maxima, box: Float[Array, " 4"]) -> Float[Array, "bins bins channels"]:
    """The box is in cells, and lies within the map. A bin that is wholly past its edge gives zeros."""
    x1, y1, x2, y2 = jnp.floor(box + 0.5).astype(jnp.int32)
    heights, ys = _windows(y1, y2, maxima.shape[2])
    widths, xs = _windows(x1, x2, maxima.shape[3])
    corners = [
        maxima.at[heights[:, None], widths, y[:, None], x].get(mode="fill", fill_value=0)
        for y in ys
        for x in xs
    ]
    return jnp.maximum(jnp.maximum(*corners[:2]), jnp.maximum(*corners[2:]))


def _windows(first: Array, last: Array, cells: int) -> tuple[Int[Array, " bins"], tuple[Array, Array]]:
    """For each bin along one axis: the level of the two windows that cover it, and where they start."""
    starts, sizes = _bins(cells)
    levels = np.log2(sizes).astype(np.int32)
    level, early, late = jnp.asarray([levels, starts, starts + sizes - 2**levels])[:, last - first]
    return level, (first + early, first + late)


def _bins(cells: int) -> tuple[Int[np.ndarray, "lengths bins"], Int[np.ndarray, "lengths bins"]]:
    """The start and size of each bin, in a row for boxes of 1 cell, of 2 cells, and so on.

    The published features follow float32's rounding here, which a compiler would be free to change.
    """
    widths = np.arange(1, cells + 2, dtype=np.float32)[:, None] / np.float32(BINS)
    edges = widths * np.arange(BINS + 1, dtype=np.float32)
    starts, ends = np.floor(edges[:, :-1]).astype(np.int32), np.ceil(edges[:, 1:]).astype(np.int32)
    return starts, ends - starts
