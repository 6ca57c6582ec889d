"""The input pipeline: its rate, what it costs a real run, and how starting scales with the data.

python -m benchmarks.pipeline [rate] [overhead] [scaling]

The generated data sets take 1.7 GB in the cache folder.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import common, workload
from benchmarks.common import IMAGES
from reformer_jax.runtime import ahead, caches, devices
from reformer_jax.training.feed import Feed
from reformer_jax.training.run import Run
from reformer_jax.training.stages.captions import Captions

_FEW, _MANY = 1000, 10_000


def rate() -> None:
    """`taskset` chooses the number of cores."""
    for title, on_devices in (("with features", False), ("with data.on_devices", True)):
        settings = {"data.captions": workload.dataset(_MANY), "data.on_devices": on_devices}
        stage = Captions(Run(workload.config(settings, images=64)).stages[0])
        with contextlib.closing(Feed(stage).dispatches(0)) as made:
            times = common.time_calls(lambda made=made: jax.block_until_ready(next(made)), 5, period=50)  # type: ignore[misc]
        print(f"{title}, on {ahead.cores()} core(s): {common.a_second(64, 'images', times)}")


def overhead() -> None:
    """Bare steps over the same batches, timed before and after the real command."""
    caches.enable_compilation_cache()
    period, rounds = 10, 8
    work = workload.Product(workload.config({})).training("captions", period * rounds // 2)
    before = common.time_calls(work.call, 1, work.period)["seconds"]
    settings = workload.settings({"captions.steps": work.period * 3, "scst.steps": 0, "log_every": period})
    # The first epoch loads each shape's program.
    lines = _train("transformer:paper", settings)[0][work.period // period :]
    real = float(np.median([IMAGES / line["images_per_second"] for line in lines]))
    after = common.time_calls(work.call, 3, period)["seconds"]
    wait = np.mean([line["input_wait"] for line in lines])
    print(
        f"bare step {before:.3f} s before and {after:.3f} s after; real command {real:.3f} s "
        f"({2 * real / (before + after) - 1:+.1%}), of which {wait:.2%} is input wait"
    )


def scaling() -> None:
    """A whole command of one SCST step with a tiny model, so that the data's share shows."""
    for count in (_FEW, _MANY):
        settings = {"data.captions": workload.dataset(count), "captions.steps": 0, "scst.steps": 1}
        _train("transformer:demo", settings)  # This warms the caches.
        _, seconds, memory = _train("transformer:demo", settings)
        print(f"{count:,} images: {seconds:.1f} s and {memory / 1e6:,.0f} MB")


def _train(config: str, settings: dict[str, Any]) -> tuple[list[dict[str, Any]], float, int]:
    """The log, seconds and peak memory of the real command."""
    command = [sys.executable, "-m", "reformer_jax.main", f"--config={config}"]
    command += [f"--config.{key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as workdir:
        seconds, memory = common.time_process([*command, f"--workdir={workdir}"])
        lines = (Path(workdir) / "metrics.jsonl").read_text().splitlines()
        return list(map(json.loads, lines)), seconds, memory


if __name__ == "__main__":
    devices.keep_freed_memory()
    parts = {part.__name__: part for part in (scaling, rate, overhead)}
    # In this order, since a child's peak memory counts what this process holds when it starts.
    for name in sorted(sys.argv[1:] or parts, key=list(parts).index):
        parts[name]()
