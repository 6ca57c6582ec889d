import asyncio
import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from etils import epath

from reformer_jax import UserError
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training.checkpoints import Checkpoints, Progress
from reformer_jax.training.step import State


def state(step, scale=1.0):
    weights = {"kernel": scale * np.random.default_rng(step).normal(size=(16, 16)).astype(np.float32)}
    return Placement.of().put_state(State(np.asarray(step, np.int32), weights, ()))


@contextlib.contextmanager
def opened(folder, keep=2):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state(0))
    with contextlib.closing(Checkpoints(epath.Path(folder), keep)) as checkpoints:
        yield checkpoints, checkpoints.restore(shapes)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    with opened(folder) as (checkpoints, _):
        for step in (1, 2, 9, 10):
            checkpoints.save(state(step), state(step).weights, Progress(step))
    return folder


def test_old_checkpoints_are_pruned(saved):
    assert {path.name for path in saved.iterdir()} == {"9", "10"}


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip, lambda path: path.unlink()])
def test_no_damaged_file_gives_wrong_weights(damage, saved, tmp_path, said):
    steps = set()
    for number, file in enumerate(path for path in sorted((saved / "10").rglob("*")) if path.is_file()):
        copy = shutil.copytree(saved, tmp_path / str(number))
        damage(copy / file.relative_to(saved))
        said.clear()
        with opened(copy) as (_, (restored, best, progress)):
            for weights in (restored.weights, best):
                np.testing.assert_array_equal(weights["kernel"], state(progress.step).weights["kernel"])
        assert ("10 is damaged" in said.text) == (progress.step == 9) == (not (copy / "10").exists())
        steps.add(progress.step)
    assert 9 in steps


def test_when_all_are_damaged_none_is_removed(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    for step in ("9", "10"):
        (copy / step / "progress" / "metadata").write_text("{}")
    with pytest.raises(UserError, match=r"Every checkpoint in .* is damaged"), opened(copy):
        pass
    assert len(list(copy.iterdir())) == 2


def test_a_newer_format_is_refused_and_not_taken_for_damage(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    (copy / "10" / "progress" / "metadata").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match=r"10 has format version 2.*Upgrade"), opened(copy):
        pass
    assert (copy / "10").exists()


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    with opened(tmp_path) as (checkpoints, _), pytest.raises(FloatingPointError):
        checkpoints.save(state(1, np.inf), state(1).weights, Progress(1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "error", [ValueError("UNAVAILABLE: try later"), MemoryError(), PermissionError(13, "no")]
)
def test_a_passing_failure_is_not_taken_for_damage(error, saved, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise error

    copy = shutil.copytree(saved, tmp_path / "copy")
    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", fail)
    with pytest.raises(UserError, match="Nothing was removed"), opened(copy):
        pass
    assert (copy / "10").exists()


TROUBLE = """
import gc, pathlib, resource, sys, time
from tests.training.test_checkpoints import *
import tests.training.test_checkpoints as module
weights = {f"kernel{number}": np.random.rand(64, 64).astype(np.float32) for number in range(40)}
many = Placement.of().put_state(State(np.asarray(0, np.int32), weights, ()))
module.state, folder = lambda _: many, pathlib.Path(sys.argv[1])
with opened(folder) as (checkpoints, _):
    for step in (1, 2):
        checkpoints.save(many, many.weights, Progress(step))
shutil.rmtree(folder / "2/arrays/d")
try:
    with opened(folder) as (checkpoints, _):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        checkpoints.save(many, many.weights, Progress(3))
except UserError as error:
    print(error, file=sys.stderr)
time.sleep(0.5), gc.collect()
"""


def test_damage_and_a_full_disk_take_one_line_each(tmp_path):
    """With many arrays, so that others are in flight when the first fails."""
    command, root = [sys.executable, "-c", TROUBLE, tmp_path], Path(__file__).parents[2]
    lines = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stderr.splitlines()
    assert len(lines) == 2, "\n".join(lines)
    assert "2 is damaged" in lines[0]
    assert lines[1].startswith("Saving a checkpoint") and "File too large" in lines[1]


def test_a_read_that_fails_after_the_first_is_not_logged_but_other_errors_are(tmp_path, caplog):
    """Which of the reads in flight end before Orbax closes its loop is a race, so this one is made to."""
    with opened(tmp_path / "run"), pytest.raises(ValueError) as missing:
        tensorstore.open({"driver": "zarr", "kvstore": (tmp_path / "absent").as_uri()}).result()
    others = [ValueError("the user's own"), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")]
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        for error in (missing.value, *others):
            loop.create_future().set_exception(error)
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == others
