"""Changes to a model's weights between rounds of training."""

import numpy as np
from flax import nnx

from reformer_jax.model.card import Card
from reformer_jax.model.network import Network, Weights


def blended(own: Weights, earlier: Weights, share: float) -> Weights:
    """In float32. New labels and predicates come last, and keep their own weights."""
    blend = {name: np.array(array, np.float32) for name, array in own.items()}
    for name, old in earlier.items():
        common = blend[name][tuple(map(slice, old.shape))]
        common[...] = share * common + (1 - share) * np.asarray(old, np.float32)
    return blend


def grown(card: Card, earlier: Weights) -> Weights:
    """For a card with more decoder layers or a larger `ffn_width`. What is new is silent, so outputs stay."""
    fresh = {
        name: 0 * array if name.endswith(("output.kernel", "contract.kernel")) else array
        for name, array in Network(card, nnx.Rngs(0)).weights().items()
    }
    return blended(fresh, earlier, 0)


def trimmed(card: Card, earlier: Weights) -> Weights:
    """For a card without the last of the earlier words."""
    return {name: earlier[name][tuple(map(slice, x.shape))] for name, x in Network.shapes(card).items()}
