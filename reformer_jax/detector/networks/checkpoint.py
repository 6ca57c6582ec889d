"""The pretrained networks on the model hub."""

from reformer_jax.detector.networks.weights import HUB_MODELS

__all__ = ["HUB_MODELS"]
