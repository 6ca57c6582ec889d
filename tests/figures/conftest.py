import numpy as np
import pytest
from PIL import Image

from reformer_jax.figures.explanation import Explanation
from reformer_jax.scene import Scene


@pytest.fixture
def rider():
    """Made-up results on a white photograph, at the size it is drawn. The bird is too doubtful to draw."""
    scene = Scene(
        id="rider.jpg",
        width=600,
        height=450,
        boxes=[
            [0, 0, 600, 450],
            [60, 60, 200, 240],
            [240, 200, 560, 420],
            [400, 40, 480, 100],
            [40, 330, 120, 400],
        ],
        labels=["scene", "person", "horse", "hat", "bird"],
        scores=[1, 0.99, 0.98, 0.9, 0.1],
        caption="a person riding",
        relations=[[1, "riding", 2, 0.9], [1, "wearing", 3, 0.6], [4, "near", 2, 0.5]],
    )
    from_words = np.array([[0.2] * 5, [0.1, 0.6, 0.3, 0, 0], [0, 0, 0.2, 0, 0.8]])
    from_boxes = np.eye(5)
    from_boxes[2] = 0, 0.25, 0.15, 0.6, 0
    return Explanation(scene, from_words, from_boxes, Image.new("RGB", (600, 450), "white"))


@pytest.fixture
def linked(rider, explained):
    """Its caption has phrases, of which one ends within a word. Nothing names the hat."""
    caption, phrases = "A person riding the (white) horse.", [(0, 8, [1]), (16, 33, [2])]
    return explained(rider.scene.replace(caption=caption, caption_phrases=phrases), rider.photo)


@pytest.fixture(scope="session")
def explained():
    """Gives any scene even attention."""

    def explain(scene, photo=None):
        words, boxes = len((scene.caption or "").split()), len(scene.boxes)
        share = 1 / max(boxes, 1)
        return Explanation(scene, np.full((words, boxes), share), np.full((boxes, boxes), share), photo)

    return explain
