"""A first day on Python 3.13: install, pack, train, die, resume and describe, all in an emulated bucket."""

import json
import signal
import tomllib

import pytest
import skimage.data
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image

from reformer_jax import read_scenes
from tests.detector import tiny_detr
from tests.install import environments
from tests.install.environments import ROOT, installed, run


def assert_a_run_lives(python, stages, request, folder):
    bucket = request.getfixturevalue("bucket")  # Only now, as it also cuts off the package index.
    (folder / "tests").symlink_to(ROOT / "tests")
    run(python, "-m", "tests.training.life", "start", *stages, cwd=folder, status=-signal.SIGKILL)
    assert f"run/{stages[0]}/result.json" not in bucket.names()
    resumed = run(python, "-m", "tests.training.life", "resume", *stages, cwd=folder)
    assert f"{stages[0]}: resuming from step 1" in resumed.stderr
    assert "Traceback" not in resumed.stderr and "damaged" not in resumed.stderr
    assert list(json.loads(bucket.read("run/results.json"))["stages"]) == stages
    found = list(read_scenes(folder / "found.jsonl"))
    assert len(found) == 8 and all(scene.caption is not None for scene in found)


def test_every_lower_bound_is_true(python313, request, tmp_path):
    python = environments.lowest(python313, tmp_path / "env")
    project, versions = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], installed(python)
    for wanted in map(Requirement, project["dependencies"] + project["optional-dependencies"]["gcs"]):
        bounds = [Version(clause.version) for clause in wanted.specifier if clause.operator == ">="]
        assert bounds == [Version(versions[wanted.name])], wanted
    assert "tensorflow" not in versions
    assert_a_run_lives(python, ["relations", "captions", "scst"], request, tmp_path)

    (tmp_path / "detr").mkdir()
    tiny_detr.picture().save(tmp_path / "photo.png")
    flags = [f"--weights={tiny_detr.save(tmp_path / 'detr')}", "--features=detr", "--size=64"]
    run(python, "-m", "reformer_jax", "extract", "photo.png", "--out=photo.jsonl", *flags, cwd=tmp_path)
    assert len(next(iter(read_scenes(tmp_path / "photo.jsonl"))).boxes)


@pytest.mark.slow
def test_the_newest_releases_describe_a_photograph_and_train(python313, tmp_path):
    """It needs the model hub. `doctor` takes a step of each stage."""
    command = [environments.newest(python313, tmp_path / "env"), "-m", "reformer_jax"]
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.jpg")
    run(*command, "predict", "cat.jpg", "--png=figure.png", "--out=cat.jsonl", cwd=tmp_path)
    assert "cat" in next(iter(read_scenes(tmp_path / "cat.jsonl"))).caption.split()
    assert run(*command, "doctor", cwd=tmp_path).stdout.count("one step and a checkpoint") == 3


@pytest.mark.slow
@pytest.mark.parametrize("month", environments.COLABS)
def test_the_notebook_installs_on_colab_beside_tensorflow(month, python313, request, tmp_path):
    python = environments.colab(python313, tmp_path / "env", month)
    before = installed(python)
    cell = "".join(json.loads(environments.NOTEBOOK.read_text())["cells"][1]["source"])
    run(python, "-c", cell, cwd=environments.NOTEBOOK.parent)
    after = installed(python)
    assert {name for name in before if after[name] != before[name]} == {"flax", "tensorflow-metadata"}
    assert "tensorflow" in after
    assert_a_run_lives(python, ["captions"], request, tmp_path)
