import hashlib
import json
import shutil

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from reformer_jax import UserError
from reformer_jax.detector import Detector
from reformer_jax.detector.network import BatchedNetwork, cached, compiled
from reformer_jax.detector.networks.detr import Detr, class_names
from reformer_jax.detector.networks.resnet import FoldedConv
from reformer_jax.detector.networks.weights import DETR, Checkpoint, Tensors
from reformer_jax.feature_source import FEATURELESS_SOURCE
from reformer_jax.runtime import provenance
from tests.detector import tiny_detr

# From DetrForObjectDetection of Transformers 5.27.1, on `tiny_detr.picture()`. A row for every 20th query:
# its corners, and its probabilities of "person" and of no object.
TINY_BY_TRANSFORMERS = [
    [0.058552, 0.276985, 0.604895, 0.723499, 0.310151, 0.144656],
    [0.020858, 0.25939, 0.596737, 0.718017, 0.310332, 0.157308],
    [0.055624, 0.276195, 0.602369, 0.73938, 0.308386, 0.155607],
]
REAL_BY_TRANSFORMERS = [
    [0.097757, 0.433777, 0.493688, 0.528144, 0.003332, 0.764812],
    [0.248956, 0.300348, 0.615937, 0.39322, 0.000759, 0.889882],
    [0.015704, 0.216991, 0.214457, 0.29635, 0.000464, 0.868908],
    [0.138423, 0.435833, 0.411906, 0.526162, 0.001888, 0.758046],
    [-0.000555, 0.229834, 0.197989, 0.406839, 0.000472, 0.8604],
]


def summary(checkpoint):
    ((_, probabilities, boxes),) = BatchedNetwork(Detr, checkpoint)([np.asarray(tiny_detr.picture())])
    return np.hstack([boxes, probabilities[:, [1, -1]]])[::20]


@pytest.fixture
def copy(tiny_weights, tmp_path):
    return shutil.copytree(tiny_weights, tmp_path / "copy")


def test_tiny_weights_match_transformers(tiny_weights):
    np.testing.assert_allclose(summary(Checkpoint(DETR, tiny_weights)), TINY_BY_TRANSFORMERS, atol=1e-5)


def test_real_weights_match_transformers(real_detr):
    assert FEATURELESS_SOURCE.endswith(real_detr.digest)
    np.testing.assert_allclose(summary(real_detr), REAL_BY_TRANSFORMERS, atol=1e-4)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_a_convolution_as_a_product_equals_the_plain_one(stride, dilation):
    random = np.random.default_rng(0)  # Small integers are exact in bfloat16.
    state = {"weight": random.integers(-4, 5, (3, 128, 3, 3)), "bias": np.arange(3)}
    x = jnp.asarray(random.integers(-4, 5, (2, 7, 6, 128)), jnp.float32)
    plain, product = (
        FoldedConv(Tensors(state, state.get, Checkpoint(DETR, ".", dtype)), None, stride, dilation)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    assert product.is_product and not plain.is_product
    np.testing.assert_array_equal(product(x), plain(x))


def test_environment_names_the_folder_unless_an_argument_does(tiny_weights, tmp_path, monkeypatch):
    monkeypatch.setenv(DETR.variable, str(tiny_detr.save(tmp_path, seed=1)))
    unnamed, named, other = (Checkpoint(DETR, each).digest for each in (None, tmp_path, tiny_weights))
    assert unnamed == named != other


def test_the_digest_follows_weights_replaced_in_place(tmp_path):
    digests = set()
    for seed in (1, 1, 2):
        weights = tiny_detr.save(tmp_path, seed=seed) / "model.safetensors"
        expected = hashlib.sha256(weights.read_bytes()).hexdigest()[:8]
        assert [Checkpoint(DETR, tmp_path).digest for _ in range(2)] == [expected, expected]
        digests.add(expected)
    assert len(digests) == 2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
def test_a_kept_network_is_not_built_again_and_follows_its_files(copy, tmp_path, monkeypatch, dtype):
    def kept_equals_plain():
        checkpoint, pixels = Checkpoint(DETR, copy, dtype), np.asarray(tiny_detr.picture())[None]
        boxes = cached(counted, checkpoint)(pixels)[2]
        np.testing.assert_allclose(boxes, compiled(Detr(checkpoint))(pixels)[2], atol=1e-6)
        return len(built)

    def counted(checkpoint):
        built.append(checkpoint)
        return Detr(checkpoint)

    built = []
    monkeypatch.setenv("REFORMER_JAX_CACHE", str(tmp_path / "cache"))
    assert 0 < kept_equals_plain() == kept_equals_plain()
    before = len(built)
    monkeypatch.setitem(provenance._SOURCES, "cli/models.py", b"edited")
    assert kept_equals_plain() == before
    monkeypatch.setitem(provenance._SOURCES, "detector/networks/detr.py", b"edited")
    assert kept_equals_plain() > before
    assert len(list(tmp_path.glob("cache/networks/*/buffer.npy"))) == 1, "the new copy replaces the old"
    tiny_detr.save(copy, seed=1)
    kept_equals_plain()
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"decoder_attention_heads": 1}))
    kept_equals_plain()


def test_a_network_needs_no_cache(tiny_weights, monkeypatch):
    weights = tiny_weights / "model.safetensors"
    monkeypatch.setenv("REFORMER_JAX_CACHE", str(weights / "cache"))
    np.testing.assert_allclose(summary(Checkpoint(DETR, tiny_weights)), TINY_BY_TRANSFORMERS, atol=1e-5)
    assert Checkpoint(DETR, tiny_weights).digest == hashlib.sha256(weights.read_bytes()).hexdigest()[:8]


def test_hub_is_asked_only_for_what_is_not_cached(tiny_weights, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError

    monkeypatch.delenv(DETR.variable, raising=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda _, name, **__: str(tiny_weights / name)
    )
    assert list(class_names(Checkpoint(DETR))) == tiny_detr.CLASSES
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    with pytest.raises(UserError, match=f"could not download.*{DETR.variable}"):
        Detr(Checkpoint(DETR))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b"<html>Quota exceeded</html>"])
def test_missing_or_damaged_file_is_named(copy, name, content):
    (copy / name).unlink()
    if content is not None:
        (copy / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{DETR.variable}"):
        Detector(copy, features="detr")


def test_missing_tensor_is_named(copy):
    tensors = safetensors.numpy.load_file(copy / "model.safetensors")
    del tensors["model.decoder.layers.1.fc2.bias"]
    safetensors.numpy.save_file(tensors, copy / "model.safetensors")
    with pytest.raises(UserError, match=r"no tensor model\.decoder\.layers\.1\.fc2\.bias"):
        Detector(copy, features="detr")


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"dilation": True}, "dilation"), ({"decoder_attention_heads": 3}, "do not divide")],
)
def test_variant_with_the_same_tensors_is_refused(copy, change, reason):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(UserError, match=reason):
        Detector(copy, features="detr")
