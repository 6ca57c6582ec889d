"""The work folder's memory of its run, which decides what may be resumed."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath

from reformer_jax import files
from reformer_jax.config import STAGES, Config, flatten
from reformer_jax.errors import UserError
from reformer_jax.model.network import Weights

_logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
_REMEDY = "Restore it from a copy, or use another --workdir."
# These may change between attempts. Paths are judged by the content that they lead to.
_FREE = {
    "name",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "report_split",
    "precision",
    "init_from",
}
_FREE |= {"mesh.data", "mesh.fsdp", "data.captions", "data.graphs", "data.glove"}
_FREE_IN_STAGE = {"epochs", "steps", "microbatches", "validate_every"}


def weights_digest(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].tobytes())
    return digest.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Workdir:
    """Only the leading host calls the methods that write."""

    path: epath.Path

    def claim(self, config: Config, inputs: dict[str, str | None], steps: dict[str, int]) -> None:
        """Records the run, unless the folder holds the work of a different one.

        Args:
            inputs: A digest of each data set, GloVe file and initial model, by config key.
            steps: Of each stage that will run.
        """
        settings = dataclasses.asdict(config)
        started = [stage for stage in STAGES if self._has_work(stage)]
        if started:
            run = files.read_json(self.path / "run.json", _REMEDY)
            files.check_version(self.path / "run.json", run, FORMAT_VERSION)
            differences = [
                f"{key} has other content" for key in inputs if inputs[key] != run["inputs"].get(key)
            ]
            differences += self._changed_settings(flatten(run["config"]), flatten(settings), started, steps)
            earlier = STAGES[: STAGES.index(started[-1])]
            differences += [
                f"{stage} was trained, and is now skipped"
                for stage in earlier
                if stage in started and stage not in steps
            ]
            if differences:
                raise UserError(
                    f"{self.path} holds a different run: {'; '.join(differences)}. Resume it with its own "
                    f"settings (config.json), or use another --workdir, with --config.init_from to build on it."
                )
        files.write_json(
            self.path / "run.json", {"format_version": FORMAT_VERSION, "inputs": inputs, "config": settings}
        )
        files.write_json(self.path / "config.json", settings)

    def open_stage(self, stage: str, steps: int, parent: str) -> dict[str, Any] | None:
        """The stage's result if it is finished. Work that began from other weights than `parent` is cleared."""
        folder = self.path / stage
        origin = folder / "origin.json"
        if not origin.exists() or files.read_json(origin, _REMEDY).get("parent") != parent:
            if self._has_work(stage):
                _logger.warning("%s starts again, because the stage before it now has other weights.", stage)
            (folder / "result.json").unlink(missing_ok=True)
            (folder / "checkpoints").rmtree(missing_ok=True)
            files.write_json(origin, {"parent": parent})
        result = self._result(stage)
        return result if result and result["steps"] == steps and (folder / "model").exists() else None

    def close_stage(self, stage: str, result: dict[str, Any]) -> None:
        files.write_json(self.path / stage / "result.json", result)

    def _result(self, stage: str) -> dict[str, Any] | None:
        path = self.path / stage / "result.json"
        return files.read_json(path, "Remove it, and run again.") if path.exists() else None

    def _has_work(self, stage: str) -> bool:
        checkpoints = self.path / stage / "checkpoints"
        saved = checkpoints.exists() and any(step.name.isdigit() for step in checkpoints.iterdir())
        return saved or self._result(stage) is not None

    def _changed_settings(
        self, old: dict[str, Any], new: dict[str, Any], started: Sequence[str], steps: dict[str, int]
    ) -> list[str]:
        old = flatten(dataclasses.asdict(Config())) | old  # A key added since then had its default.
        differences = []
        for key in (key for key in new if new[key] != old[key] and key not in _FREE):
            stage, _, name = key.partition(".")
            if stage in STAGES and (stage not in started or name in _FREE_IN_STAGE):
                continue
            if name == "learning_rate" and (self._result(stage) or {}).get("steps") != steps.get(stage):
                _logger.warning(
                    "%s changes from %s to %s for the rest of the stage.", key, old[key], new[key]
                )
                continue
            differences.append(f"{key} was {old[key]!r} and is now {new[key]!r}")
        return differences
