import pytest

from reformer_jax import UserError
from reformer_jax.detector import Detector
from reformer_jax.detector.checkpoint import load_checkpoint
from tests.detector import tiny_detr


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    return tiny_detr.save(tmp_path_factory.mktemp("tiny_detr"))


@pytest.fixture(scope="session")
def detector(tiny_weights):
    return Detector(tiny_weights, size=64)


@pytest.fixture(scope="session")
def real_checkpoint():
    try:
        return load_checkpoint()
    except UserError as error:
        pytest.skip(f"needs DETR's weights: {error}")
