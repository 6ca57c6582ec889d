import shutil

import pytest
from etils import epath

import reformer_jax
from reformer_jax import UserError
from reformer_jax.cli import main
from reformer_jax.model_folder import load_model
from reformer_jax.training import lock
from tests import tiny
from tests.scale import runs
from tests.scale.bucket import install


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.2)
    monkeypatch.chdir(tmp_path)
    return install(monkeypatch, tmp_path / "objects")


def test_a_run_lives_in_a_bucket(bucket, tiny_data, tiny_run, tmp_path):
    data = "gs://b/graphs", "gs://b/captions"
    for source, target in zip(tiny_data, data, strict=True):
        shutil.copytree(source, bucket.local(target))
    workdir, stored = "gs://b/run", bucket.local("gs://b/run")
    reformer_jax.train(tiny.config(data, **runs.NO_REPORT, **{"captions.steps": 0, "scst.steps": 0}), workdir)
    assert {path.name for path in epath.Path(workdir, "relations/checkpoints").iterdir()} == {"8", "10"}

    # As a kill in mid-save leaves it.
    for name in (".lock", "relations/result.json", "relations/checkpoints/10/commit_success.txt"):
        (stored / name).write_text("stale") if name == ".lock" else (stored / name).unlink()
    assert main(runs.training(data, workdir, **runs.NO_REPORT, **{"scst.steps": 0})) == 0

    assert runs.weights(stored) == runs.weights(tiny_run, "captions")
    assert runs.untimed(stored) == runs.untimed(tiny_run)[:20]
    assert b"caption_loss" in next((stored / "tensorboard/captions").glob("events.*")).read_bytes()
    assert (stored / "examples.html").exists() and not (stored / ".lock").exists()
    assert load_model(workdir)[0] == load_model(tiny_run / "captions")[0]
    assert [path.name for path in tmp_path.iterdir()] == ["objects"]


@pytest.mark.parametrize("already_there", [True, False])
def test_a_rival_for_a_bucket_is_noticed(already_there, bucket, monkeypatch):
    lease = bucket.local("gs://b/run/.lock")
    lease.parent.mkdir(parents=True)
    if already_there:
        lease.write_text("first beat")
    monkeypatch.setattr(lock.time, "sleep", lambda _: lease.write_text("next beat"))
    with pytest.raises(UserError, match="Another run is using"), lock.locked(epath.Path("gs://b/run")):
        pass
    assert lease.read_text() == "next beat"


def test_a_held_lease_keeps_changing(bucket):
    lease = bucket.local("gs://b/run/.lock")
    with lock.locked(epath.Path("gs://b/run")):
        seen = lease.read_text()
        assert any(lock.time.sleep(0.1) or lease.read_text() != seen for _ in range(600))
