"""A stage's Orbax checkpoints: the state, the best weights so far, and where training stands.

Orbax's `CheckpointManager` is left out: it cannot open a folder with a damaged step, and when one host fails
to save or restore, it keeps all hosts at a barrier.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from reformer_jax.errors import UserError
from reformer_jax.model.network import Weights
from reformer_jax.runtime import files, hosts
from reformer_jax.training.step import State

_logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
_SMALL = 2**15
_STATUS = re.compile(r"\b[A-Z_]{7,}: ")  # Each of TensorStore's errors has one, such as NOT_FOUND.


@dataclasses.dataclass
class Progress:
    """What the host knows of a stage. The data's position and all randomness follow from `step`."""

    step: int = 0
    owes_validation: bool = False
    best_step: int = 0
    best_score: float | None = None
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)


def saved_steps(folder: epath.Path) -> list[int]:
    """Of the saves that finished, newest first. On a disk those are renamed; in a bucket they get a mark."""
    steps = [path for path in files.children(folder) if path.name.isdigit()]
    if files.in_bucket(folder):
        steps = [path for path in steps if files.exists(path / "commit_success.txt")]
    return sorted((int(path.name) for path in steps), reverse=True)


class Checkpoints:
    """Saves in the background, keeps the newest few, and restores onto any mesh."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        _silence_echoes()
        self._folder, self._keep = folder, keep
        self._saver = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.AsyncOptions(post_finalization_callback=self._prune),
        )
        self._steps: list[int] = []

    def save(self, state: State, best: Weights, progress: Progress) -> None:
        """Comes after `restore`. Raises `FloatingPointError` rather than save what is not finite."""
        if progress.step in (0, *self._steps):
            return
        arrays = _arrays(state, best)
        checksum, is_finite = jax.device_get(_inspect(arrays))
        if not is_finite:
            raise FloatingPointError
        about = {"format_version": FORMAT_VERSION, "checksum": int(checksum), **dataclasses.asdict(progress)}
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(about))
        files.confirm_locks()
        with self._reporting():
            self._saver.wait_until_finished()
            self._steps.insert(0, progress.step)
            self._saver.save(self._folder / str(progress.step), args=items)

    def restore(self, shapes: State) -> tuple[State, Weights, Progress] | None:
        """The newest checkpoint that is whole. Newer ones are removed only once it has opened."""
        steps = hosts.on_leader(saved_steps, self._folder)
        restored, damaged = None, {}
        for step in steps:
            try:
                restored = self._restore(step, shapes)
                break
            except _Damaged as damage:
                damaged[step] = str(damage)
        if damaged and restored is None:
            raise UserError(
                f"Every checkpoint in {self._folder} is damaged ({damaged[steps[0]]}). Restore the folder "
                "from a copy, or remove it to start this stage again."
            )
        for newer, why in damaged.items():
            _logger.warning("%s/%d is damaged (%s). Resuming from step %d.", self._folder, newer, why, step)
        self._steps = [step for step in steps if step not in damaged]
        hosts.on_leader(self._clear_up)
        return restored

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._reporting():
            self._saver.check_for_errors()

    def close(self) -> None:
        """Waits for the last save."""
        with self._reporting():
            self._saver.close()

    def _restore(self, step: int, shapes: State) -> tuple[State, Weights, Progress]:
        path = self._folder / str(step)
        with _damage_shared(path):
            about = json.loads((path / "progress" / "metadata").read_bytes())
            if about["format_version"] == FORMAT_VERSION and about["step"] != step:
                raise ValueError(f"it claims step {about['step']}")
        files.check_version(path, about, FORMAT_VERSION)
        with _damage_shared(path), contextlib.closing(ocp.StandardCheckpointHandler()) as reader:
            wanted = ocp.args.StandardRestore(_arrays(shapes, shapes.weights))
            arrays = reader.restore(path / "arrays", args=wanted)
        if int(_inspect(arrays)[0]) != about.get("checksum"):
            raise _Damaged("its checksum is wrong")
        state = arrays["state"]  # A step consumes its state, so the counts cannot share a buffer.
        leaves = [jnp.copy(state[name]) if name == "step" else state[name] for name in _names(shapes)]
        progress = Progress(**{name: about[name] for name in vars(Progress()) if name in about})
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves), arrays["best"], progress

    def _clear_up(self) -> None:
        """Removes damaged checkpoints, and saves that a kill cut short."""
        with self._reporting():
            for path in files.children(self._folder):
                if path.name[0].isdigit() and path.name not in map(str, self._steps):
                    files.remove(path)

    def _prune(self) -> None:
        """Orbax calls this on one host, in the background, once all hosts have written the newest step."""
        for step in self._steps[self._keep :]:
            files.remove(self._folder / str(step))
        del self._steps[self._keep :]

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(
                f"Saving a checkpoint in {self._folder} failed: {files.reason(error)}. Earlier ones are "
                f"intact. {files.access_advice(self._folder)} Then run the same command."
            ) from error


class _Damaged(Exception):
    """Raised on all hosts together."""


@contextlib.contextmanager
def _damage_shared(path: epath.Path) -> Iterator[None]:
    """Each host reads its own shards, so only one may see the damage."""
    failure = None
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
        failure = files.is_out_of_reach(error), files.reason(error)
    if failures := list(filter(None, hosts.gather(failure))):
        is_out_of_reach, reason = max(failures)
        if is_out_of_reach:
            raise UserError(
                f"Cannot read {path} now ({reason}). Nothing was removed. {files.access_advice(path)} "
                "Then run the same command."
            )
        raise _Damaged(reason)


@functools.cache
def _silence_echoes() -> None:
    """`Checkpoints` reports a failure once, and Orbax would log it again from each of its threads.

    It then closes its event loop on TensorStore's other reads and writes, and each of those complains when it
    ends. That can be much later, so the filters stay.
    """
    earlier_hook = sys.unraisablehook

    def is_news(record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else ""
        # XLA's errors have such a status too, and are `RuntimeError`s.
        is_tensorstores = _STATUS.search(str(error)) and not isinstance(error, RuntimeError)
        return record.levelno < logging.ERROR or not ("/orbax/" in record.pathname or is_tensorstores)

    def hook(unraisable: Any) -> None:
        trace = unraisable.exc_traceback  # TensorStore's callbacks come from C++, so theirs begin in asyncio.
        if not (trace and trace.tb_frame.f_code.co_name.endswith("call_soon_threadsafe")):
            earlier_hook(unraisable)

    sys.unraisablehook = hook
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(is_news)


def _names(state: State) -> list[str]:
    """Each leaf's: "weights:NAME", "mu:NAME", "nu:NAME", or "step" for any count, wherever optax keeps it."""
    return [
        "step" if leaf.dtype == jnp.int32 else jax.tree_util.keystr(path[-2:], simple=True, separator=":")
        for path, leaf in jax.tree.leaves_with_path(state)
    ]


def _arrays(state: State, best: Weights) -> dict[str, dict[str, Any]]:
    return {"state": dict(zip(_names(state), jax.tree.leaves(state), strict=True)), "best": best}


@jax.jit
def _inspect(arrays: PyTree) -> tuple[jax.Array, jax.Array]:
    """The sum of all 32-bit words, which is the same on every mesh, and whether all are finite."""
    by_type: dict[Any, list[jax.Array]] = {}
    leaves = []
    for array in jax.tree.leaves(arrays):  # Every shape's sum is compiled, so small arrays share one.
        if array.size <= _SMALL:
            by_type.setdefault(array.dtype, []).append(array.ravel())
        else:
            leaves.append(array)
    leaves += map(jnp.concatenate, by_type.values())
    sums = [jax.lax.bitcast_convert_type(array, jnp.uint32).sum(dtype=jnp.uint32) for array in leaves]
    finite = [jnp.isfinite(array).all() for array in leaves]
    return jnp.stack(sums).sum(dtype=jnp.uint32), jnp.stack(finite).all()
