import pytest

from reformer_jax import UserError
from reformer_jax.detector import Detector
from reformer_jax.detector.networks.weights import DETR, DINOV2, FASTER_RCNN, OWL_VIT, SIGLIP, Checkpoint
from tests.detector import random_faster_rcnn, tiny_clip, tiny_detr, tiny_dinov2


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return tiny_detr.save(tmp_path_factory.mktemp("tiny_detr"))


@pytest.fixture
def tiny_dinov2_weights(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(DINOV2.variable, str(tiny_dinov2.save(tmp_path_factory.mktemp("tiny_dinov2"))))


@pytest.fixture
def tiny_networks(tiny_weights, tmp_path_factory, monkeypatch):
    monkeypatch.setenv(DETR.variable, str(tiny_weights))
    monkeypatch.setenv(SIGLIP.variable, str(tiny_clip.save_siglip(tmp_path_factory.mktemp("siglip"))))
    monkeypatch.setenv(OWL_VIT.variable, str(tiny_clip.save_owl_vit(tmp_path_factory.mktemp("owl"))))


@pytest.fixture(scope="session")
def detector(tiny_weights):
    return Detector(tiny_weights, size=64, features="detr", regions="10-50")


@pytest.fixture(scope="session")
def tiny_faster_rcnn(tmp_path_factory):
    folder = random_faster_rcnn.save(tmp_path_factory.mktemp("faster_rcnn"))
    lines = [f"{name},synonym\n" for name in random_faster_rcnn.CLASSES]
    (folder / "objects_vocab.txt").write_text("".join(lines))
    return folder


def downloaded(model):
    checkpoint = Checkpoint(model)
    try:
        for name in model.files:
            checkpoint.file(name)
    except UserError as error:
        pytest.skip(f"needs the weights: {error}")
    return checkpoint


@pytest.fixture(scope="session")
def real_detr():
    return downloaded(DETR)


@pytest.fixture(scope="session")
def real_dinov2():
    return downloaded(DINOV2)


@pytest.fixture(scope="session")
def real_faster_rcnn():
    return downloaded(FASTER_RCNN)
