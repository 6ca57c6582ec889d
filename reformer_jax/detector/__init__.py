"""From a photograph to a `Scene`: a detector's boxes and labels, with a feature pooled from each box."""

from reformer_jax.detector.pipeline import Detector

__all__ = ["Detector"]
