"""The arrays that the network reads, and the ids with a fixed meaning."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

END = 0  # The token that starts a caption, ends it, and pads it.
UNKNOWN_WORD, FIRST_WORD = 1, 2
NO_LABEL, UNKNOWN_LABEL, FIRST_LABEL = 0, 1, 2
BACKGROUND, FIRST_PREDICATE = 0, 1  # Background is the predicate of an unrelated pair.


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

    @classmethod
    def of(cls, images: Sequence[Sequence[Any]], width: int) -> "PackedCaptions":
        """From each image's captions, each a sequence of word ids without its END."""
        targets = np.full((len(images), width), END, np.int32)
        positions = np.full((len(images), width), -1, np.int32)
        for row, captions in enumerate(images):
            start = 0
            for words in captions:
                targets[row, start : start + len(words)] = words
                positions[row, start : start + len(words) + 1] = np.arange(len(words) + 1)
                start += len(words) + 1
        return cls(targets, positions)  # type: ignore[arg-type]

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

    @property
    def together(self) -> Bool[Array, "batch tokens tokens"]:
        """Whether two tokens are of one caption."""
        return self.visible | self.visible.mT


def log_probability(
    logits: Float[Array, "*rows classes"], targets: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Of each target."""
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)
