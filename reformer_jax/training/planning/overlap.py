"""Training images that a run's data also holds out, under any id, as COCO's test split does Visual Genome's."""

import hashlib
import inspect
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from reformer_jax.data.dataset import Dataset, Split
from reformer_jax.feature_source import same_features
from reformer_jax.formats.parsing import ids
from reformer_jax.runtime.caches import cached_arrays
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)
_TELLING_WORDS = 20  # Two photographs hardly share captions that are this long together.
_MARKS = np.dtype([(name, np.int64) for name in ("key", "name", "layout", "labels", "captions")])


def held_out_too(
    role: str, dataset: Dataset, every: Sequence[Dataset], trusts_ids: bool
) -> Bool[np.ndarray, "2 images"]:
    """Marks and reports the images. A second row marks all that merely have the id of another set's."""
    train = dataset.split("train")
    found = np.zeros((2, len(train)), bool)
    for other in {other.fingerprint: other for other in every}.values():
        for split in (other.split(name) for name in other.splits if name != "train"):
            ours, theirs = _marks(train), _marks(split)
            same = _shared(ours["captions"], theirs["captions"]) | _same_inputs(train, ours, split, theirs)
            if trusts_ids and other.fingerprint != dataset.fingerprint:  # Packing judged a set's own ids.
                same |= np.isin(ours["name"], theirs["name"])
                found[1] |= np.isin(ours["key"], theirs["key"])
            if same.any():
                _logger.warning(
                    f"data.{role}: {same.sum()} training images of {dataset.path}, such as "
                    f"{train[same.argmax()].id!r}, are also in the {split.name} split of {other.path}."
                )
            found[0] |= same
    return found


def _same_inputs(train: Split, ours: np.ndarray, split: Split, theirs: np.ndarray) -> np.ndarray:
    """Equal boxes, with equal features or else labels. Only images with equal boxes have their features read."""
    first, second = train.dataset, split.dataset
    is_alike = same_features(first.feature_source, second.feature_source)
    if not (is_alike and 0 < first.feature_dim == second.feature_dim):
        return _shared(ours["labels"], theirs["labels"])

    def features(split: Split, marks: np.ndarray, others: np.ndarray) -> Int[np.ndarray, " images"]:
        found = marks["labels"] * ~split.has_features
        for image in np.flatnonzero(np.isin(marks["layout"], others["layout"]) & split.has_features):
            scene = split[image]
            found[image] = _mark(scene.boxes, scene.features) if len(scene.boxes) else 0
        return found

    return _shared(features(train, ours, theirs), features(split, theirs, ours))


def _shared(ours: np.ndarray, theirs: np.ndarray) -> Bool[np.ndarray, " images"]:
    """0 is no mark, and one that many training images have, such as a class's caption, names no photograph."""
    _, kinds, counts = np.unique(ours, return_inverse=True, return_counts=True)
    return np.isin(ours, theirs) & (ours != 0) & (counts[kinds] <= np.clip(len(ours) // 10, 2, 5))


def _marks(split: Split) -> np.ndarray:
    def read() -> dict[str, np.ndarray]:
        return {"marks": np.array([_marks_of(scene) for scene in split.annotations()], _MARKS)}

    key = [split.dataset.fingerprint, split.name, inspect.getsource(ids), inspect.getsource(_marks_of)]
    return cached_arrays("marks", key, read)["marks"]


def _marks_of(scene: Scene) -> tuple[int, ...]:
    key, layout = ids.image_key(scene.id), _mark(float(scene.width), float(scene.height), scene.boxes)
    # Many sets count their images from 0, so a small number names one only together with its shape.
    shape = round(scene.width / scene.height, 1) if key.isdecimal() and len(key) < 5 else None
    labels = _mark(layout, list(scene.labels)) if scene.labels else 0
    words = " ".join(sorted(caption.lower() for caption in scene.captions)).split()
    captions = _mark(words) if len(words) >= _TELLING_WORDS else _mark(layout, words) if words else 0
    return _mark(key), _mark(key, shape), layout, labels, captions


def _mark(*parts: object) -> int:
    pieces = (part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode() for part in parts)
    return int.from_bytes(hashlib.sha256(b"".join(pieces)).digest()[:7])
