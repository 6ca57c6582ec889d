"""A scene's boxes: their overlaps, and the views, which show a part of the picture and not an object in it."""

import numpy as np
from jaxtyping import Bool, Float

from reformer_jax.scene import Scene

VIEW_LABEL = "scene"
WHOLE_IMAGE = np.array([0, 0, 1, 1])
# The four quarters and the centre, as fractions of the image.
WINDOWS = np.array(
    [[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1], [0.25, 0.25, 0.75, 0.75]]
)
VIEWS = np.vstack([WHOLE_IMAGE, WINDOWS])
VIEW_NAMES = ("whole image", "top left", "top right", "bottom left", "bottom right", "centre")


def whole_image_box(scene: Scene) -> int | None:
    """The box that the detector puts around everything, if the scene has one."""
    if is_view(scene).any():
        return len(scene.boxes) - len(VIEWS)
    first_is_whole = scene.labels and scene.labels[0] == VIEW_LABEL
    return 0 if first_is_whole and np.allclose(scene.boxes[0], [0, 0, scene.width, scene.height]) else None


def is_view(scene: Scene) -> Bool[np.ndarray, " regions"]:
    """Marks `VIEWS`, which come last in a scene that has them. They take part in no relation."""
    found = np.zeros(len(scene.boxes), bool)
    if len(found) >= len(VIEWS) and (scene.labels is None or scene.labels[-1] == VIEW_LABEL):
        fractions = scene.boxes[-len(VIEWS) :] / ([scene.width, scene.height] * 2)
        found[-len(VIEWS) :] = np.abs(fractions - VIEWS).max() < 1e-4
    return found


def object_labels(scene: Scene) -> list[str] | None:
    """The labels of all but the views and the whole image."""
    if scene.labels is None:
        return None
    views, whole = is_view(scene), whole_image_box(scene)
    return [label for box, label in enumerate(scene.labels) if not views[box] and box != whole]


def with_views(scene: Scene) -> Scene:
    """The scene with `VIEWS` after its own boxes, whose numbers therefore stay. It loses its features."""
    if is_view(scene).any():
        return scene.replace(features=None)
    has_labels = scene.labels is not None or not len(scene.boxes)
    return scene.replace(
        boxes=np.vstack([scene.boxes, VIEWS * ([scene.width, scene.height] * 2)]),
        labels=[*(scene.labels or ()), *[VIEW_LABEL] * len(VIEWS)] if has_labels else None,
        scores=None if scene.scores is None else np.append(scene.scores, np.ones(len(VIEWS))),
        features=None,
    )


def areas(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, " boxes"]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def enclosing(boxes: Float[np.ndarray, "boxes 4"]) -> Float[np.ndarray, "one_or_none 4"]:
    return np.hstack([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])[None] if len(boxes) else boxes


def iou(a: Float[np.ndarray, "a 4"], b: Float[np.ndarray, "b 4"]) -> Float[np.ndarray, "a b"]:
    """Intersection over union of every pair of boxes, given as pixel corners.

    Both corner pixels belong to a box, so its width is x2 - x1 + 1. The arithmetic is float32, like the
    benchmark's, which decides overlaps that lie right at a threshold.
    """
    a, b = a.astype(np.float32)[:, None], b.astype(np.float32)[None]
    common = _area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    return common / (_area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - common)


def _area(
    start: Float[np.ndarray, "*boxes 2"], end: Float[np.ndarray, "*boxes 2"]
) -> Float[np.ndarray, "*boxes"]:
    return np.maximum(end - start + 1, 0).prod(axis=-1)
