"""Scenes as the network's input. Training, evaluation and prediction all come through here."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from reformer_jax.boxes import areas, is_view
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import NO_LABEL, Regions
from reformer_jax.scene import Scene


def kept_boxes(scene: Scene, limit: int) -> Int[np.ndarray, " kept"]:
    """The boxes that the model sees, in their order: past the limit, views, the most confident, the largest."""
    if len(scene.boxes) <= limit:
        return np.arange(len(scene.boxes))
    scores = np.zeros(len(scene.boxes)) if scene.scores is None else scene.scores
    return np.sort(np.lexsort((*scene.boxes.T, -areas(scene.boxes), -scores, ~is_view(scene)))[:limit])


def to_regions(
    scenes: Sequence[Scene], card: Card, shape: tuple[int, int], with_features: bool, numbered: bool = False
) -> Regions:
    """Pads to `shape`, which is (rows, regions).

    Features are float16, as in a packed data set, unless they are `numbered`, as a `FeatureTable` gives them.
    """
    boxes = np.zeros((*shape, 4), np.float32)
    mask = np.zeros(shape, bool)
    labels = np.full(shape, NO_LABEL, np.int32)
    width, kind = (1, "int32") if numbered else (card.feature_dim, "float16")
    features = np.empty((*shape, width), kind) if with_features else None
    sizes, filled = np.ones((shape[0], 1, 4)), np.zeros(shape[0], int)
    for row, scene in enumerate(scenes):
        count = min(len(scene.boxes), card.max_regions)
        kept = slice(None) if count == len(scene.boxes) else kept_boxes(scene, card.max_regions)
        mask[row, :count] = True
        boxes[row, :count], sizes[row] = scene.boxes[kept], (scene.width, scene.height) * 2
        if scene.labels and card.config.use_labels:
            labels[row, :count] = np.array(card.label_ids(scene.labels))[kept]
        if features is not None and scene.features is not None and count:
            features[row, :count], filled[row] = scene.features[kept], count
    if features is not None:
        features[np.arange(shape[1]) >= filled[:, None]] = 0
    return Regions((boxes / sizes).astype(np.float32).clip(0, 1), mask, labels, features)  # type: ignore[arg-type]


def object_mask(
    scenes: Sequence[Scene], card: Card, shape: tuple[int, int]
) -> Bool[np.ndarray, "rows regions"]:
    """The regions of `to_regions` that may take part in a relation."""
    mask = np.zeros(shape, bool)
    for row, scene in enumerate(scenes):
        kept = kept_boxes(scene, card.max_regions)
        mask[row, : len(kept)] = ~is_view(scene)[kept]
    return mask


def round_up(count: int, multiple: int) -> int:
    """The first positive multiple that holds `count`."""
    return max(-(-int(count) // multiple), 1) * multiple
