import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reformer_jax import Scene, UserError
from reformer_jax.detector import Detector
from reformer_jax.feature_source import FEATURELESS_SOURCE, Recipe
from tests.detector import tiny_detr
from tests.detector.tiny_detr import picture


def assert_same_features(first, second):
    np.testing.assert_allclose(first.features, second.features, atol=5e-3)


@pytest.mark.parametrize("size", [(1, 1), (300, 200), (2000, 3)])
def test_scene_has_the_whole_image_then_detections(detector, size):
    (scene,) = detector.detect([picture(0, *size)])
    assert (scene.id, scene.width, scene.height, scene.feature_source) == (0, *size, detector.feature_source)
    assert 10 <= len(scene.boxes) <= 50
    assert scene.features.shape == (len(scene.boxes), tiny_detr.CHANNELS)
    assert (scene.labels[0], scene.boxes[0].tolist()) == ("scene", [0, 0, *size])
    assert set(scene.labels[1:]) <= set(tiny_detr.CLASSES) - {"N/A"}
    assert (np.diff(scene.scores) <= 0).all()
    assert ((scene.boxes >= 0) & (scene.boxes <= size * 2)).all()


@pytest.mark.parametrize("features", ["detr", "dinov2", None])
def test_only_a_request_or_an_older_source_brings_doubtful_boxes(
    tiny_networks, tiny_dinov2_weights, features
):
    made = Detector(size=64, features=features, detector="detr")
    assert min(next(Detector.from_source(made.feature_source).detect([picture()])).scores) >= 0.7
    if features:
        older = Detector.from_source(made.feature_source.partition(";")[0])
        (scene,) = older.detect([picture()])
        assert len(scene.boxes) >= 10 and min(scene.scores) < 0.5 and ";" not in scene.feature_source
        exact = Detector(size=64, features=features, regions="10-50", precision="float32")
        np.testing.assert_array_equal(scene.features, next(exact.detect([picture()])).features)


@pytest.mark.parametrize(
    ("features", "flag", "rounds"),
    [
        ("detr", "avx512_bf16", True),
        ("siglip", "avx512_bf16", True),
        ("siglip", "avx512_vnni", True),
        ("dinov2", "avx512_vnni", False),
        ("siglip", "avx512f", False),
    ],
)
def test_auto_is_what_the_processor_has_instructions_for(
    tiny_networks, tiny_dinov2_weights, monkeypatch, features, flag, rounds
):
    monkeypatch.setattr("jax.__version_info__", (0, 10, 2))
    about = mock.mock_open(read_data=f"flags : {flag} fma")
    monkeypatch.setattr("reformer_jax.runtime.devices.open", about, raising=False)
    pair = (picture(), Scene(id=0, width=96, height=64, boxes=[[10, 5, 55, 40]]))
    auto, exact = (
        next(
            Detector(size=64, features=features, detector="detr", precision=name).pool([pair])
        ).features.astype(float)
        for name in ("auto", "float32")
    )
    error = np.linalg.norm(auto - exact) / np.linalg.norm(exact)
    assert 0 < error < 0.03 if rounds else error == 0


@pytest.mark.parametrize("count", [0, 6, 9, 50])
def test_batching_changes_neither_order_nor_features(detector, count):
    photos = [picture(seed, *((96, 64) if seed % 3 else (64, 64))) for seed in range(count)]
    together, alone = (detector.detect(photos, batch_size=size) for size in (5, 1))
    for position, (first, second) in zip(range(count), zip(together, alone, strict=True), strict=True):
        assert first.id == second.id == position
        np.testing.assert_allclose(first.features[0], second.features[0], atol=5e-3)


def test_closing_early_drops_the_photographs_that_wait(detector, monkeypatch):
    network, runs, closed = detector._networks.networks["detr"], [], threading.Event()

    def forward(pixels, run=network._forward):
        runs.append(threading.current_thread())
        if len(runs) > 8:  # The second window.
            closed.wait(60)
        return run(pixels)

    monkeypatch.setattr(network, "_forward", forward)
    scenes = detector.detect([picture()] * 40, batch_size=1)
    next(scenes)
    scenes.close()
    closed.set()
    runs[0].join(60)
    assert len(runs) in (8, 9) and not runs[0].is_alive()


def test_caller_may_reuse_its_buffer(detector):
    def frames():
        buffer = np.zeros((64, 96, 3), np.uint8)
        for seed in range(8):
            buffer[:] = picture(seed)
            yield buffer

    separate = detector.detect(map(picture, range(8)), batch_size=1)
    for first, second in zip(detector.detect(frames(), batch_size=1), separate, strict=True):
        assert_same_features(first, second)


def test_boxes_are_in_the_upright_pictures_pixels(detector, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    turned, upright = detector.detect([tmp_path / "turned.png", picture()])
    assert (turned.id, turned.width, turned.height) == ("turned.png", 96, 64)
    np.testing.assert_array_equal(turned.boxes, upright.boxes)


def test_damaged_file_is_raised_or_handed_over(detector, tmp_path):
    (tmp_path / "bad.jpg").write_text("no picture")
    photos, errors = [picture(), tmp_path / "bad.jpg", picture()], []
    assert [scene.id for scene in detector.detect(photos, on_error=errors.append)] == [0, 2]
    assert ["bad.jpg" in str(error) for error in errors] == [True]
    with pytest.raises(UserError, match=r"bad\.jpg"):
        list(detector.detect(photos))


def test_given_boxes_get_the_features_of_detected_ones_at_any_scale(detector):
    (detected,) = detector.detect([picture()])
    doubled = Scene(id=7, width=192, height=128, boxes=detected.boxes * 2, relations=[(0, "on", 1)])
    empty = Scene(id=8, width=96, height=64)
    pooled, still_empty = detector.pool([(picture(), doubled), (picture(), empty)])
    assert_same_features(pooled, detected)
    assert (pooled.id, pooled.relations) == (7, doubled.relations)
    assert still_empty.features.shape == (0, tiny_detr.CHANNELS)


def test_boxes_for_a_picture_of_another_shape_are_refused(detector):
    with pytest.raises(UserError, match="96 x 64 when upright"):
        list(detector.pool([(picture(), Scene(id=7, width=64, height=96))]))


def test_source_rebuilds_the_detector(detector, tiny_weights):
    rebuilt = Detector.from_source(detector.feature_source, tiny_weights)
    assert_same_features(*(next(each.detect([picture()])) for each in (detector, rebuilt)))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "unnamed extractor"),
        ("oscar", "'oscar' cannot be made"),
        (FEATURELESS_SOURCE.replace("/v1/", "/v2/"), "Upgrade"),
        (FEATURELESS_SOURCE.replace("320", "99999"), "size 99999"),
        (FEATURELESS_SOURCE, "need weights whose SHA-256"),
    ],
)
def test_other_sources_are_refused_with_the_reason(tiny_weights, source, reason):
    with pytest.raises(UserError, match=reason):
        Detector.from_source(source, tiny_weights)


@given(st.integers(1, 10**5), st.integers(1, 10**5))
def test_every_shape_lands_in_one_of_five_buckets(width, height):
    bucket = Recipe().input_size(width, height)
    assert bucket in [(320, 320), (384, 256), (256, 384), (480, 224), (224, 480)]
    assert (bucket[0] - bucket[1]) * (width - height) >= 0
    for_dinov2 = Recipe().input_size(width, height, "dinov2")
    assert for_dinov2 in [(238, 238), (294, 196), (196, 294), (364, 154), (154, 364)]
    assert np.sign(for_dinov2[0] - for_dinov2[1]) == np.sign(bucket[0] - bucket[1])


@pytest.mark.parametrize(
    ("features", "recorded"),
    [
        ("detr", [1.225, 1.582, 0.157, 0.281, 0.575, 0.86, 0.0]),
        ("dinov2", [0.153, 0.009, -0.721, 0.67, 1.308, -2.055]),
    ],
)
def test_version_1_of_the_recipe_never_changes(tiny_weights, tiny_dinov2_weights, features, recorded):
    """Stored models were trained on its features. Other resizing or pooling needs a new version."""
    boxed = Scene(id=0, width=96, height=64, boxes=[[10, 5, 55, 40]])
    (scene,) = Detector(tiny_weights, size=64, features=features, precision="float32").pool(
        [(picture(), boxed)]
    )
    (feature,) = scene.features
    assert "/v1/" in scene.feature_source
    np.testing.assert_allclose(feature[:: len(feature) // 6], recorded, atol=5e-3)
