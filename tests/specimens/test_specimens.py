"""What earlier releases stored still opens, and still means the same."""

import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import reformer_jax
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.regions import to_regions
from reformer_jax.inference.folder import load_model
from reformer_jax.model.network import Network
from tests import tiny


@pytest.fixture(autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"{getattr(request, 'param', 'format-1')}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


with_checksums = pytest.mark.parametrize("unpacked", ["format-1-checksums"], indirect=True)


def test_packed_data():
    assert [len(list(Dataset("graphs").split(name))) for name in ("train", "val", "test")] == [27, 11, 11]
    scene = Dataset("graphs").split("test")[5]
    assert (scene.id, scene.labels) == ("generated-0-test-5", ("lamp", "plant", "cup", "shelf", "bag"))
    assert scene.boxes[4].tolist() == [269, 313, 362, 389]
    assert scene.relations[0][:3] == (4, "under", 3)
    assert scene.features[0, :2].tolist() == pytest.approx([-0.3787, -1.038], abs=1e-3)
    assert Dataset("captions").split("val")[4].captions[0] == "a white dog right of a shelf"


def test_a_model_folder():
    scene = Dataset("graphs").split("test")[5]
    best = reformer_jax.load("model").describe(scene).relations[0]
    assert best == (4, "above", 1, pytest.approx(0.53743, abs=1e-4))
    card, weights = load_model("model")

    def logits(weights):
        network = Network.bind(card, weights)
        memory = network.decoder.memory(network.encoder(to_regions([scene], card, (1, 5), True)))
        return network.decoder(memory, tiny.packed([[[2, 3]]], 3)).logits[0, 2, :3]

    np.testing.assert_allclose(jax.jit(logits)(weights), [0.84412, -0.58674, 0.98505], atol=1e-4)


def test_a_checkpoint_gives_its_model_and_trains_on():
    reformer_jax.train(reformer_jax.load_config("run/config.json", {"report_split": "none"}), "run")
    card, weights = load_model("run")
    assert len(card.predicate_frequencies) == len(card.predicates)
    np.testing.assert_equal((card.replace(predicate_frequencies=()), weights), tuple(load_model("model")))
    reformer_jax.train(reformer_jax.load_config("run/config.json", {"scst.steps": 11}), "run")
    assert [line["step"] for line in tiny.logged(Path("run"))[-3:]] == [9, 10, 11]


def test_a_finished_run_keeps_the_edits_of_its_card():
    settings, path = {"report_split": "none"}, Path("run/model/model.json")
    reformer_jax.train(reformer_jax.load_config("run/config.json", settings), "run")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"beam_size": 7, "min_confidence": 0.4}))
    for asked, expected in (({}, 0.4), ({"min_confidence": 0.6}, 0.6)):
        reformer_jax.train(reformer_jax.load_config("run/config.json", settings | asked), "run")
        card = load_model("run").card
        assert (card.beam_size, card.min_confidence) == (7, expected)


@pytest.mark.parametrize("file", ["graphs/reformer_jax.json", "model/model.json", "run/run.json"])
def test_a_newer_format_is_refused_by_name(file):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    with pytest.raises(
        reformer_jax.UserError, match=rf"{Path(file).parent}.* has format version 99.*Upgrade"
    ):
        reformer_jax.load("model")
        reformer_jax.train("run/config.json", "run")


def test_a_model_without_frequencies_says_so():
    with pytest.raises(reformer_jax.UserError, match="holds no predicate frequencies"):
        reformer_jax.load("model").describe(Dataset("graphs").split("test")[5], tail=0.5)


@with_checksums
def test_a_model_with_names_and_frequencies():
    model, scene = reformer_jax.load("model"), Dataset("graphs").split("test")[5]
    assert model.card.names == (("label", "cart", "table"), ("predicate", "under", "below"))
    assert model.describe(scene).relations[0] == (1, "left of", 0, pytest.approx(0.34267, abs=1e-4))
    assert model.describe(scene, tail=0.5).relations[0] == (0, "on", 3, pytest.approx(0.34052, abs=1e-4))
    assert list(model.log_probability(scene, ["a red cat"])) == pytest.approx([-11.65299], abs=1e-3)


@with_checksums
def test_scene_files():
    scene = list(reformer_jax.read_scenes("scenes.jsonl"))[2]
    np.testing.assert_array_equal(scene.features, Dataset("graphs").split("test")[2].features)
    prediction = list(reformer_jax.read_scenes("predictions.jsonl"))[2]
    assert prediction.candidates[1] == ("a", pytest.approx(-4.63012, abs=1e-4))
    assert prediction.relations[0] == (2, "left of", 0, pytest.approx(0.53206, abs=1e-4))


@with_checksums
def test_a_checkpoint_with_checksums_gives_its_model_and_trains_on():
    reformer_jax.train(reformer_jax.load_config("run/config.json", {"report_split": "none"}), "run")
    np.testing.assert_equal(load_model("run").weights, load_model("model").weights)
    reformer_jax.train(reformer_jax.load_config("run/config.json", {"scst.steps": 11}), "run")
    assert [line["step"] for line in tiny.logged(Path("run"))[-3:]] == [9, 10, 11]
