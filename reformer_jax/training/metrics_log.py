"""`metrics.jsonl` and TensorBoard events, written by one host."""

import json
import os
from typing import Any

from etils import epath
from tensorboardX import SummaryWriter

from reformer_jax import files, hosts
from reformer_jax.config import STAGES
from reformer_jax.errors import UserError


class MetricsLog:
    """A line for each logged step of a stage. Opening it drops what came after `resumed_step`."""

    def __init__(self, workdir: epath.Path, stage: str, resumed_step: int) -> None:
        self._path, self._stage = workdir / "metrics.jsonl", stage
        self._lines: list[dict[str, Any]] = []
        self._events = None
        if hosts.is_leader():
            position = STAGES.index(stage), resumed_step
            self._lines = [
                line for line in self._read() if (STAGES.index(line["stage"]), line["step"]) <= position
            ]
            self._rewrite()
            self._events = SummaryWriter(
                os.fspath(workdir / "tensorboard" / stage), purge_step=resumed_step + 1
            )

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds a line, or adds to the last one if it is this step's."""
        if self._events is None:
            return
        for name, value in values.items():
            self._events.add_scalar(name.replace("@", "_at_"), value, step)
        line = {"stage": self._stage, "step": step}
        if self._lines and line.items() <= self._lines[-1].items():
            self._lines[-1] |= values
            self._rewrite()
            return
        self._lines.append(line | values)
        if not files.in_bucket(self._path):  # A bucket's files cannot be appended to.
            try:
                with open(self._path, "a") as file:
                    print(json.dumps(self._lines[-1]), file=file)
            except OSError as error:
                raise UserError(
                    f"Cannot write {self._path}: {error.strerror}. Check the free space."
                ) from error

    def flush(self) -> None:
        """Call it before each checkpoint, so that a resumed run's log has no gap."""
        if self._events is not None:
            self._events.flush()
            if files.in_bucket(self._path):
                self._rewrite()

    def close(self) -> None:
        if self._events is not None:
            self.flush()
            self._events.close()

    def _read(self) -> list[dict[str, Any]]:
        # A line without its newline was cut off by a kill, after the last checkpoint.
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{self._path} is damaged ({error}). Move it away, and run again.") from None

    def _rewrite(self) -> None:
        files.write_whole(self._path, "".join(json.dumps(line) + "\n" for line in self._lines).encode())
