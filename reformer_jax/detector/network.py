"""The backbone and the head as one compiled function, run over images of a few sizes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from reformer_jax.detector.checkpoint import Checkpoint
from reformer_jax.detector.detr import DetrHead
from reformer_jax.detector.resnet import ResNet


class Output(NamedTuple):
    """For one image. The last class is "no object", and boxes are corners as fractions of the image."""

    feature_map: Float[np.ndarray, "y x channels"]
    probabilities: Float[np.ndarray, "queries classes"]
    boxes: Float[np.ndarray, "queries 4"]


class Network:
    def __init__(self, checkpoint: Checkpoint) -> None:
        modules = ResNet(checkpoint.tensors / "model.backbone.conv_encoder.model"), DetrHead(checkpoint)
        graph, state = nnx.split(modules)
        weights, structure = jax.tree.flatten(state)

        def forward(weights: list[Array], pixels: UInt8[Array, "batch height width 3"]) -> tuple[Array, ...]:
            backbone, head = nnx.merge(graph, jax.tree.unflatten(structure, weights))
            # Accelerators round more by default, and a model should get the same features anywhere.
            with jax.default_matmul_precision("float32"):
                feature_map = backbone(pixels)
                return feature_map, *head(feature_map)

        self._weights = jax.device_put(weights)
        self._forward = jax.jit(forward)

    def __call__(self, images: Sequence[UInt8[np.ndarray, "_ _ 3"]], batch_size: int = 1) -> list[Output]:
        """An output for each image, in order. Each size compiles for `batch_size` and for 1 at most."""
        buckets = defaultdict(list)
        for index, image in enumerate(images):
            buckets[image.shape].append(index)
        running = [
            (batch, self._forward(self._weights, np.stack([images[index] for index in batch])))
            for bucket in buckets.values()
            for batch in _batches(bucket, batch_size)
        ]
        outputs = {
            index: Output(*rows)
            for batch, arrays in running
            for index, *rows in zip(batch, *jax.device_get(arrays), strict=True)
        }
        return [outputs[index] for index in range(len(images))]


def _batches(members: list[int], size: int) -> list[list[int]]:
    """Full batches. The rest are repeated to fill one if they nearly do, and otherwise go singly."""
    batches = [members[start : start + size] for start in range(0, len(members), size)]
    last = batches.pop()
    if len(last) > size * 3 / 4:
        return [*batches, (last * 2)[:size]]
    return batches + [[member] for member in last]
