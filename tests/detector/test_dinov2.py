import json

import numpy as np
import pytest

from reformer_jax import Scene, UserError
from reformer_jax.detector import Detector
from reformer_jax.detector.network import BatchedNetwork
from reformer_jax.detector.networks.dinov2 import Dinov2
from reformer_jax.detector.networks.weights import DINOV2, Checkpoint
from tests.detector import tiny_dinov2
from tests.detector.tiny_detr import picture

# From Dinov2Model of Transformers 5.27.1, on `picture(0, 98, 56)`: five channels of every 7th token. The tiny
# model's 5 x 5 positions are stretched one way and shrunk the other.
TINY_BY_TRANSFORMERS = [
    [0.44855, 0.18413, -1.03078, 0.91332, 1.29521],
    [0.7487, 1.16095, -0.05299, -0.47427, -0.82668],
    [-1.72774, 1.92183, -0.25088, -0.30293, -0.40199],
    [0.03891, -0.5647, 0.47864, 0.283, 0.3193],
    [-0.85732, -0.7467, -0.44573, 0.59275, 0.55756],
]
REAL_BY_TRANSFORMERS = [
    [-0.77591, 1.79322, -0.19039, -2.71423, -0.99423],
    [-0.66089, 4.16582, 0.21181, -2.77914, 0.93778],
    [-1.35141, 6.0617, -0.64219, -3.25431, 0.58483],
    [0.98791, 5.32771, 0.68174, -2.23425, 0.89621],
    [-0.64032, 2.92227, 1.13939, -3.1948, 0.80409],
]

pytestmark = pytest.mark.usefixtures("tiny_dinov2_weights")


def summary(checkpoint):
    ((patches, class_token),) = BatchedNetwork(Dinov2, checkpoint)([np.asarray(picture(0, 98, 56))])
    return np.vstack([class_token, *patches])[::7, :5]


@pytest.fixture
def with_dinov2(tiny_weights, tiny_dinov2_weights):
    return Detector(tiny_weights, size=64, features="dinov2", regions="10-50")


def test_tiny_weights_match_transformers():
    np.testing.assert_allclose(summary(Checkpoint(DINOV2)), TINY_BY_TRANSFORMERS, atol=2e-5)


def test_real_weights_match_transformers(real_dinov2):
    np.testing.assert_allclose(summary(real_dinov2), REAL_BY_TRANSFORMERS, atol=5e-4)


def test_only_the_features_differ_from_detrs(detector, with_dinov2):
    (plain,), (scene,) = detector.detect([picture()]), with_dinov2.detect([picture()])
    np.testing.assert_array_equal(scene.boxes, plain.boxes)
    assert scene.labels == plain.labels
    assert scene.features.shape == (len(scene.boxes), 2 * tiny_dinov2.WIDTH)
    assert scene.feature_source == f"{plain.feature_source}/dinov2={Checkpoint(DINOV2).digest}"


def test_given_boxes_get_the_features_of_detected_ones(with_dinov2):
    photos = [picture(0), picture(1, 64, 96), picture(2)]
    detected = list(with_dinov2.detect(photos, batch_size=2))
    pairs = [(photo, scene.replace(features=None)) for photo, scene in zip(photos, detected, strict=True)]
    *pooled, empty = with_dinov2.pool([*pairs, (picture(), Scene(id=8, width=96, height=64))], batch_size=1)
    for first, second in zip(detected, pooled, strict=True):
        np.testing.assert_allclose(first.features, second.features, atol=5e-3)
    assert empty.features.shape == (0, 2 * tiny_dinov2.WIDTH)


def test_source_rebuilds_the_detector_from_the_same_weights_only(
    with_dinov2, tiny_weights, tmp_path, monkeypatch
):
    source = with_dinov2.feature_source
    assert Detector.from_source(source, tiny_weights).feature_source == source
    monkeypatch.setenv(DINOV2.variable, str(tiny_dinov2.save(tmp_path, seed=1)))
    with pytest.raises(UserError, match=f"begins {source[-8:]}.*{DINOV2.variable}"):
        Detector.from_source(source, tiny_weights)


@pytest.mark.parametrize(
    "change", [{"patch_size": 16}, {"model_type": "vit"}, *({"num_attention_heads": n} for n in (None, 0, 5))]
)
def test_another_network_is_refused(tmp_path, change):
    path = tiny_dinov2.save(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=r"config\.json does not describe facebook/dinov2-small"):
        Dinov2(Checkpoint(DINOV2, tmp_path))


def test_unknown_features_are_refused(tiny_weights):
    with pytest.raises(UserError, match=r"'dino' is not known.*detr, dinov2"):
        Detector(tiny_weights, features="dino")
