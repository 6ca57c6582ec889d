"""What a work folder survives, and what it refuses."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import reformer_jax
from reformer_jax import UserError
from reformer_jax.config_files import to_schema
from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.demo import generate
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference.folder import load_model
from reformer_jax.training.monitor import Monitor
from reformer_jax.training.run import Run
from reformer_jax.training.stages.relations import Relations
from tests import tiny
from tests.training import runs

ONLY_RELATIONS = {"captions.steps": 0, "scst.steps": 0}


@pytest.fixture
def train(tiny_data):
    return lambda workdir, **changes: reformer_jax.train(
        tiny.config(tiny_data, **runs.NO_REPORT, **changes), workdir
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.width": 32}, "model.width was 16 and is now 32"),
        ({"seed": 1, "scst.batch_size": 4}, "seed was 0 and is now 1; scst.batch_size was 8 and is now 4"),
        ({"captions.learning_rate": 1.0}, "captions.learning_rate was"),
        ({"captions.steps": 9}, "captions has had 10 steps, more than the 9 asked for"),
        ({"relations.steps": 0}, "relations was trained, and is now skipped"),
    ],
)
def test_another_run_is_refused_by_name(changes, message, train, tiny_run, tmp_path):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    before = contents(workdir)
    with pytest.raises(UserError, match=message):
        train(workdir, **changes)
    assert contents(workdir) == before


def test_data_may_move_but_not_change(train, tiny_data, tiny_run, tmp_path):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    train(workdir, **{"data.captions": shutil.copytree(tiny_data[1], tmp_path / "moved")})
    runs.assert_same_run(workdir, tiny_run)
    write_dataset(tmp_path / "moved", list(Dataset(tiny_data[1]).split("train"))[1:])
    with pytest.raises(UserError, match=r"data\.captions has other content"):
        train(workdir, **{"data.captions": tmp_path / "moved"})
    (tmp_path / "glove.txt").write_text("a 1 2 3\n")
    with pytest.raises(UserError, match=r"data\.glove has other content"):
        train(workdir, **{"data.glove": tmp_path / "glove.txt"})


def test_a_finished_run_says_so_and_remembers_its_code(train, tiny_run, tmp_path, said):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    record = json.loads((workdir / "run.json").read_text())
    (now,) = record["code"]
    (workdir / "run.json").write_text(json.dumps(record | {"code": [now | {"source": "earlier"}]}))
    for _ in range(2):
        train(workdir)
    assert "Nothing was trained" in said.text and "scst: finished earlier" in said.text
    assert "keeping" not in said.text
    assert json.loads((workdir / "run.json").read_text())["code"] == [now | {"source": "earlier"}, now]
    assert now["release"] == reformer_jax.__version__
    if (root := Path(__file__).parents[2]).joinpath(".git").exists():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=root, text=True).strip()
        assert now["revision"].removesuffix("-dirty") == head


def test_a_folder_of_other_files_is_left_alone(train, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match=r"config\.json would be overwritten"):
        train(tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_bad_loss_and_a_failed_save_stop_a_run_that_then_resumes(train, tiny_run, tmp_path, monkeypatch):
    workdir = runs.rewound(tiny_run, tmp_path / "run", "relations")
    checkpoints, local, read = workdir / "relations" / "checkpoints", Relations.batches, Monitor._read
    before = contents(checkpoints)

    def poisoned(stage, step):
        batches = local(stage, step)
        batches.graphs.regions.features[:] *= np.nan if step == 9 else 1
        return batches

    with monkeypatch.context() as patch, pytest.raises(UserError, match="not finite at step 10 of relations"):
        patch.setattr(Relations, "batches", poisoned)
        train(workdir, **ONLY_RELATIONS)
    assert contents(checkpoints) == before

    def obstructed(monitor, step, metrics):
        if step == 9:
            (checkpoints / "10").write_text("a file where a folder must go")
            with pytest.raises(UserError, match="Another run is using"):
                train(workdir)
        return read(monitor, step, metrics)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"Saving a checkpoint in .* failed"):
        patch.setattr(Monitor, "_read", obstructed)
        train(workdir, **ONLY_RELATIONS)
    assert before.items() <= contents(checkpoints).items()

    train(workdir, **ONLY_RELATIONS)
    assert runs.weights(workdir) == runs.weights(tiny_run, "relations")


def test_damage_and_a_new_tokenizer_change_no_bit(train, tiny_run, tmp_path, monkeypatch, said):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    (workdir / "scst" / "result.json").unlink()
    (workdir / "scst/checkpoints/10/arrays/manifest.ocdbt").write_bytes(b"")
    next(workdir.glob("inferred-labels-*")).write_bytes(b"cut")
    with open(workdir / "metrics.jsonl", "a") as log:
        log.write('{"stage": "scst", "st')
    monkeypatch.setattr(Corpus, "frequent_words", lambda corpus, _: ["new", *corpus.words[::-1]])
    train(workdir)
    assert "10 is damaged" in said.text and "Resuming from step 8" in said.text
    assert "began with another vocabulary" in said.text
    runs.assert_same_run(workdir, tiny_run)
    assert load_model(workdir)[0] == load_model(tiny_run)[0]


def test_more_steps_go_on_from_the_last_and_keep_other_stages_logs(train, tiny_run, tmp_path, said):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    train(workdir, **ONLY_RELATIONS, **{"relations.steps": 12})
    assert "relations: resuming from step 10" in said.text and "Nothing was trained" not in said.text
    lines, earlier = runs.untimed(workdir), runs.untimed(tiny_run)
    assert [line["step"] for line in lines[10:12]] == [11, 12]
    assert lines[:10] + lines[12:] == earlier
    assert json.loads((workdir / "results.json").read_text())["stages"]["relations"]["steps"] == 12


def test_fine_tuning_on_ten_images_learns_their_words(tiny_run, tmp_path, said):
    names = [f"name{letter}" for letter in "abcdefghij"]
    scenes = [
        scene.replace(captions=(f"a {name}",), relations=None)
        for scene, name in zip(generate(5, {"train": 10}), names, strict=True)
    ]
    write_dataset(tmp_path / "mine", scenes)
    settings = {"init_from": tiny_run / "model", "checkpoint_every": 1000, "log_every": 1000, "scst.steps": 1}
    settings |= {"captions.steps": 150, "captions.batch_size": 16, "captions.learning_rate": 0.02}
    settings |= {"model.width": 32}  # The architecture is that of `init_from`.
    reformer_jax.train(tiny.config(("", tmp_path / "mine"), **settings), tmp_path / "run")
    assert "10 are new to the model" in said.text

    old, new = load_model(tiny_run)[0], load_model(tmp_path / "run")[0]
    assert new.words == (*old.words, *names) and new.config == old.config
    found = reformer_jax.load(tmp_path / "run").describe(scenes)
    assert sum(ours.caption == true.captions[0] for ours, true in zip(found, scenes, strict=True)) >= 8
    assert all(scene.relations for scene in found)


def test_a_run_that_began_with_the_flickr8k_model_keeps_it(tmp_path):
    scene = reformer_jax.Scene(
        id=1, width=9, height=9, boxes=[[0, 0, 5, 5]], labels=["horse"], captions=["a horse"]
    )
    write_dataset(tmp_path / "data", [scene])
    settings = {"init_from": "pretrained", "data.captions": tmp_path / "data", "scst.steps": 0}
    config, flickr8k = to_schema(reformer_jax.load_config("joint", settings)), load_model("flickr8k")
    assert Run(config, tmp_path).stages[0].card.words != flickr8k.card.words
    (tmp_path / "run.json").write_text(json.dumps({"inputs": {"init_from": flickr8k.digest}}))
    (tmp_path / "captions/checkpoints/1").mkdir(parents=True)
    (tmp_path / "captions/origin.json").write_text("{}")
    assert Run(config, tmp_path).stages[0].card.words == flickr8k.card.words


def test_the_terms_of_the_first_weights_reach_the_last(tiny_run, train, tmp_path):
    start = shutil.copytree(tiny_run / "model", tmp_path / "start")
    (start / "README.md").write_text("# Ours\n\nLicence: for the museum's staff only.\n")
    for _ in range(2):
        train(tmp_path / "run", init_from=start, **ONLY_RELATIONS)
        assert "museum's staff" in (tmp_path / "run/model/README.md").read_text()
        # The first release wrote no terms beside a stage's weights.
        (tmp_path / "run/relations/model/README.md").write_text("")


def test_a_stage_that_must_start_again_keeps_its_earlier_model(train, tiny_run, tmp_path, said):
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    origin = json.loads((workdir / "scst/origin.json").read_text())
    (workdir / "scst/origin.json").write_text(json.dumps(origin | {"parent": "other"}))
    train(workdir)
    assert "scst starts again" in said.text
    assert (workdir / "scst/model-from-other/weights.safetensors").read_bytes() == runs.weights(tiny_run)
    runs.assert_same_run(workdir, tiny_run)
