"""Watches a stage's steps: checks and logs their metrics, shows progress, and profiles a few."""

import collections
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import Iterator

import jax
from etils import epath

from reformer_jax.config import Code
from reformer_jax.errors import UserError
from reformer_jax.runtime import files, hosts, streams
from reformer_jax.training.feed import Dispatch
from reformer_jax.training.metrics_log import MetricsLog
from reformer_jax.training.stages import Stage
from reformer_jax.training.step import Metrics

_logger = logging.getLogger(__name__)
_PROFILED_STEPS = range(10, 15)  # After the first compilations.


class Monitor:
    """It reads each dispatch's metrics one late, so that the devices always have work."""

    def __init__(
        self, stage: Stage, workdir: epath.Path, step: int, log_every: int, callback: Code, profile: bool
    ) -> None:
        plan, self.a_host_is_stopping = stage.plan, False
        self._stage, self._plan, self._step = stage, plan, step
        self._log_every, self._callback = log_every, callback
        self._trace_folder = workdir / "tensorboard" / plan.name if profile else None
        self._trace = contextlib.ExitStack()
        self._unread: collections.deque[tuple[int, Metrics]] = collections.deque()
        self._log = MetricsLog(workdir, plan.name, step)
        self._bar = streams.progress(None, plan.name, "step", plan.steps, done=step, shown=hosts.is_leader())
        self._start_interval(step)

    def timed(self, dispatches: Iterator[Dispatch]) -> Iterator[Dispatch]:
        """Those of the remaining steps, with the wait for each noted."""
        step = self._step
        while step < self._plan.steps:
            asked = time.perf_counter()
            dispatch = next(dispatches)
            self._input_wait += time.perf_counter() - asked
            if self._trace_folder and step <= _PROFILED_STEPS.start < step + dispatch.steps:
                mirror = files.Mirror(self._trace_folder)
                self._trace.callback(mirror.upload)
                self._trace.enter_context(jax.profiler.trace(mirror.local))
            elif step >= _PROFILED_STEPS.stop:
                self._trace.close()
            yield dispatch
            step += dispatch.steps

    def record(self, step: int, metrics: Metrics, at_once: bool) -> None:
        self._unread.append((step, metrics))
        while len(self._unread) > (0 if at_once else 1):
            self._read(*self._unread.popleft())

    def record_validation(self, step: int, score: float | None, scores: dict[str, float]) -> None:
        if step:  # Every line of the log is a step with a loss.
            self._write(step, {f"val/{name}": value for name, value in scores.items()})
        elif score is not None:
            _logger.info("%s: the validation score to beat is %.1f.", self._plan.name, score)
        self._start_interval(step)

    def flush(self) -> None:
        while self._unread:
            self._read(*self._unread.popleft())
        self._log.flush()

    def close(self) -> None:
        self._trace.close()
        self._bar.close()
        self._log.close()

    def diverged(self, what: str, step: int) -> UserError:
        return UserError(
            f"{what} not finite at step {step} of {self._plan.name}. The last checkpoint is intact: "
            f"lower --config.{self._plan.name}.learning_rate and run again."
        )

    def _read(self, step: int, on_device: Metrics) -> None:
        metrics = {name: float(value) for name, value in jax.device_get(on_device).items()}
        if not math.isfinite(metrics["loss"] + metrics["gradient_norm"]):
            raise self.diverged("The loss or its gradient is", step)
        self.a_host_is_stopping |= bool(metrics.pop("stop"))
        self._bar.update(step - self._bar.n)
        if step % self._log_every == 0 or self._stage.validates_at(step):
            seconds = time.perf_counter() - self._interval_start
            images = (step - self._interval_step) * self._plan.settings.batch_size
            rates = {"images_per_second": images / seconds, "input_wait": self._input_wait / seconds}
            self._write(step, metrics | rates)
            shown = {name: metrics[name] for name in ("loss", "reward") if name in metrics}
            self._bar.set_postfix(shown, refresh=False)
            self._start_interval(step)

    def _write(self, step: int, values: dict[str, float]) -> None:
        self._log.write(step, values)
        if callable(self._callback) and values and hosts.is_leader():
            # Out of earshot of signals, or a model that it calls would wait for the other hosts to agree on one.
            contextvars.Context().run(self._callback, self._plan.name, step, dict(values))

    def _start_interval(self, step: int) -> None:
        self._interval_step, self._interval_start, self._input_wait = step, time.perf_counter(), 0.0
