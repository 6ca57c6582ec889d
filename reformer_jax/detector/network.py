"""A network as one compiled function, run over images of a few sizes."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

Arrays = tuple[np.ndarray, ...]  # What a network returns, for one image.


def compiled(module: nnx.Module, method: str = "__call__") -> functools.partial[Any]:
    """A method of the module as a compiled function, with its weights on the device."""
    graph, state = nnx.split(module)
    weights, structure = jax.tree.flatten(state)

    def forward(weights: list[Array], *inputs: Array) -> Any:
        # Accelerators round more by default, and a model should get the same features anywhere.
        with jax.default_matmul_precision("float32"):
            return getattr(nnx.merge(graph, jax.tree.unflatten(structure, weights)), method)(*inputs)

    return functools.partial(jax.jit(forward), jax.device_put(weights))


def in_groups(boxes: Float[np.ndarray, "boxes 4"], size: int) -> Float[np.ndarray, "groups size 4"]:
    """Filled up with repeats, so that one shape compiles however many boxes there are."""
    return np.resize(boxes, (max(math.ceil(len(boxes) / size), 1), size, 4))


class BatchedNetwork:
    def __init__(self, module: nnx.Module) -> None:
        self._forward = compiled(module)

    def __call__(self, images: Sequence[UInt8[np.ndarray, "_ _ 3"]], batch_size: int = 1) -> Iterator[Arrays]:
        """The outputs for each image, in order. Each size compiles for `batch_size` and for 1 at most.

        It returns while the device works, so that the next network can be traced meanwhile.
        """
        buckets = defaultdict(list)
        for index, image in enumerate(images):
            buckets[image.shape].append(index)
        running = [
            (batch, self._forward(np.stack([images[index] for index in batch])))
            for bucket in buckets.values()
            for batch in _batches(bucket, batch_size)
        ]
        return _in_order(running)


def _in_order(running: list[tuple[list[int], tuple[Array, ...]]]) -> Iterator[Arrays]:
    outputs = {
        index: tuple(rows)
        for batch, arrays in running
        for index, *rows in zip(batch, *jax.device_get(arrays), strict=True)
    }
    yield from (outputs[index] for index in range(len(outputs)))


def _batches(members: list[int], size: int) -> list[list[int]]:
    """Full batches. The rest are repeated to fill one if they nearly do, and otherwise go singly."""
    batches = [members[start : start + size] for start in range(0, len(members), size)]
    last = batches.pop()
    if len(last) > size * 3 / 4:
        return [*batches, (last * 2)[:size]]
    return batches + [[member] for member in last]
