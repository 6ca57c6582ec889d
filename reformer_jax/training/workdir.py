"""The work folder's memory of its run, which decides what may be resumed."""

import dataclasses
import logging
import shlex
import time
from collections.abc import Sequence
from typing import Any

from etils import epath

from reformer_jax import __version__
from reformer_jax.config import DEFAULTS, STAGES, Config, flatten, to_dict
from reformer_jax.errors import UserError
from reformer_jax.inference.folder import CARD_FILE, WEIGHTS_FILE, Trained, save_model
from reformer_jax.runtime import files, hosts
from reformer_jax.runtime.provenance import code_version
from reformer_jax.training.checkpoints import saved_steps
from reformer_jax.training.planning import StagePlan
from reformer_jax.training.planning.cards import Vocabularies

_logger = logging.getLogger(__name__)
FORMAT_VERSION = 1
_REMEDY = "Restore it from a copy, or use another --workdir."
_VISIBLE_WITHIN_SECONDS = 5
_WRITTEN = ("config.json", "metrics.jsonl", "results.json", "model")
# These may change between attempts. Paths are judged by the content that they lead to.
_FREE = {"name", "log_every", "checkpoint_every", "keep_checkpoints", "report_split", "precision"}
_FREE |= {"mesh.data", "mesh.fsdp", "min_confidence", "init_from", "callback", "round_up_batches"}
_FREE |= {"data.captions", "data.graphs", "data.glove", "data.expects_glove", "data.names", "data.generated"}
_FREE |= {"data.on_devices", "data.overlap", "steps_per_dispatch"}
_FREE_IN_STAGE = {"epochs", "steps", "microbatches", "validate_every"}


def _code_history(run: dict[str, Any]) -> list[dict[str, Any]]:
    """Each version of the code that has been started on the folder, oldest first."""
    history, now = run.get("code", [{"release": run.get("release")}] if run else []), code_version()
    return history if history[-1:] == [now] else [*history, now]


@dataclasses.dataclass(frozen=True)
class Workdir:
    """All hosts call `begun`, `vocabularies` and `check_shared`. Only the leading one calls the rest."""

    path: epath.Path

    def claim(self, config: Config, inputs: dict[str, str | None], steps: dict[str, int]) -> None:
        """Records the run, unless the folder holds the work of a different one.

        Args:
            inputs: A digest of each data set, GloVe file and initial model, by config key.
            steps: Of each stage that will run.
        """
        record, settings, started = self.path / "run.json", to_dict(config), self._started()
        run: dict[str, Any] = {}
        if started or files.exists(record):
            run = files.read_json(record, _REMEDY)
            files.check_version(record, run, FORMAT_VERSION)
        elif taken := [name for name in _WRITTEN if files.exists(self.path / name)]:
            raise UserError(
                f"{self.path} is not a work folder, and its {taken[0]} would be overwritten. "
                "Use another --workdir."
            )
        if started:
            changed = [key for key in inputs if inputs[key] != run["inputs"].get(key)]
            differences = [f"{key} has other content" for key in changed]
            differences += self._changed_settings(flatten(run["config"]), flatten(settings), started, steps)
            differences += self._changed_stages(started, steps)
            if differences:
                raise UserError(
                    f"{self.path} holds a different run: {'; '.join(differences)}. {self._how_to_resume()} "
                    "Or use another --workdir, with --config.init_from to build on it."
                )
        about = {"format_version": FORMAT_VERSION, "release": __version__, "code": _code_history(run)}
        files.write_json(record, about | {"inputs": inputs, "config": settings})
        files.write_json(self.path / "config.json", settings)

    def begun(self) -> tuple[dict[str, str | None], dict[str, Any]]:
        """The inputs and the dotted settings that `claim` recorded, once a stage has work to resume."""
        run = files.read_json(self.path / "run.json", _REMEDY) if self._started() else {}
        return run.get("inputs", {}), flatten(run.get("config", {}))

    def check_shared(self) -> None:
        """Refuses a folder that some host does not see, as with a path on each host's own disk."""
        for _ in range(_VISIBLE_WITHIN_SECONDS):
            files.refresh(self.path)
            seen = hosts.gather(files.exists(self.path / "run.json"))
            if all(seen):
                return
            time.sleep(1)
        raise UserError(
            f"Host {seen.index(False)} does not see what host 0 wrote to {self.path}. Give all hosts one "
            "--workdir, in a gs:// bucket or on a shared file system."
        )

    def vocabularies(self) -> dict[str, Vocabularies]:
        """The names behind the ids in each started stage's weights."""
        origins = {stage: self._origin(stage) for stage in self._started()}
        return {stage: origin["names"] for stage, origin in origins.items() if "names" in origin}

    def open_stage(self, stage: StagePlan, parent: str) -> dict[str, Any] | None:
        """The stage's result if it is finished. Work that began from other weights than `parent` is cleared."""
        folder, has_work = self.path / stage.name, self._has_work(stage.name)
        if not has_work or self._origin(stage.name).get("parent") != parent:
            if has_work:
                _logger.warning("%s starts again, as a stage before it now has other weights.", stage.name)
                self._set_model_aside(stage.name)
            files.remove(folder / "result.json")
            files.remove(folder / "checkpoints")
            names = {kind: getattr(stage.card, kind) for kind in ("words", "labels", "predicates")}
            files.write_json(folder / "origin.json", {"parent": parent, "names": names})
        result = self._result(stage.name)
        has_model = all(files.exists(folder / "model" / name) for name in (CARD_FILE, WEIGHTS_FILE))
        if result and result["steps"] == stage.steps and has_model:
            return result
        if result and not saved_steps(folder / "checkpoints"):
            raise UserError(
                f"{folder} has no checkpoint left to go on from. Use another --workdir, with "
                f"--config.init_from={folder / 'model'} to build on its model."
            )
        return None

    def close_stage(self, stage: str, model: Trained, result: dict[str, Any]) -> None:
        # First, so that no result ever describes another model.
        files.remove(self.path / stage / "result.json")
        save_model(self.path / stage / "model", *model, {"val": result["val"]} if result["val"] else {})
        files.write_json(self.path / stage / "result.json", result)

    def _how_to_resume(self) -> str:
        settings, first = str(self.path / "config.json"), ""
        if files.in_bucket(self.path):
            settings, first = "config.json", f"copy {settings} here and "
        command = shlex.join(["reformer-jax", "train", f"--config={settings}", f"--workdir={self.path}"])
        return f"To resume it with its own settings, even if its preset has changed since, {first}run `{command}`."

    def _set_model_aside(self, stage: str) -> None:
        """Copies it, as a bucket cannot rename."""
        folder = self.path / stage
        aside = folder / f"model-from-{self._origin(stage)['parent'][:8]}"
        if files.exists(folder / "model" / CARD_FILE) and not files.exists(aside / CARD_FILE):
            for name in (WEIGHTS_FILE, CARD_FILE):
                with files.expecting_whole(folder / "model" / name, _REMEDY):
                    files.write_whole(aside / name, (folder / "model" / name).read_bytes())
            _logger.warning("Its earlier model is kept in %s.", aside)

    def _origin(self, stage: str) -> dict[str, Any]:
        return files.read_json(self.path / stage / "origin.json", _REMEDY)

    def _result(self, stage: str) -> dict[str, Any] | None:
        path = self.path / stage / "result.json"
        return files.read_json(path, "Remove it, and run again.") if files.exists(path) else None

    def _has_work(self, stage: str) -> bool:
        return bool(saved_steps(self.path / stage / "checkpoints") or self._result(stage))

    def _started(self) -> list[str]:
        return [stage for stage in STAGES if self._has_work(stage)]

    def _changed_stages(self, started: Sequence[str], steps: dict[str, int]) -> list[str]:
        differences = []
        for place, stage in enumerate(STAGES[: STAGES.index(started[-1])]):
            if stage in started and stage not in steps and steps.keys() & STAGES[place:]:
                differences.append(f"{stage} was trained, and is now skipped")
            elif stage in steps and not files.exists(self.path / stage / "origin.json"):
                differences.append(f"{stage} was skipped, and would now replace what came after it")
        for stage in (stage for stage in started if stage in steps):
            saved = saved_steps(self.path / stage / "checkpoints")
            done = max([*saved, (self._result(stage) or {}).get("steps", 0)])
            if done > steps[stage]:
                differences.append(f"{stage} has had {done} steps, more than the {steps[stage]} asked for")
        return differences

    def _changed_settings(
        self, old: dict[str, Any], new: dict[str, Any], started: Sequence[str], steps: dict[str, int]
    ) -> list[str]:
        # A key added since then had its default. Data of before `phrase_weight` has no phrases to weigh.
        old = DEFAULTS | {"phrase_weight": new["phrase_weight"]} | old
        differences = []
        for key in (key for key in new if new[key] != old[key] and key not in _FREE):
            stage, _, name = key.partition(".")
            if stage in STAGES and (stage not in started or name in _FREE_IN_STAGE):
                continue
            if name == "learning_rate" and (self._result(stage) or {}).get("steps") != steps.get(stage):
                _logger.warning(f"{key} changes from {old[key]} to {new[key]} for the rest of the stage.")
                continue
            differences.append(f"{key} was {old[key]!r} and is now {new[key]!r}")
        return differences
