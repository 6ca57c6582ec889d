"""The views that follow an image's own boxes do not make a resumed extraction see other boxes."""

from reformer_jax import Scene
from reformer_jax.boxes import with_views
from reformer_jax.tools.extract import _has_boxes_of

GIVEN = Scene(id=1, width=40, height=30, boxes=[[1, 2, 9, 9]], labels=["cat"])


def test_given_and_detected_boxes_are_told_apart():
    pooled, detected = with_views(GIVEN), with_views(GIVEN.replace(scores=[0.9]))
    assert _has_boxes_of(pooled, GIVEN) and _has_boxes_of(pooled, pooled) and _has_boxes_of(detected, None)
    assert not _has_boxes_of(pooled, None)
    assert not _has_boxes_of(pooled, GIVEN.replace(boxes=[[1, 2, 9, 10]]))
