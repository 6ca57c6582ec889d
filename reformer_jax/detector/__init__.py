"""From a photograph to a `Scene`: a detector's boxes and labels, with a feature pooled from each box."""

from reformer_jax.detector.bottom_up import ClassifiedScene
from reformer_jax.detector.pipeline import Detector
from reformer_jax.detector.regions import WHOLE_IMAGE
from reformer_jax.feature_source import DEFAULT_SOURCE

__all__ = ["DEFAULT_SOURCE", "WHOLE_IMAGE", "ClassifiedScene", "Detector"]
