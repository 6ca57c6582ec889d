"""Features on the devices and several steps in a dispatch change no result."""

import pytest

from reformer_jax.training.feed import Feed
from tests import tiny
from tests.training import runs

QUICK = {"data.on_devices": True, "steps_per_dispatch": 3, "log_every": 5}


def test_a_dispatch_has_one_shape_and_ends_where_the_loop_has_work(tiny_data, tmp_path):
    settings = {"relations.steps": 60, "relations.batch_size": 2, "relations.validate_every": 25}
    settings["data.buckets"] = 2
    stage = tiny.stage("relations", tiny_data, tmp_path, **settings)
    feed = Feed(stage, steps_per_dispatch=4, pause_every=(14, 19))
    found = list(feed.runs(5))
    assert [step for run in found for step in run] == list(range(5, 60))
    assert max(map(len, found)) == 4
    assert {14, 19, 25, 28, 38, 42, 50, 56, 57, 60} <= {run.stop for run in found}
    shapes = [{stage.order.batch(step)[1] for step in run} for run in found]
    assert {len(each) for each in shapes} == {1} and len(set.union(*shapes)) == 2
    assert len(feed.first_of_each_shape(5)) == 2


@pytest.mark.parametrize("stages", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_two_hosts_of_two_devices_train_the_same_model(stages, tiny_data, tiny_run, tmp_path):
    skipped = {f"{stage}.steps": 0 for stage in runs.STAGES[stages:]}
    command = runs.training(tiny_data, tmp_path, **runs.NO_REPORT, **QUICK, **skipped, **{"mesh.fsdp": 2})
    first, second = runs.on_two_hosts(command, devices=2)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    expected = [line for line in runs.untimed(tiny_run)[: 10 * stages] if line["step"] % 5 == 0]
    for line, reference in zip(runs.untimed(tmp_path), expected, strict=True):
        assert line.pop("stage") == reference.pop("stage")
        assert line == pytest.approx(reference, abs=1e-4, rel=1e-4)
