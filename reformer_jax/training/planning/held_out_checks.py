"""Held-out data that could not be scored is refused now, and not after hours of training."""

import logging
from collections.abc import Sequence

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.inference.input_checks import check_inputs
from reformer_jax.metrics.graphs import triplets
from reformer_jax.training.stages import Stage

_logger = logging.getLogger(__name__)


def check_held_out(stages: Sequence[Stage], report_split: str) -> None:
    """Checks the val split and the one to report on, in each stage's data."""
    by_role = {stage.role: stage for stage in stages}
    for role, stage in by_role.items():
        for split in filter(None, map(stage.source.held_out, dict.fromkeys(["val", report_split]))):
            try:
                if role == "graphs":
                    for scene in split.annotations():
                        triplets(scene.graph)
                scored = split.has_graph if role == "graphs" else split.caption_counts > 0
                inputs = np.stack([split.has_features, split.has_labels], axis=1)
                kinds = np.unique(inputs[scored & (split.region_counts > 0)], axis=0)
                for has_features, has_labels in kinds:
                    check_inputs(stage.card, "an image", has_features, has_labels)
            except UserError as error:
                raise UserError(
                    f"data.{role}: in the {split.name} split of {split.dataset.path}, {error}"
                ) from None
    if report_split != "test" and not any(stage.source.held_out(report_split) for stage in stages):
        _logger.warning("The data has no split %r, so the run will end without scores.", report_split)
