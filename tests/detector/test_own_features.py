import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reformer_jax
from reformer_jax import Scene, UserError, cli
from reformer_jax.detector import Detector
from tests import tiny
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


def test_the_example_is_trained_saved_and_loaded(tmp_path, capsys):
    (photos := tmp_path / "photos").mkdir()
    for seed in range(16):
        picture(seed).save(photos / f"{seed}.png")
    captions, scenes, run = (tmp_path / name for name in ("captions.csv", "scenes.jsonl", "run"))
    captions.write_text("image,caption\n" + "".join(f"{seed}.png,a small picture\n" for seed in range(16)))
    flags = ["--code", EXAMPLE, "--features", "colour_grid", "--detector", "detr", "--size", "64"]
    assert cli.main(["extract", str(photos), *flags, "--out", str(scenes)]) == 0
    reformer_jax.pack(tmp_path / "data", scenes, captions=captions)
    reformer_jax.train(tiny.config(("", tmp_path / "data"), "ort", report_split="none"), run)

    scene = next(reformer_jax.read_scenes(scenes))
    for code in (EXAMPLE, [colour_grid]):
        model = reformer_jax.load(run, code=code)
        np.testing.assert_allclose(model.encode(photos / scene.id), model.encode(scene), atol=1e-5)
    assert model.card.feature_source == scene.feature_source and "/colour_grid;" in scene.feature_source
    with pytest.raises(UserError, match=r"colour_grid.*--code FILE\.py"):
        reformer_jax.load(run).describe(photos / scene.id)
    capsys.readouterr()
    assert cli.main(["predict", str(photos / scene.id), "--model", str(run), "--code", EXAMPLE]) == 0
    assert json.loads(capsys.readouterr().out)["caption"] == model.describe(scene).caption
