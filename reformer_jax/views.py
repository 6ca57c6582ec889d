"""Views: regions that show a part of the picture, not an object in it. Extraction adds them."""

import numpy as np
from jaxtyping import Bool

from reformer_jax.scene import Scene

LABEL = "scene"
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
    first_is_whole = scene.labels and scene.labels[0] == LABEL
    return 0 if first_is_whole and np.allclose(scene.boxes[0], [0, 0, scene.width, scene.height]) else None


def is_view(scene: Scene) -> Bool[np.ndarray, " regions"]:
    """Marks `VIEWS`, which come last in a scene that has them. They take part in no relation."""
    found = np.zeros(len(scene.boxes), bool)
    if len(found) >= len(VIEWS) and (scene.labels is None or scene.labels[-1] == LABEL):
        fractions = scene.boxes[-len(VIEWS) :] / ([scene.width, scene.height] * 2)
        found[-len(VIEWS) :] = np.abs(fractions - VIEWS).max() < 1e-4
    return found


def with_views(scene: Scene) -> Scene:
    """The scene with `VIEWS` after its own boxes, whose numbers therefore stay. It loses its features."""
    if is_view(scene).any():
        return scene.replace(features=None)
    has_labels = scene.labels is not None or not len(scene.boxes)
    return scene.replace(
        boxes=np.vstack([scene.boxes, VIEWS * ([scene.width, scene.height] * 2)]),
        labels=[*(scene.labels or ()), *[LABEL] * len(VIEWS)] if has_labels else None,
        scores=None if scene.scores is None else np.append(scene.scores, np.ones(len(VIEWS))),
        features=None,
    )
