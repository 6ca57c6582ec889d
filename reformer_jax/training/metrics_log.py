"""`metrics.jsonl` and TensorBoard events, written by one host."""

import json
import time
import uuid
from typing import Any

from etils import epath
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from reformer_jax.config import STAGES
from reformer_jax.errors import UserError
from reformer_jax.runtime import files, hosts


class MetricsLog:
    """A line for each logged step. Opening it drops the stage's lines after `resumed_step`.

    It does without tensorboardX's `SummaryWriter`, whose thread dies of a failed write and then blocks
    the caller for ever.
    """

    def __init__(self, workdir: epath.Path, stage: str, resumed_step: int) -> None:
        self._path, self._stage = workdir / "metrics.jsonl", stage
        self._lines: dict[tuple[int, int], dict[str, Any]] = {}
        self._events = None
        if not hosts.is_leader():
            return
        for (number, step), line in self._read().items():
            if STAGES[number] != stage or step <= resumed_step:
                self._lines[number, step] = line
        self._rewrite()
        with files.writing(self._path.parent):
            self._mirror = files.Mirror(workdir / "tensorboard" / stage)
            self._events = EventsWriter(str(self._mirror.local / "events"), f".{uuid.uuid4().hex[:8]}")
            # TensorBoard hides what earlier attempts logged from this step on.
            self._event(resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        """Adds a line, or adds to this step's."""
        if self._events is None:
            return
        key = STAGES.index(self._stage), step
        is_new = key not in self._lines
        self._lines.setdefault(key, {"stage": self._stage, "step": step}).update(values)
        with files.writing(self._path.parent):
            for name, value in values.items():
                self._event(step, summary=summary.scalar(name.replace("@", "_at_"), value))
            if files.in_bucket(self._path):  # A bucket's files cannot be appended to.
                return
            if is_new:
                with open(self._path, "a") as file:
                    print(json.dumps(self._lines[key]), file=file)
            else:
                self._rewrite()

    def flush(self) -> None:
        """Call it before each checkpoint, so that a resumed run's log has no gap."""
        if self._events is not None:
            self._rewrite()
            with files.writing(self._path.parent):
                self._events.flush()
                self._mirror.upload()

    def close(self) -> None:
        if self._events is not None:
            self.flush()
            self._events.close()

    def _event(self, step: int, **content: Any) -> None:
        assert self._events is not None
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))

    def _read(self) -> dict[tuple[int, int], dict[str, Any]]:
        # A line without its newline was cut off by a kill, after the last checkpoint.
        with files.reading(self._path):
            texts = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        try:
            lines = [json.loads(text) for text in texts if text.strip()]
            return {(STAGES.index(line["stage"]), int(line["step"])): line for line in lines}
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._path} is damaged ({error}). Move it away, and run again.") from None

    def _rewrite(self) -> None:
        text = "".join(json.dumps(self._lines[key]) + "\n" for key in sorted(self._lines))
        files.write_whole(self._path, text.encode())
