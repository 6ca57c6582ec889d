"""A network as one compiled function, cached between runs, and run over images of a few sizes."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.networks.weights import Checkpoint
from reformer_jax.runtime.caches import cached_or_made, cached_trace

Arrays = tuple[np.ndarray, ...]  # What a network returns, for one image.
Mapper = Callable[..., Iterator[Any]]  # `map`, or an executor's.
NETWORKS_CODE = "detector/network"  # This file, and the folder networks/.
# They keep the networks' barriers, and use AVX-512 where there is any.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander", "xla_cpu_prefer_vector_width": 512}


def compiled(module: nnx.Module, method: str = "__call__") -> functools.partial[Any]:
    """A method of the module as a compiled function, with its weights on the device."""
    forward, weights = _pure(module, method)
    return _bound(forward, weights)


def _bound(forward: Callable[..., Any], weights: list[Any]) -> functools.partial[Any]:
    options = _CPU_OPTIONS if jax.default_backend() == "cpu" else {}
    return functools.partial(jax.jit(forward, compiler_options=options), jax.device_put(weights))


def _pure(module: nnx.Module, method: str = "__call__") -> tuple[Callable[..., Any], list[Array]]:
    graph, state = nnx.split(module)
    weights, structure = jax.tree.flatten(state)

    def forward(weights: list[Array], *inputs: Array) -> Any:
        # Accelerators round more by default, and a model should get the same features anywhere.
        with jax.default_matmul_precision("float32"):
            return getattr(nnx.merge(graph, jax.tree.unflatten(structure, weights)), method)(*inputs)

    return forward, weights


def cached(kind: Callable[[Checkpoint], nnx.Module], checkpoint: Checkpoint) -> functools.partial[Any]:
    """`compiled(kind(checkpoint))`. Later runs map its converted weights from the cache, and trace nothing."""
    with checkpoint.config() as config:
        key = [kind.__name__, checkpoint.digest, checkpoint.dtype.name, config]

    def converted() -> dict[str, np.ndarray]:
        return _in_one_buffer(_pure(kind(checkpoint))[1])

    def built(*arguments: Any) -> Any:
        return _pure(kind(checkpoint))[0](*arguments)

    def forward(*arguments: Any) -> Any:
        return cached_trace(built, arguments, key, NETWORKS_CODE)

    stored = cached_or_made("networks", key, converted, NETWORKS_CODE)
    places = json.loads(stored["places"].item())
    weights = [np.ndarray(shape, dtype, stored["buffer"], start) for shape, dtype, start in places]
    return _bound(forward, weights)


def _in_one_buffer(weights: list[Array]) -> dict[str, np.ndarray]:
    """Each starts at a multiple of 64 bytes, where a CPU uses it without a copy."""
    parts = [np.asarray(weight).ravel().view(np.uint8) for weight in weights]
    starts = np.cumsum([0, *(math.ceil(len(part) / 64) * 64 for part in parts)]).tolist()
    buffer, places = np.zeros(starts.pop(), np.uint8), []
    for weight, part, start in zip(weights, parts, starts, strict=True):
        buffer[start : start + len(part)] = part
        places.append((weight.shape, weight.dtype.name, start))
    return {"buffer": buffer, "places": np.array([json.dumps(places)])}


def in_groups(boxes: Float[np.ndarray, "boxes 4"], size: int) -> Float[np.ndarray, "groups size 4"]:
    """Filled up with repeats, so that one shape compiles however many boxes there are."""
    return np.resize(boxes, (max(math.ceil(len(boxes) / size), 1), size, 4))


class BatchedNetwork:
    def __init__(self, kind: Callable[[Checkpoint], nnx.Module], checkpoint: Checkpoint) -> None:
        self._forward = cached(kind, checkpoint)

    def __call__(
        self, images: Sequence[UInt8[np.ndarray, "_ _ 3"]], batch_size: int = 1, mapper: Mapper = map
    ) -> Iterator[Arrays]:
        """The outputs for each image, in order. Each size compiles for `batch_size` and for 1 at most."""
        buckets = defaultdict(list)
        for index, image in enumerate(images):
            buckets[image.shape].append(index)
        batches = [batch for bucket in buckets.values() for batch in _batches(bucket, batch_size)]
        stacks = (np.stack([images[index] for index in batch]) for batch in batches)
        return _in_order(batches, mapper(self._forward, stacks))


def _in_order(batches: list[list[int]], results: Iterator[tuple[Array, ...]]) -> Iterator[Arrays]:
    outputs = {
        index: tuple(rows)
        for batch, arrays in zip(batches, results, strict=True)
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
