"""Locks on a disk that has no `flock`, held by real processes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from etils import epath

from reformer_jax import UserError
from reformer_jax.runtime import files, locks, outputs

HOLDER = """
import errno, fcntl, socket, sys, time
def missing(*_): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = missing
if sys.argv[2] == "elsewhere": socket.gethostname = lambda: "another-node"
from reformer_jax.runtime import locks
locks.LEASE_SECONDS = 1.5
with locks.alone(sys.argv[1], "busy"):
    print("held", flush=True)
    time.sleep(120)
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    started = []

    def start(where):
        command, root = [sys.executable, "-c", HOLDER, tmp_path / "lease", where], Path(__file__).parents[2]
        started.append(subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        assert started[0].stdout.readline() == b"held\n"
        return started[0]

    yield start
    started[0].kill()
    started[0].communicate()


@pytest.mark.parametrize(("where", "wait"), [("here", 0), ("elsewhere", 10)])
def test_a_lock_lasts_as_long_as_its_holder(where, wait, holder, tmp_path):
    process = holder(where)
    assert (b"another-node" in (tmp_path / "lease").read_bytes()) == (where == "elsewhere")
    with pytest.raises(UserError, match="busy"), locks.alone(tmp_path / "lease", "busy", wait=2):
        pass
    process.kill()
    process.wait()
    with locks.alone(tmp_path / "lease", "busy", wait):
        pass
    assert not list(tmp_path.iterdir())


SLEEPER = """
import os, signal, sys
from etils import epath
from reformer_jax.runtime import files, locks, outputs
locks.LEASE_SECONDS, folder = 1.5, epath.Path(sys.argv[1])
def sleep():
    print("held", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
if sys.argv[2] == "output":
    with outputs.replacing(folder / "result") as written:
        sleep()
        written.write_text("sleeper")
if sys.argv[2] == "finish":
    with outputs.claimed(folder / "result"):
        sleep()
    sys.exit()
with locks.workdir(folder):
    sleep()
    files.remove(folder / "result") if sys.argv[2] == "remove" else files.write_whole(folder / "result", b"sleeper")
"""


@pytest.mark.parametrize("action", ["output", "finish", "write", "remove"])
def test_a_sleeper_leaves_alone_what_its_successor_finished(action, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 60)
    command = [sys.executable, "-c", SLEEPER, tmp_path, action]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as sleeper:
        try:
            assert sleeper.stdout.readline() == b"held\n"
            with locks.workdir(epath.Path(tmp_path)):
                outputs.write(tmp_path / "result", b"successor")
        finally:
            sleeper.send_signal(signal.SIGCONT)
        assert b"while this one was suspended" in sleeper.stderr.read()
    assert (tmp_path / "result").read_text() == "successor"


def test_a_run_that_lost_its_bucket_writes_nothing_more(bucket, monkeypatch):
    monkeypatch.setattr(locks.time, "sleep", lambda _: None)
    with locks.workdir(run := epath.Path("gs://bucket/run")):
        files.write_whole(run / "result", b"first")
        (run / ".lock").write_text("successor")
        with pytest.raises(UserError, match="while this one was suspended"):
            files.write_whole(run / "result", b"late")
    assert (bucket.read("run/result"), bucket.read("run/.lock")) == (b"first", b"successor")


def test_nothing_else_makes_a_lock():
    modules = Path(locks.__file__).parents[1].rglob("*.py")
    assert [path.name for path in modules if "import filelock" in path.read_text()] == ["locks.py"]
