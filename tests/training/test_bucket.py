"""Against an emulator of Cloud Storage. tests/install also kills runs there, with and without TensorFlow."""

import os
import re
import time

import pytest
from etils import epath
from etils.epath import backend

import reformer_jax
from reformer_jax import UserError
from reformer_jax.cli import main
from reformer_jax.data.dataset import Dataset
from reformer_jax.inference.folder import load_model
from reformer_jax.runtime import files, locks
from tests import tiny
from tests.bucket import refuse_file_system
from tests.training import runs
from tests.training.test_checkpoints import opened, saved  # noqa: F401

WORKDIR = "gs://bucket/run"


@pytest.fixture(autouse=True)
def impatient(bucket, monkeypatch, tmp_path):
    import gcsfs.retry

    monkeypatch.setattr(gcsfs.retry, "is_retriable", lambda _: False)
    monkeypatch.setattr(locks, "_BUCKET_SECONDS", 0.6)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def between_tests():
    """What a thread finds that has outlived its test."""
    return dict(os.environ), backend.fsspec_backend._get_filesystem


def test_clients_stay_on_loopback_between_tests(between_tests, emulator):
    environment, file_system = between_tests
    assert emulator.environment().items() <= environment.items()
    assert file_system is refuse_file_system


def upload(folder, target):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        epath.Path(target, path.relative_to(folder).as_posix()).write_bytes(path.read_bytes())
    return target


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(bucket, tiny_data, tiny_run, tmp_path):
    data = [upload(folder, f"gs://bucket/{folder.name}") for folder in tiny_data]
    only = {"captions.steps": 0, "scst.steps": 0, **runs.NO_REPORT}
    reformer_jax.train(tiny.config(data, **only), WORKDIR)
    assert {path.name for path in files.children(epath.Path(WORKDIR, "relations/checkpoints"))} == {"8", "10"}

    # As a kill in mid-save leaves it.
    epath.Path(WORKDIR, ".lock").write_text("stale")
    for name in ("relations/result.json", "relations/checkpoints/10/commit_success.txt"):
        epath.Path(WORKDIR, name).unlink()
    assert main(runs.training(data, WORKDIR, **only)) == 0

    assert not list(tmp_path.iterdir())
    stored = bucket.download("run", tmp_path)
    assert runs.weights(stored) == runs.weights(tiny_run, "relations")
    assert runs.untimed(stored) == runs.untimed(tiny_run)[:10]
    assert b"relation_loss" in next((stored / "tensorboard/relations").glob("events.*")).read_bytes()
    assert (stored / "examples.html").exists() and not (stored / ".lock").exists()
    assert load_model(WORKDIR)[0] == load_model(tiny_run / "relations")[0]


def read_everything(data):
    split = Dataset(data).split("train")
    return split.region_counts, split[0], next(split.annotations())


@pytest.mark.parametrize("file", ["reformer_jax.json", "counts.npy", "array_record", "annotations"])
def test_data_that_is_refused_is_not_called_damaged(file, bucket, tiny_data):
    data = upload(tiny_data[0], "gs://bucket/data")
    bucket.failing = f"GET .*{file}.*alt=media", 403
    with pytest.raises(UserError, match=r"^Cannot read gs://bucket/data/.*says no.*credentials"):
        read_everything(data)

    bucket.failing = None
    for name in filter(re.compile(file).search, bucket.names()):
        epath.Path("gs://bucket", name).write_bytes(b"cut")
    with pytest.raises(UserError, match="is missing or damaged"):
        read_everything(data)


def test_records_that_were_not_copied_are_called_missing(bucket, tiny_data):
    data = upload(tiny_data[0], "gs://bucket/data")
    next(epath.Path(data).glob("*-train.array_record*")).unlink()
    with pytest.raises(UserError, match="is missing or damaged"):
        read_everything(data)


@pytest.mark.parametrize("status", [401, 403, 503])
@pytest.mark.parametrize(
    "command",
    [
        ["inspect", "gs://bucket/data"],
        ["evaluate", WORKDIR, "data"],
        ["train", f"--workdir={WORKDIR}"],
    ],
)
def test_every_command_names_a_bucket_that_is_out_of_reach(command, status, bucket, capsys):
    bucket.failing = "", status
    assert main(command) == 2
    assert re.fullmatch(r"error: Cannot read gs://bucket/.*credentials.*\n", capsys.readouterr().err)


def test_a_connection_that_fails_is_not_damage(bucket, monkeypatch):
    with runs.closed_port() as port:
        monkeypatch.setattr(epath.Path(WORKDIR)._backend.fs(WORKDIR), "_endpoint", f"http://127.0.0.1:{port}")
        with pytest.raises(UserError, match=r"^Cannot read .*run\.json: .*the network"):
            files.read_json(epath.Path(WORKDIR, "run.json"), "")


@pytest.mark.parametrize("status", [403, 401])
@pytest.mark.parametrize(
    "file", ["progress/metadata", "arrays/_METADATA", "arrays/manifest.ocdbt", "arrays/.*d/"]
)
def test_a_checkpoint_that_is_refused_is_kept(file, status, saved, bucket):  # noqa: F811
    for step in ("9", "10"):
        epath.Path(upload(saved / step, f"{WORKDIR}/{step}"), "commit_success.txt").write_text("yes")
    before, bucket.failing = bucket.names(), (f"GET .*/10/{file}.*alt=media", status)
    with pytest.raises(UserError, match=r"Nothing was removed.*credentials"), opened(WORKDIR):
        pass
    assert bucket.names() == before


def test_a_bucket_that_cannot_be_written_is_named(bucket):
    bucket.failing = "POST", 403
    with pytest.raises(UserError, match=r"(?s)Cannot write gs://bucket/run.*credentials"):
        locks.workdir(epath.Path(WORKDIR)).__enter__()


@pytest.mark.parametrize("already_there", [True, False])
def test_a_rival_for_a_bucket_is_noticed(already_there, bucket, monkeypatch):
    lease = epath.Path(WORKDIR, ".lock")
    if already_there:
        lease.write_text("first beat")
    monkeypatch.setattr(locks.time, "sleep", lambda _: lease.write_text("next beat"))
    with pytest.raises(UserError, match="Another run is using"), locks.workdir(epath.Path(WORKDIR)):
        pass
    assert bucket.read("run/.lock") == b"next beat"


def test_a_held_lease_keeps_changing(bucket):
    with locks.workdir(epath.Path(WORKDIR)):
        seen = bucket.read("run/.lock")
        assert any(time.sleep(0.1) or bucket.read("run/.lock") != seen for _ in range(600))


@pytest.mark.parametrize("file", ["model.json", "weights.safetensors"])
def test_a_model_that_is_refused_is_not_called_damaged(file, bucket, tiny_run):
    upload(tiny_run / "model", WORKDIR)
    bucket.failing = f"GET .*{file}.*alt=media", 403
    with pytest.raises(UserError, match=f"^Cannot read {WORKDIR}/{file}"):
        load_model(WORKDIR)


def test_packing_into_a_bucket_that_refuses_uploads(bucket, tiny_data):
    reformer_jax.write_scenes("scenes.jsonl", Dataset(tiny_data[0]).split("val"))
    bucket.failing = "POST", 401
    with pytest.raises(UserError, match=r"^Cannot write gs://bucket/data.*credentials"):
        reformer_jax.pack("gs://bucket/data", "scenes.jsonl")
