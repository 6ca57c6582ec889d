"""Several devices and several processes give what one gives, and end together."""

import json
import re
import signal
import subprocess
import sys

import pytest

import reformer_jax
from reformer_jax.cli import main
from tests import tiny
from tests.training import runs

SMALL_BATCHES = "start=small batches"  # So that both hosts get images, and the last batch does not divide.
ONLY_RELATIONS = {"captions.steps": 0, "scst.steps": 0, "mesh.fsdp": 2}


@pytest.mark.parametrize("stages", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_eight_devices(stages, tiny_data, tiny_run, tmp_path):
    """Two hosts run all stages on a mesh, below."""
    skipped = {f"{stage}.steps": 0 for stage in runs.STAGES[stages:]}
    command = runs.training(tiny_data, tmp_path, **runs.NO_REPORT, **skipped, **{"mesh.fsdp": 2})
    result = runs.finish(runs.start(command, SMALL_BATCHES, devices=8))
    assert result.returncode == 0, result.stderr
    assert "mesh data 4 x fsdp 2" in result.stderr
    runs.assert_close_run(tmp_path, tiny_run, steps=10 * stages)
    assert "fsdp" in (tmp_path / "relations/checkpoints/10/arrays/_sharding").read_text()


def test_two_hosts_stop_together_and_resume(tiny_data, tiny_run, tmp_path):
    command = runs.training(tiny_data, tmp_path, **runs.NO_REPORT, **ONLY_RELATIONS)
    for mishap, status in [("step 3 of relations=term", 143), ("", 0)]:
        first, second = runs.on_two_hosts(command, (SMALL_BATCHES, f"{SMALL_BATCHES},{mishap}"))
        assert (first.returncode, second.returncode) == (status, status), first.stderr + second.stderr
    assert "resuming from step 6" in first.stderr
    runs.assert_close_run(tmp_path, tiny_run, steps=10)


@pytest.mark.slow
def test_two_hosts_through_a_signal_a_death_and_damage_that_one_sees(tiny_data, tiny_run, tmp_path):
    workdir = tmp_path / "run"
    command = runs.training(tiny_data, workdir, **runs.NO_REPORT, **{"mesh.fsdp": 2})

    def attempt(second):
        return runs.on_two_hosts(command, (SMALL_BATCHES, f"{SMALL_BATCHES},{second}"))

    first, second = attempt("step 3 of relations=term")
    assert (first.returncode, second.returncode) == (143, 143), first.stderr + second.stderr
    assert [set(re.findall(r"read (\d+) images", host.stderr)) for host in (first, second)] == [{"4"}, {"4"}]
    assert {path.name for path in (workdir / "relations/checkpoints").iterdir()} == {"4", "6"}

    first, second = attempt("restoring=fail,inferring labels=kill")
    assert "6 is damaged (this host cannot read it). Resuming from step 4." in first.stderr
    assert second.returncode == -signal.SIGKILL
    assert first.returncode == 1 and "another host has ended" in first.stderr

    first, second = attempt("")
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "The model is in" in first.stdout and second.stdout == ""
    runs.assert_close_run(workdir, tiny_run)

    on_one_device = runs.rewound(workdir, tmp_path / "copy", "scst")
    reformer_jax.train(tiny.config(tiny_data, **runs.NO_REPORT), on_one_device)
    runs.assert_close_run(on_one_device, tiny_run)


def test_two_hosts_evaluate_each_image_once(tiny_data, tiny_run):
    command = ["evaluate", tiny_run, tiny_data[0], "--task=predcls", "--batch-size=3", "--json"]
    first, second = runs.on_two_hosts(command)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    alone = json.loads((tiny_run / "results.json").read_text())["test"]
    expected = {name: score for name, score in alone.items() if name.startswith("predcls/")}
    assert json.loads(first.stdout) == pytest.approx(expected)
    assert second.stdout == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--config.seed=1", "Hosts 0 and 1 differ in seed"), ("--workdir={}/own", "Host 1 does not see")],
)
def test_hosts_that_disagree_are_refused(flag, message, tiny_data, tmp_path):
    command = runs.training(tiny_data, tmp_path / "run")
    for result in runs.on_two_hosts(command, second_also=(flag.format(tmp_path),)):
        assert result.returncode == 2 and message in result.stderr, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "message"), [(0, "Cannot write|Saving a checkpoint"), (1, "Saving a checkpoint")]
)
def test_a_full_disk_on_one_host_ends_both(host, message, tiny_data, tmp_path):
    """On the leading host, the log and a save in the background race to fail."""
    mishaps = ["step 9 of relations=full disk" * (each == host) for each in range(2)]
    results = runs.on_two_hosts(runs.training(tiny_data, tmp_path, **ONLY_RELATIONS), mishaps)
    assert results[host].returncode == 2, results[host].stderr
    assert re.search(f"error: ({message})", results[host].stderr), results[host].stderr
    assert results[1 - host].returncode != 0
    assert (tmp_path / "relations/checkpoints/4").exists()
    assert not (tmp_path / "relations/checkpoints/10").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--coordinator=127.0.0.1", "--processes=2", "--process-id=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--processes=2", "--process-id=2"], "Count them from 0"),
    ],
)
def test_bad_cluster_flags(flags, message, capsys):
    assert main(["evaluate", "model", "data", *flags]) == 2
    assert message in capsys.readouterr().err


def test_no_import_is_hooked_while_a_step_compiles_in_its_thread(tiny_data, tmp_path):
    """Grain and TFDS import through a hook of etils, which gives every thread stand-ins for what it imports."""
    program = """
import sys
from etils import epy
from reformer_jax.cli import main
from reformer_jax.training.step import Trainer

def compile_ahead(*_):
    epy.lazy_imports = lambda *_, **__: sys.exit("A hook was set beside the compiling thread.")

Trainer.compile_ahead = compile_ahead
Trainer.step = lambda *_: sys.exit(0)
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", program, *map(str, runs.training(tiny_data, tmp_path, **runs.NO_REPORT))]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "Stages:" in result.stderr, result.stderr
