"""Which images make each step's batch, and its padded shape.

Both depend only on the seed, the step and the index. So hosts agree without talking, and a run resumes
on any number of devices with the same images in the same order.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

_MULTIPLE = 4
_LEAST_SAVING = 0.02  # of all padded slots; less is not worth compiling another shape
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def steps_per_epoch(weights: Float[np.ndarray, " images"], batch_size: int) -> int:
    return math.ceil(round(weights.sum(), 6) / batch_size)


class Order:
    """Shuffles images each epoch, and batches those of like size together.

    Args:
        images: The indices to draw from.
        sizes: For each padded axis, how much of it each of those images needs.
        buckets: The most sizes that an axis may take.
        weights: How often an epoch shows each of those images, on average.
    """

    def __init__(
        self,
        images: Int[np.ndarray, " images"],
        sizes: Sequence[Int[np.ndarray, " images"]],
        batch_size: int,
        buckets: int,
        seed: Sequence[int],
        weights: Float[np.ndarray, " images"],
    ) -> None:
        self._images, self._weights, self._batch_size, self._seed = images, weights, batch_size, seed
        self._padded = np.stack([_pad_to_buckets(size, buckets) for size in sizes])
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)
        self.steps_per_epoch = steps_per_epoch(weights, batch_size)

    def batch(self, step: int) -> tuple[Int[np.ndarray, " batch"], tuple[int, ...]]:
        """The images of a step, counted from 0, and the size of each padded axis."""
        epoch, place = divmod(step, self.steps_per_epoch)
        members = self._epoch(epoch)[place]
        return self._images[members], tuple(self._padded[:, members].max(axis=1).tolist())

    def _shuffle(self, epoch: int) -> Int[np.ndarray, "steps batch"]:
        random = np.random.default_rng([*self._seed, epoch])
        # An image is due whenever its running total passes a whole number. The totals start evenly spread,
        # so a set of weight 1/4 shows another quarter in each of four epochs.
        starts = np.arange(len(self._images)) * _GOLDEN_RATIO % 1
        before, after = (np.floor(starts + self._weights * passed) for passed in (epoch, epoch + 1))
        due = np.repeat(np.arange(len(self._images)), (after - before).astype(int))
        # The last batch is filled up with images from the first.
        members = np.resize(random.permutation(due), self.steps_per_epoch * self._batch_size)
        members = members[np.lexsort(self._padded[::-1, members])]
        return random.permutation(members.reshape(-1, self._batch_size))


def _pad_to_buckets(sizes: Int[np.ndarray, " images"], buckets: int) -> Int[np.ndarray, " images"]:
    """Rounds sizes up to at most `buckets` values, chosen for the least padding in all."""
    rounded = np.maximum(-(-sizes // _MULTIPLE), 1) * _MULTIPLE
    values, counts = np.unique(rounded, return_counts=True)
    below = counts.cumsum()
    # best[i] is the (slots, edges) of the cheapest cover of all sizes up to values[i].
    best = [(value * count, [value]) for value, count in zip(values, below, strict=True)]
    for _ in range(buckets - 1):
        split_once_more = [
            min(
                [best[i]]
                + [(best[j][0] + value * (below[i] - below[j]), [*best[j][1], value]) for j in range(i)]
            )
            for i, value in enumerate(values)
        ]
        if split_once_more[-1][0] > (1 - _LEAST_SAVING) * best[-1][0]:
            break
        best = split_once_more
    edges = np.array(best[-1][1])
    return edges[np.searchsorted(edges, rounded)]
