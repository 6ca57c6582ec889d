"""A stage's Orbax checkpoints: the state, the best weights so far, and where training stands."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from reformer_jax import files
from reformer_jax.errors import UserError
from reformer_jax.model.network import Weights
from reformer_jax.training.step import State

_logger = logging.getLogger(__name__)
FORMAT_VERSION = 1


@dataclasses.dataclass
class Progress:
    """What the host knows of a stage. The data's position and all randomness follow from `step`."""

    step: int = 0
    validated_step: int = 0
    best_step: int = 0
    best_score: float | None = None
    best_scores: dict[str, float] = dataclasses.field(default_factory=dict)


class Checkpoints:
    """Saves in the background, keeps the newest few, and restores onto any mesh."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        with self._reporting():
            self._manager = ocp.CheckpointManager(folder, options=options)
        self._saved_step = 0

    def save(self, state: State, best: Weights, progress: Progress) -> None:
        if progress.step == self._saved_step:
            return
        arrays = _arrays(state, best)
        about = {
            "format_version": FORMAT_VERSION,
            "checksum": int(_checksum(arrays)),
            **dataclasses.asdict(progress),
        }
        items = ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), progress=ocp.args.JsonSave(about))
        with self._reporting():
            self._manager.save(progress.step, args=items, force=True)
        self._saved_step = progress.step

    def restore(self, shapes: State) -> tuple[State, Weights, Progress] | None:
        """The newest checkpoint that is whole. Newer ones are removed only once it has opened."""
        damaged: dict[int, str] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                restored = self._restore(step, shapes)
            except UserError:
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds for a damaged file.
                damaged[step] = (str(error) or repr(error)).splitlines()[0][:200]
                continue
            for newer, reason in damaged.items():
                _logger.warning(
                    "%s is damaged (%s). Resuming from step %d.", self._folder / str(newer), reason, step
                )
                self._manager.delete(newer)
            self._saved_step = step
            return restored
        if damaged:
            raise UserError(
                f"Every checkpoint in {self._folder} is damaged ({damaged[max(damaged)]}). Restore the folder "
                "from a copy, or remove it to start this stage again."
            )
        return None

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._reporting():
            self._manager.check_for_errors()

    def close(self) -> None:
        """Waits for the last save."""
        with self._reporting():
            self._manager.close()

    def _restore(self, step: int, shapes: State) -> tuple[State, Weights, Progress]:
        about = self._manager.restore(step, args=ocp.args.Composite(progress=ocp.args.JsonRestore()))[
            "progress"
        ]
        files.check_version(self._folder / str(step), about, FORMAT_VERSION)
        wanted = ocp.args.StandardRestore(_arrays(shapes, shapes.weights))
        arrays = self._manager.restore(step, args=ocp.args.Composite(arrays=wanted))["arrays"]
        if int(_checksum(arrays)) != about["checksum"]:
            raise ValueError("its checksum is wrong")
        leaves = [arrays["state"][name] for name in _named(shapes)]
        progress = Progress(**{field.name: about[field.name] for field in dataclasses.fields(Progress)})
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves), arrays["best"], progress

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(
                f"Saving a checkpoint in {self._folder} failed: {str(error)[:300]}. Earlier ones are intact. "
                "Check the free space and the permissions, then run the same command."
            ) from error


def _named(state: State) -> dict[str, Any]:
    """Flat names, so that the format does not depend on optax's classes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in leaves}


def _arrays(state: State, best: Weights) -> dict[str, dict[str, Any]]:
    return {"state": _named(state), "best": best}


@jax.jit
def _checksum(arrays: PyTree) -> jax.Array:
    """The sum of all 32-bit words, which is the same on every mesh."""
    words = (jax.lax.bitcast_convert_type(array, jnp.uint32) for array in jax.tree.leaves(arrays))
    return jnp.stack([array.sum(dtype=jnp.uint32) for array in words]).sum(dtype=jnp.uint32)
