"""`pretrained` names two models: the default, and for DINOv2's features the Flickr8k model that reads them."""

import functools
import logging

from reformer_jax.card import Card
from reformer_jax.inference.fitness import knows_features
from reformer_jax.model.network import Weights
from reformer_jax.model_folder import SHIPPED_MODEL, load_model

FLICKR8K_MODEL = SHIPPED_MODEL / "flickr8k"

_logger = logging.getLogger(__name__)


def stand_in(card: Card, feature_dim: int, feature_source: str | None) -> tuple[Card, Weights] | None:
    """The Flickr8k model, if `card` is the default model's and the features may be DINOv2's."""
    if not feature_dim or (feature_source and knows_features(card, feature_dim, feature_source)):
        return None
    default, flickr8k = _cards()
    if card != default or not knows_features(flickr8k, feature_dim, feature_source):
        return None
    _logger.info("These features are not SigLIP's, so the shipped model `flickr8k` reads them.")
    return load_model(FLICKR8K_MODEL)


@functools.cache
def _cards() -> tuple[Card, Card]:
    return load_model(SHIPPED_MODEL)[0], load_model(FLICKR8K_MODEL)[0]
