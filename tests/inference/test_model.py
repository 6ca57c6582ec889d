import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import reformer_jax
from reformer_jax import UserError
from reformer_jax.cli import main
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.regions import to_regions
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference.decoding import Decoding
from reformer_jax.inference.folder import load_model
from reformer_jax.metrics.captions import score_captions
from reformer_jax.metrics.graphs import score_graphs
from reformer_jax.model.network import Network


@pytest.fixture(scope="module")
def model(tiny_run):
    return reformer_jax.load(tiny_run / "model")


@pytest.fixture(scope="module")
def scenes(tiny_data):
    return list(Dataset(tiny_data[0]).split("test"))


def crowded(scene, count):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 300, (count, 2))
    return scene.replace(
        boxes=np.c_[corners, corners + random.uniform(9, 150, (count, 2))],
        labels=random.choice(["cat", "Table", "lamp"], count).tolist(),
        scores=random.uniform(0.5, 1, count),
        features=random.normal(size=(count, 32)),
        relations=None,
    )


def test_predictions_keep_their_input_even_with_no_box_or_one(model, scenes):
    assert {0, 1, 2} <= {len(scene.boxes) for scene in scenes}
    for scene, found in zip(scenes, model.describe(scenes), strict=True):
        assert (found.id, found.labels, found.boxes.tolist()) == (
            scene.id,
            scene.labels,
            scene.boxes.tolist(),
        )
        assert isinstance(found.caption, str)
        count = len(scene.boxes)
        assert (
            len({(r.subject, r.object) for r in found.relations})
            == len(found.relations)
            == count * (count - 1)
        )


def test_the_best_hundred_relations_are_those_of_a_full_sort(model, scenes, tiny_run):
    scene, (card, weights) = crowded(scenes[0], 14), load_model(tiny_run)
    network = Network.bind(card, weights)
    logits = network.relation_head.all_pairs(network.encoder(to_regions([scene], card, (1, 14), True)))
    probabilities = special.softmax(np.asarray(logits[0]), axis=-1)[..., 1:]
    ranks = probabilities.max(axis=-1) * np.outer(scene.scores, scene.scores) * (1 - np.eye(14))
    best = [divmod(int(i), 14) for i in np.argsort(-ranks.ravel())[:100]]
    found = model.describe(scene).relations
    assert [r[:3] for r in found] == [(s, card.predicates[probabilities[s, o].argmax()], o) for s, o in best]
    np.testing.assert_allclose(
        [r.probability for r in found], [probabilities[pair].max() for pair in best], rtol=1e-4
    )


def test_the_whole_image_ranks_as_a_doubtful_box(model, scenes):
    scene = crowded(scenes[0], 6)
    scene = scene.replace(
        boxes=[[0, 0, scene.width, scene.height], *scene.boxes[1:]],
        labels=["scene", *scene.labels[1:]],
        scores=[1, *scene.scores[1:]],
    )
    found, weights = model.describe(scene), [0.25, *scene.scores[1:]]
    ranks = [r.probability * weights[r.subject] * weights[r.object] for r in found.relations]
    assert len(ranks) == 30 and (np.diff(ranks) < 1e-6).all()
    np.testing.assert_array_equal(found.scores, weights)  # A scorer ranks by these.


def test_boxes_past_the_limit_are_reported_and_keep_their_numbers(model, scenes, caplog):
    scene = crowded(scenes[0], 40)
    scene = scene.replace(labels=["gnu", *scene.labels[1:]])
    found = model.describe(scene)
    assert len(found.boxes) == 40
    assert {box for r in found.relations for box in (r.subject, r.object)} <= set(
        np.argsort(-scene.scores)[:32]
    )
    assert "more than the model's 32 regions" in caplog.text
    assert "does not know 1 label(s), such as: gnu" in caplog.text


def test_evaluation_equals_scoring_the_predictions(model, scenes, tiny_data, tiny_run):
    recalls = model.evaluate(tiny_data[0], task="predcls", batch_size=4)
    assert recalls["predcls/R@20"] == pytest.approx(score_graphs(model.describe(scenes), scenes)["R@20"])
    captioned = list(Dataset(tiny_data[1]).split("test"))
    expected = score_captions(
        [found.caption for found in model.describe(captioned)], [s.captions for s in captioned]
    )
    stored = json.loads((tiny_run / "results.json").read_text())["test"]
    assert {name: stored[name] for name in expected.corpus} == pytest.approx(expected.corpus)


def test_unlabelled_boxes_are_named_by_the_model(model, scenes, tiny_run):
    found = model.describe(crowded(scenes[0], 5).replace(labels=None, scores=None))
    assert set(found.labels) <= set(load_model(tiny_run)[0].labels)
    assert ((found.scores > 0) & (found.scores < 1)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": None, "features": None}, "has no features or labels"),
        ({"features": np.ones((5, 7))}, "7-number features.*trained on 32-number features from 'generated'"),
        ({"feature_source": "another"}, "from 'another'"),
        ({"features": np.full((5, 32), 1e6)}, "beyond float16"),
    ],
)
def test_input_that_the_model_does_not_know_is_refused(model, scenes, changes, message):
    with pytest.raises(UserError, match=message):
        model.describe(crowded(scenes[0], 5).replace(**changes))


def test_a_model_of_other_features_refuses_photographs(model):
    with pytest.raises(UserError, match="'generated'"):
        model.describe(np.zeros((20, 20, 3), np.uint8))


def test_a_moved_model_predicts_without_tfds_grain_or_orbax(model, scenes, tiny_run, tmp_path):
    shutil.copytree(tiny_run / "model", tmp_path / "moved")
    reformer_jax.write_scenes(tmp_path / "in.jsonl", scenes)
    program = (
        "import sys; sys.modules.update(tensorflow_datasets=None, grain=None, orbax=None)\n"
        "from reformer_jax.cli import main\n"
        "sys.exit(main(['predict', 'in.jsonl', '--model', 'moved', '--out', 'out.jsonl']))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    found = list(reformer_jax.read_scenes(tmp_path / "out.jsonl"))
    assert [(s.id, s.caption) for s in found] == [(s.id, s.caption) for s in model.describe(scenes)]


def test_the_evaluate_command(tiny_run, tiny_data, capsys):
    arguments = ["evaluate", str(tiny_run / "model"), str(tiny_data[0]), "--json"]
    assert main(arguments) == 0
    stored = json.loads((tiny_run / "results.json").read_text())["test"]
    assert json.loads(capsys.readouterr().out) == {
        name: value for name, value in stored.items() if "/" in name
    }
    assert main([*arguments, "--task", "sgdet"]) == 2
    assert "Pack it with --detections" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.safetensors", lambda content: content[:-9], "weights.safetensors is missing or damaged"),
        ("model.json", lambda content: content[:-9], "model.json is missing or damaged"),
        (
            "model.json",
            lambda content: content.replace(b'"words": [', b'"words": ["new",'),
            "does not belong",
        ),
        ("model.json", lambda content: content.replace(b'n": 1', b'n": 99', 1), "format version 99"),
    ],
)
def test_a_damaged_model_folder_is_named(tiny_run, tmp_path, name, damage, message):
    folder = shutil.copytree(tiny_run / "model", tmp_path / "model")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        reformer_jax.load(folder)


def test_mean_recall_is_over_the_data_s_predicates_and_not_the_model_s(model, scenes, tmp_path):
    def only_on(scene, split):
        relations = [relation._replace(predicate="on") for relation in scene.relations]
        return scene.replace(id=f"{split}-{scene.id}", split=split, relations=relations)

    write_dataset(tmp_path / "d", [only_on(scene, split) for split in ("train", "test") for scene in scenes])
    recalls = model.evaluate(tmp_path / "d", task="predcls")
    assert recalls["predcls/mR@20"] == pytest.approx(recalls["predcls/R@20"])
    assert recalls["predcls/R@20"] > 0


def test_precision_can_be_chosen(model, scenes, tiny_run):
    rounded = reformer_jax.load(tiny_run, precision="bfloat16")
    best = [each.describe(scenes[5]).relations[0].probability for each in (model, rounded)]
    assert 0 < abs(best[0] - best[1]) < 0.02
    with pytest.raises(UserError, match="Use auto, float32 or bfloat16"):
        reformer_jax.load(tiny_run, precision="half")


def test_a_beam_past_the_limit_is_refused_and_a_wide_one_takes_few_images(model, scenes, tiny_data):
    for ask in (lambda: model.describe(scenes, beam=513), lambda: model.evaluate(tiny_data[1], beam=10**5)):
        with pytest.raises(UserError, match=r"The beam is .* Give 512 or less"):
            ask()
    assert [Decoding(beam).images_at_once(32, 3) for beam in (None, 5, 128, 512)] == [32, 32, 16, 1]
