"""By default a run trains on no held-out image and no unknown features, and loses no word."""

import json

import numpy as np
import pytest

from reformer_jax import Scene, UserError, load_config
from reformer_jax.config import to_dict
from reformer_jax.config_files import to_schema
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference.folder import load_model, save_model
from reformer_jax.training.run import Run, make_stage
from tests import tiny

STORY = " ".join(f"word{letter}" for letter in "abcdefghijklmnopqrstuvw")


def photo(number, **changes):
    random = np.random.default_rng(number)
    given = {"id": f"{number}-photo.jpg", "width": 40, "height": 30, "boxes": [[0, 0, 5, 5], [2, 2, 9, 9]]}
    given |= {"labels": ["dog", "bed"], "features": random.normal(size=(2, 4)), "split": "train"}
    return Scene(**given | {"captions": [f"dog number {number}"], "relations": [(0, "on", 1)]} | changes)


def planned(folder, *sets, **overrides):
    for number, scenes in enumerate(sets):
        write_dataset(folder / str(number), scenes)
    captions = ",".join(str(folder / str(number)) for number in range(len(sets)))
    return Run(to_schema(load_config("joint", {"data.captions": captions, **overrides})), folder / "run")


def left_out(run):
    return np.flatnonzero(run.stages[0].draws == 0).tolist()


@pytest.mark.parametrize(
    ("trained", "held_out", "is_same"),
    [
        (photo(1), photo(9, id="val/1-photo.JPG"), True),
        (photo(1), photo(1, id="copy", captions=["another writer's"]), True),
        (photo(1), photo(9, captions=["Dog  number 1"]), True),
        (photo(1, captions=[STORY]), photo(9, width=400, height=300, captions=[STORY]), True),
        (photo(1, labels=["ox", "hay"]), photo(9, labels=["ox", "hay"], features=None), True),
        (photo(1, id=7), photo(9, id=7, width=400, height=300), True),
        (photo(1, id=391895), photo(9, id=391895, width=30), True),
        (photo(1, id=7), photo(9, id=7, width=30), False),
        (photo(1), photo(9, width=30, captions=["dog number 1"]), False),
        (photo(1), photo(9), False),
    ],
)
def test_an_image_that_another_set_holds_out_is_known_again(trained, held_out, is_same, tmp_path):
    other = [
        photo(8, width=7, features=None) if held_out.features is None else photo(8),
        held_out.replace(split="test"),
    ]
    run = planned(tmp_path, [photo(0), trained, photo(2)], other)
    assert left_out(run) == ([1] if is_same else [])


def test_a_copy_in_the_same_set_is_left_out_and_one_in_training_stays(tmp_path, said):
    own = [photo(0), photo(1), photo(2, width=50), photo(1, id="copy", split="val")]
    assert left_out(planned(tmp_path, own, [photo(2, width=50, features=None)])) == [1]
    assert "'1-photo.jpg', are also in the val split" in said.text and "left out" in said.text


@pytest.mark.parametrize(("overlap", "expected"), [("drop", [0, 1]), ("ignore", [1]), ("warn", [])])
def test_the_user_may_say_that_ids_mean_nothing(overlap, expected, tmp_path):
    other = [photo(8), photo(9, id="0-photo.jpg", split="test"), photo(1, id="copy", split="test")]
    assert left_out(planned(tmp_path, map(photo, range(3)), other, **{"data.overlap": overlap})) == expected


def test_a_run_of_the_earlier_defaults_resumes_as_it_began(tmp_path, said):
    scenes = [photo(0, captions=[STORY]), photo(1), photo(1, id="copy", split="test")]
    begun = planned(tmp_path, scenes, **{"data.overlap": "warn", "model.max_words": 16})
    settings = to_dict(begun.config)
    del settings["phrase_weight"]
    (tmp_path / "run/captions/checkpoints/1").mkdir(parents=True)
    (tmp_path / "run/captions/origin.json").write_text("{}")
    record = {"format_version": 1, "inputs": begun._input_digests(), "config": settings}
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    for _ in range(2):
        said.clear()
        run = planned(tmp_path, scenes)
        run._folder.claim(run.config, run._input_digests(), {plan.name: plan.steps for plan in run.stages})
        assert left_out(run) == [] and run.stages[0].card.config.max_words == 16
        assert "inflates its scores" in said.text


@pytest.mark.parametrize("start", ["", "pretrained"])
def test_a_long_caption_is_learned_and_rewarded_to_its_end(start, tmp_path):
    write_dataset(tmp_path / "data", [photo(0, features=None, labels=["dog", "cat"], captions=[STORY])])
    settings = {"data.captions": tmp_path / "data", "init_from": start}
    captions, scst = tiny.stages(load_config("joint", settings))
    text = captions.plan.card.caption_text
    assert text(captions.batches(0).captions.captions.targets[0].tolist()) == STORY
    assert text(scst.batches(0).captions.references[0, 0].tolist()) == STORY


@pytest.mark.parametrize("named_too", [False, True])
def test_a_model_of_named_features_does_not_go_on_with_unnamed_ones(named_too, tmp_path):
    card = tiny.card(feature_dim=4, feature_source="lens")
    save_model(tmp_path / "model", card, tiny.weights(card))
    sets = [[photo(0, feature_source="lens")], [photo(1)]] if named_too else [[photo(1)]]
    with pytest.raises(UserError, match=r"does not name the extractor.*'lens'.*--feature-source"):
        planned(tmp_path, *sets, init_from=tmp_path / "model")


def test_a_new_word_starts_as_the_one_that_it_replaces(tmp_path):
    rider = {"boxes": [[12, 1, 24, 20], [4, 10, 36, 29]], "labels": ["person", "horse"], "features": None}
    write_dataset(tmp_path / "data", [photo(0, **rider, captions=["a man riding a zorp"])])
    settings = {"data.captions": tmp_path / "data", "init_from": "pretrained", "freeze_encoder": True}
    old, plan = load_model("pretrained"), Run(to_schema(load_config("joint", settings))).stages[0]
    table = np.asarray(make_stage(plan, {"init_from": old}, tmp_path).first_weights()["decoder.word_table"])
    np.testing.assert_array_equal(table[plan.card.word_ids["zorp"]], table[old.card.word_ids["horse"]])


def test_a_stated_length_holds_and_an_essay_is_refused(tmp_path):
    scenes = [photo(0), photo(1, captions=["a dog", "word " * 300])]
    assert planned(tmp_path, scenes, **{"model.max_words": 9}).stages[0].card.config.max_words == 9
    with pytest.raises(UserError, match=r"'1-photo.jpg' has a caption of 300 words.*max_words=300"):
        planned(tmp_path, scenes)
    assert {to_schema(f"{name}:paper").model.max_words for name in ("joint", "ort", "transformer")} == {16}


def test_captions_from_templates_identify_no_image(said):
    plans = Run(to_schema(load_config("joint:demo"))).stages
    assert all(plan.source.weights.all() for plan in plans) and "left out" not in said.text
