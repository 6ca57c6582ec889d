import dataclasses
import json

import numpy as np
import pytest

from reformer_jax import Scene, UserError, cli, load
from reformer_jax.boxes import is_view
from reformer_jax.detector import Detector
from reformer_jax.detector.networks.weights import SIGLIP, Checkpoint
from reformer_jax.feature_source import extract_command, same_features
from reformer_jax.formats.scene_file import read_scenes
from reformer_jax.inference.folder import load_model, save_model
from tests import tiny
from tests.detector import tiny_clip
from tests.detector.tiny_detr import picture

# From SiglipVisionModel of Transformers 5.27.1, on `picture()`: six channels of its pooled output, and of its
# head on the top right quarter of the patches alone.
TINY_BY_TRANSFORMERS = [
    [-1.33017, 0.14085, -1.56528, -1.42044, -3.25696, 0.84123],
    [-1.23661, -0.67315, -1.752, -1.08782, -3.55105, 0.91647],
]
REAL_BY_TRANSFORMERS = [
    [0.16583, 0.02106, 0.10138, -0.06945, 0.2615, 0.18023],
    [0.11003, -0.1223, 0.07504, -0.11134, 0.3081, 0.22213],
]
BLANK = Scene(id=0, width=96, height=64)

pytestmark = pytest.mark.usefixtures("tiny_networks")


def pooled(scene, precision="float32"):
    return next(Detector(size=64, detector="detr", precision=precision).pool([(picture(), scene)]))


def test_tiny_weights_match_transformers():
    np.testing.assert_allclose(pooled(BLANK).features[[0, 2], :6], TINY_BY_TRANSFORMERS, rtol=1e-3)


def test_real_weights_match_transformers(monkeypatch):
    monkeypatch.delenv(SIGLIP.variable)
    try:
        Checkpoint(SIGLIP).file("model.safetensors")
    except UserError as error:
        pytest.skip(f"needs SigLIP's weights: {error}")
    exact = pooled(BLANK).features.astype(float)
    np.testing.assert_allclose(exact[[0, 2], :6], REAL_BY_TRANSFORMERS, atol=3e-4)
    monkeypatch.setattr("reformer_jax.runtime.devices.photograph_dtype", lambda takes_int8: np.dtype(np.int8))
    assert 0 < np.linalg.norm(pooled(BLANK, "auto").features - exact) < 0.06 * np.linalg.norm(exact)


def test_views_follow_any_number_of_given_boxes_once():
    boxes = [[48, 0, 96, 32], *([x, 5, x + 20, 40] for x in range(39)), [48, 0, 96, 32]]
    given = BLANK.replace(boxes=boxes, labels=["dog"] * 41, relations=[(0, "near", 40)])
    scene = pooled(given)
    assert np.flatnonzero(is_view(scene)).tolist() == list(range(41, 47))
    assert (scene.relations, scene.labels[40:42]) == (given.relations, ("dog", "scene"))
    np.testing.assert_allclose(scene.features[[0, 40], :6], [TINY_BY_TRANSFORMERS[1]] * 2, rtol=1e-3)
    np.testing.assert_array_equal(pooled(scene).features, scene.features)


def test_features_mix_whatever_found_the_boxes(tmp_path, monkeypatch):
    first, second = (Detector(size=64, features="siglip", detector=name) for name in ("detr", "owl-vit"))
    assert first.feature_source != second.feature_source
    assert same_features(first.feature_source, second.feature_source)
    monkeypatch.setenv(SIGLIP.variable, str(tiny_clip.save_siglip(tmp_path, seed=1)))
    assert not same_features(first.feature_source, Detector(size=64, features="siglip").feature_source)
    with pytest.raises(UserError, match=SIGLIP.variable):
        Detector.from_source(first.feature_source)


def test_extract_like_a_model_gives_what_it_sees_of_a_photograph(tiny_run, tmp_path, capsys):
    source = Detector(size=64).feature_source
    assert (
        extract_command(source) == "reformer-jax extract --features siglip --detector detr+owl-vit --size 64"
    )
    card = dataclasses.replace(load_model(tiny_run)[0], feature_dim=tiny_clip.WIDTH, feature_source=source)
    save_model(model := tmp_path / "model", card, tiny.weights(card))
    picture().save(photo := tmp_path / "a.png")
    command = ["extract", str(photo), "--like", str(model), "--out", str(out := tmp_path / "a.jsonl")]
    assert cli.main(command) == cli.main(command) == 0
    (scene,) = read_scenes(out)
    direct, stepwise = load(model).describe([photo, scene])
    assert direct.relations and (direct.caption, direct.relations) == (stepwise.caption, stepwise.relations)
    assert not any(is_view(direct)[[r.subject, r.object]].any() for r in direct.relations)

    assert cli.main([*command, "--size", "96"]) == 2
    assert "--like takes --size from the model" in capsys.readouterr().err
    assert cli.main(["predict", str(photo), "--model", str(model), "--classes", "Zebra, grass"]) == 0
    assert set() < set(json.loads(capsys.readouterr().out)["labels"]) <= {"zebra", "grass"}
