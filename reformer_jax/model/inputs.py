"""The arrays that the network reads, and the ids with a fixed meaning."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

END = 0  # The token that starts a caption, ends it, and pads it.
UNKNOWN_WORD = 1
NO_LABEL = 0
UNKNOWN_LABEL = 1
BACKGROUND = 0  # The predicate of an unrelated pair.


class Regions(NamedTuple):
    """A batch of images' regions. Boxes are corners as fractions of the image; absent features are zero."""

    boxes: Float[Array, "batch regions 4"]
    mask: Bool[Array, "batch regions"]
    labels: Int[Array, "batch regions"]
    features: Float[Array, "batch regions feature"] | None


class PackedCaptions(NamedTuple):
    """Each image's captions end to end in one row, so that they share one encoding and little padding.

    `positions` restarts from 0 with every caption, and is -1 in padding.
    """

    targets: Int[Array, "batch tokens"]
    positions: Int[Array, "batch tokens"]

    @property
    def mask(self) -> Bool[Array, "batch tokens"]:
        return self.positions >= 0

    @property
    def inputs(self) -> Int[Array, "batch tokens"]:
        return jnp.where(self.positions > 0, jnp.roll(self.targets, 1, axis=1), END)

    @property
    def visible(self) -> Bool[Array, "batch tokens tokens"]:
        """A token sees itself and the earlier tokens of its own caption."""
        slots = jnp.arange(self.targets.shape[1])
        distance = slots[:, None] - slots
        return (distance >= 0) & (distance <= self.positions[..., None])
