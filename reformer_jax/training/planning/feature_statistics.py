"""The mean and scale that standardise a data set's features.

Pooled ReLU features are all positive and far from zero. Adam then moves the thousands of weights of an input
unit in step, and at the small presets' learning rates most units are shut off for good within an epoch.
"""

import numpy as np

from reformer_jax.data.dataset import Split
from reformer_jax.model.embedding import STANDARDIZER
from reformer_jax.model.network import Weights

_IMAGES = 256


def feature_statistics(split: Split, width: int) -> Weights:
    """From images spread evenly over the split. `width` is the model's."""
    usable = np.flatnonzero(split.has_features & (split.region_counts > 0))
    if not len(usable):
        return {}
    scenes = split.read(usable[:: -(-len(usable) // _IMAGES)])
    features = np.concatenate([np.asarray(scene.features, np.float32) for scene in scenes])
    variance = features.var(axis=0)
    # The floor keeps a channel that is nearly always silent from being blown up.
    deviation = np.sqrt(variance + (0.1 * variance.mean() or 1))
    # A feature then has the length of the model's other vectors, and suits the same learning rate.
    gain = min(1, np.sqrt(width / features.shape[1]))
    return {
        f"{STANDARDIZER}mean": features.mean(axis=0),
        f"{STANDARDIZER}scale": np.float32(gain) / deviation,
    }
