"""What the `paper` presets promise, and what becomes of runs that an earlier one began."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from reformer_jax import cli, load
from reformer_jax.config import STAGES
from reformer_jax.config_files import to_schema
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference import evaluation
from reformer_jax.training import announce
from reformer_jax.training.planning import fit_to_devices
from reformer_jax.training.run import Run
from tests import tiny

COCO, VG150 = 113_287, 57_723  # Training images.


def test_the_schedules_are_as_long_as_their_sources():
    reformer = to_schema("reformer:paper")
    assert VG150 * reformer.relations.epochs / reformer.relations.batch_size > 50_000
    assert COCO * reformer.scst.epochs / reformer.scst.batch_size == pytest.approx(COCO * 30 / 10)


@pytest.mark.parametrize("name", ["joint", "reformer", "ort", "transformer"])
def test_batches_divide_over_eight_devices_and_only_ort_follows_its_code(name):
    config = to_schema(f"{name}:paper")
    assert not any(getattr(config, stage).batch_size % 8 for stage in STAGES)
    assert config.model.post_norm == (name != "ort")


@pytest.mark.parametrize(
    ("name", "with_glove", "warns"), [("reformer", 0, 1), ("reformer", 1, 0), ("ort", 0, 0)]
)
def test_it_says_that_glove_is_missing(name, with_glove, warns, tiny_data, tmp_path, said):
    (glove := tmp_path / "glove.txt").write_text("dog 1 2 3\n")
    config = tiny.config(tiny_data, f"{name}:paper", **{"data.glove": glove if with_glove else ""})
    run = Run(to_schema(config))
    announce.start(run.config, run.sources, run.stages, None, tmp_path)
    assert said.text.count("--config.data.glove=") == warns


def test_a_run_of_an_earlier_preset_resumes_by_the_command_that_is_named(
    tiny_run, tiny_data, tmp_path, capsys, monkeypatch
):
    folder = shutil.copytree(tiny_run, tmp_path / "my run")
    for file in (folder / "config.json", folder / "run.json"):
        older = re.sub(r'"(post_norm|expects_glove|decoder_dropout)": false,', "", file.read_text())
        assert len(older) < len(file.read_text()) and json.loads(older)
        file.write_text(older)
    assert (
        cli.main(["train", f"--workdir={folder}", *tiny.flags(tiny_data, **{"model.post_norm": True})]) == 2
    )
    message = capsys.readouterr().err
    assert "model.post_norm was False and is now True" in message
    _, *command = shlex.split(re.search("`(.+)`", message)[1])
    monkeypatch.setattr("reformer_jax.tools.run_summary.summary", lambda *_: "")  # It only compiles more.
    assert cli.main([*command, "--config.report_split=none"]) == 0
    assert "scst: finished earlier" in capsys.readouterr().err and not load(folder).card.config.post_norm


def test_predcls_without_features_says_so_once(tiny_run, tiny_data, tmp_path, said):
    scenes = Dataset(tiny_data[0]).split("test")
    write_dataset(tmp_path / "bare", (scene.replace(features=None, feature_source=None) for scene in scenes))
    scorer = evaluation.Evaluation(load(tiny_run).predictor)
    for dataset, notes in ((tiny_data[0], 0), (tmp_path / "bare", 1), (tmp_path / "bare", 1)):
        scorer.graphs(Dataset(dataset).split("test"), ["predcls"])
        assert said.text.count("has no features on its true boxes") == notes


@pytest.mark.slow
@pytest.mark.parametrize("devices", [4, 8])
def test_ort_trains_on_several_devices(devices, tiny_data, tmp_path):
    own = {key: value for key, value in tiny.settings("", tiny_data[1]).items() if "batch_size" not in key}
    flags = [f"--config.{key}={value}" for key, value in (own | {"data.buckets": 1}).items()]
    command = [
        sys.executable,
        "-m",
        "reformer_jax",
        "train",
        "--config=ort:paper",
        f"--workdir={tmp_path}",
        *flags,
    ]
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}, capture_output=True, text=True
    )
    assert done.returncode == 0 and f"Devices:  {devices} x" in done.stderr, done.stderr
    assert [line["stage"] for line in tiny.logged(tmp_path) if line["step"] == 10 and "loss" in line] == [
        "captions",
        "scst",
    ]


@pytest.mark.parametrize(("name", "devices", "size"), [("joint", 8, 16), ("joint", 64, 64), ("ort", 5, 10)])
def test_a_paper_preset_runs_on_any_number_of_devices(name, devices, size):
    assert fit_to_devices(to_schema(f"{name}:paper"), devices).scst.batch_size == size
    assert fit_to_devices(to_schema(f"{name}:small"), devices).scst.batch_size == 32
