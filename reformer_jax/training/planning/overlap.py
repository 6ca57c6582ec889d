"""Training images that another data set of the run holds out, as Visual Genome's are in COCO's test split."""

import inspect
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Shaped

from reformer_jax.data.dataset import Dataset, Split
from reformer_jax.formats.parsing import ids
from reformer_jax.runtime.caches import cached_arrays

_logger = logging.getLogger(__name__)


def held_out_elsewhere(
    role: str, dataset: Dataset, others: Sequence[Dataset], drop: bool
) -> Bool[np.ndarray, " images"]:
    """Marks and reports them. Only ids are compared, and two sets may give one id to two pictures."""
    train = dataset.split("train")
    shared = np.zeros(len(train), bool)
    for other in {other.fingerprint: other for other in others}.values():
        for name in other.splits:
            if name == "train" or other.fingerprint == dataset.fingerprint:
                continue
            keys = _keys(train)
            if (found := np.isin(keys, _keys(other.split(name)))).any():
                shared |= found
                _logger.warning(
                    "data.%s: %d training images of %s, such as %s, are also in the %s split of %s. %s",
                    *(role, found.sum(), dataset.path, keys[found][0], name, other.path),
                    "They are left out."
                    if drop
                    else "That overlap inflates its scores. --config.data.overlap=drop leaves them out, and "
                    "=ignore says that they are other pictures with the same ids.",
                )
    return shared


def _keys(split: Split) -> Shaped[np.ndarray, " images"]:
    def read() -> dict[str, np.ndarray]:
        return {"keys": np.array([ids.image_key(scene.id) for scene in split.annotations()], str)}

    return cached_arrays("ids", [split.dataset.fingerprint, split.name, inspect.getsource(ids)], read)["keys"]
