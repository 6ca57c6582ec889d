"""Functions of boxes. Boxes are corners x1, y1, x2, y2 as fractions of the image."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

# The floor on sizes and offsets, which keeps every logarithm finite.
_TINY = 1e-3
FREQUENCIES = (100 * 1000 ** (-np.arange(8) / 8)).astype(np.float32)


def _centres(boxes: Float[Array, "*shape 4"]) -> Float[Array, "*shape 2"]:
    return (boxes[..., :2] + boxes[..., 2:]) * 0.5


def _sizes(boxes: Float[Array, "*shape 4"]) -> Float[Array, "*shape 2"]:
    return boxes[..., 2:] - boxes[..., :2]


def _area(sizes: Float[Array, "*shape 2"]) -> Float[Array, "*shape 1"]:
    return sizes[..., :1] * sizes[..., 1:]


def box_vector(boxes: Float[Array, "*shape 4"]) -> Float[Array, "*shape 9"]:
    """Centre, size, corners and area (ReFormer 3.3.1)."""
    return jnp.concatenate([_centres(boxes), _sizes(boxes), boxes, _area(_sizes(boxes))], axis=-1)


def displacements(
    boxes: Float[Array, "batch regions 4"], size_plus_one: bool
) -> Float[Array, "batch regions regions 4"]:
    """ORT eq. 6, from each query region (axis 1) to each key region (axis 2).

    ORT's code adds 1 to sizes that are already fractions of the image; `size_plus_one` does the same.
    """
    sizes = _sizes(boxes) + 1 if size_plus_one else jnp.maximum(_sizes(boxes), _TINY)
    centres = _centres(boxes)
    offsets = jnp.abs(centres[:, :, None] - centres[:, None]) / sizes[:, :, None]
    ratios = sizes[:, None] / sizes[:, :, None]
    return jnp.log(jnp.concatenate([jnp.maximum(offsets, _TINY), ratios], axis=-1))


def sinusoids(values: Float[Array, "*shape 4"]) -> Float[Array, "*shape 64"]:
    """Emb of ORT eq. 7: 32 sines, then 32 cosines, at eight frequencies a value."""
    angles = (values[..., None] * FREQUENCIES).reshape(*values.shape[:-1], 32)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def pair_vector(
    first: Float[Array, "*#shape 4"], second: Float[Array, "*#shape 4"]
) -> Float[Array, "*#shape 13"]:
    """Signed geometry of a pair. Eq. 6 takes absolute offsets, so it cannot tell above from below."""
    first_size, second_size = (jnp.maximum(_sizes(boxes), _TINY) for boxes in (first, second))
    offset = _centres(second) - _centres(first)
    shared = jnp.minimum(first[..., 2:], second[..., 2:]) - jnp.maximum(first[..., :2], second[..., :2])
    overlap = _area(jnp.maximum(shared, 0))
    union = _area(first_size) + _area(second_size) - overlap
    parts = [
        jnp.arcsinh(offset / first_size),
        jnp.arcsinh(offset / second_size),
        2 * (second - first),
        0.5 * jnp.log(second_size / first_size),
        overlap / _area(first_size),
        overlap / _area(second_size),
        overlap / union,
    ]
    return jnp.concatenate(parts, axis=-1)


def region_ranks(
    boxes: Float[Array, "batch regions 4"], mask: Bool[Array, "batch regions"], order: str
) -> Int[Array, "batch regions"]:
    """Each region's place in one of the orderings of ORT's table 2. Ties share a place."""
    key = {
        "size": -_area(_sizes(boxes))[..., 0],
        "left_to_right": _centres(boxes)[..., 0],
        "top_to_bottom": _centres(boxes)[..., 1],
    }[order]
    return ((key[:, None] < key[:, :, None]) & mask[:, None]).sum(axis=-1)
