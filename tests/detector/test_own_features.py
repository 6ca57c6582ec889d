import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reformer_jax import Scene, UserError
from reformer_jax.detector import Detector
from tests.detector.tiny_detr import picture

EXAMPLE = str(Path(__file__).parents[2] / "examples/own_features.py")
colour_grid = runpy.run_path(EXAMPLE)["colour_grid"]

pytestmark = pytest.mark.usefixtures("tiny_networks")


def pooled(function, photo, scene):
    return next(Detector(features=function, detector="detr", size=64).pool([(photo, scene)]))


def test_the_function_gets_boxes_in_the_photographs_own_pixels():
    photo = Image.new("RGB", (40, 20), "red")
    photo.paste("blue", (20, 0, 40, 20))
    scene = Scene(id=1, width=400, height=200, boxes=[[0, 0, 150, 200], [250, 50, 420, 90], [400, 9, 400, 9]])
    colours = pooled(colour_grid, photo, scene).features.reshape(3, -1, 3).mean(axis=1)
    np.testing.assert_array_equal(colours, [[1, -1, -1], [-1, -1, 1], [-1, -1, 1]])
    assert pooled(colour_grid, photo, scene.replace(boxes=[])).features.shape == (0, 48)


def test_a_nameless_function_and_a_wrong_shape_are_refused():
    def flat(photo, boxes):
        return np.zeros(5)

    for function, reason in [
        (lambda photo, boxes: boxes, "has no name"),
        (flat, r"flat gave the shape \(5,\)"),
    ]:
        with pytest.raises(UserError, match=reason):
            pooled(function, picture(), Scene(id=1, width=96, height=64))
