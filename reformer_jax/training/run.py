"""A whole run: the stages in order, each from the best weights of the one before."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from reformer_jax.config import Config, code_in, flatten, to_dict
from reformer_jax.config_files import to_schema
from reformer_jax.formats.glove import read_glove
from reformer_jax.inference.evaluation import Evaluation
from reformer_jax.inference.folder import Trained, load_model, save_model
from reformer_jax.inference.readme import write_readme
from reformer_jax.runtime import caches, devices, files, hosts, locks, signals
from reformer_jax.runtime.caches import digest
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training import announce
from reformer_jax.training.loop import train_stage
from reformer_jax.training.planning.first_weights import glove_words
from reformer_jax.training.planning.held_out_checks import check_held_out
from reformer_jax.training.planning.plan import first_model, fit_to_devices, plan_stages
from reformer_jax.training.planning.sources import open_sources
from reformer_jax.training.stages import Earlier, Stage
from reformer_jax.training.workdir import Vocabularies, Workdir

_logger = logging.getLogger(__name__)


def train(
    config: ConfigDict | str = "joint", workdir: epath.PathLike | None = None, *, profile: bool = False
) -> dict[str, Any]:
    """Trains every stage that the data allows, or resumes, and returns what `results.json` holds.

    Args:
        config: From `load_config`, or a name such as "joint:small".
        workdir: By default runs/CONFIG-PRESET. The final model goes to its `model` folder.
        profile: Also writes a profiler trace of a few steps of each stage, for TensorBoard.
    """
    devices.keep_freed_memory(jax.distributed.is_initialized())
    return Run(to_schema(config), workdir, profile).train()


class Run:
    """Making one checks the config against the data and the devices. Nothing compiles until `train`."""

    def __init__(
        self,
        config: Config,
        workdir: epath.PathLike | None = None,
        profile: bool = False,
        placement: Placement | None = None,
    ) -> None:
        self._profile, self.has_trained = profile, False
        folder = files.as_path(workdir or f"runs/{config.name}")
        self.workdir = folder if files.in_bucket(folder) else folder.resolve()
        self._folder = Workdir(self.workdir)
        self.placement = placement or Placement.of(config.mesh.data, config.mesh.fsdp)
        self.config = fit_to_devices(config, self.placement.size)
        self.sources = open_sources(config.data)
        self._start = first_model(config, self.sources, self._folder) if config.init_from else None
        self._glove_file = os.path.expanduser(config.data.glove)
        wanted = glove_words(source.corpus for source in self.sources.values())
        self._glove = read_glove(self._glove_file, wanted) if self._glove_file else {}
        self.stages = self._plan({})
        check_held_out(self.stages, config.report_split)

    def train(self) -> dict[str, Any]:
        caches.enable_compilation_cache()
        with contextlib.ExitStack() as stack:
            self._claim(stack)
            announce.start(self.stages, self._start, self.workdir)
            stack.enter_context(signals.listening())
            models = {"init_from": self._start} if self._start else {}
            results: dict[str, Any] = {"stages": {}}
            for stage in self.stages:
                models[stage.name], results["stages"][stage.name] = self._finish(stage, models)
            if not self.has_trained:
                announce.nothing_to_train(self.workdir)

            card, weights = models[stage.name]
            # A stage that had finished earlier may have been saved without these.
            card = card.replace(
                min_confidence=stage.card.min_confidence,
                predicate_frequencies=stage.card.predicate_frequencies,
            )
            hosts.on_leader(lambda: save_model(self.workdir / "model", card, weights))
            scores = self._held_out_scores(Evaluation(stage.model(Trained(card, weights))))
            results |= scores
            validated = results["stages"][stage.name]["val"]
            shown = scores or ({"val": validated} if validated else {})
            origin = self.config.init_from
            hosts.on_leader(lambda: write_readme(self.workdir / "model", card, weights, shown, origin))
            hosts.on_leader(lambda: files.write_json(self.workdir / "results.json", results))
            signals.check()
        return results

    def _plan(self, stored: Mapping[str, Vocabularies]) -> list[Stage]:
        start = self._start.card if self._start else None
        return plan_stages(self.config, self.sources, self._glove, self.placement, start, stored)

    def _claim(self, stack: contextlib.ExitStack) -> None:
        """Takes the work folder for as long as `stack` lasts, if it holds no other run."""
        inputs, cards = self._input_digests(), digest([to_dict(stage.card) for stage in self.stages])
        hosts.check_alike(flatten(to_dict(self.config)) | inputs | {"the model": cards})
        hosts.on_leader(lambda: stack.enter_context(locks.workdir(self.workdir)))
        steps = {stage.name: stage.steps for stage in self.stages}
        hosts.on_leader(lambda: self._folder.claim(self.config, inputs, steps))
        self._folder.check_shared()
        stored = hosts.on_leader(self._folder.vocabularies)
        for stage in self.stages:
            if any(
                tuple(names) != getattr(stage.card, kind)
                for kind, names in stored.get(stage.name, {}).items()
            ):
                _logger.warning(
                    "%s began with another vocabulary than this release makes of the data, and keeps it.",
                    stage.name,
                )
                self.stages = self._plan(stored)
                return

    def _input_digests(self) -> dict[str, str | None]:
        data = {role: source.fingerprint for role, source in self.sources.items()}
        return {f"data.{role}": data.get(role) for role in ("graphs", "captions")} | {
            "data.names": digest(self.stages[0].card.names) if self.config.data.names else None,
            "data.glove": _glove_digest(self._glove_file),
            "init_from": self._start.digest if self._start else None,
        }

    def _finish(self, stage: Stage, earlier: Earlier) -> tuple[Trained, dict[str, Any]]:
        """The stage's model and result, from the work folder if it has them."""
        signals.check()
        parent = "".join(model.digest for model in stage.needs(earlier))
        if result := hosts.on_leader(lambda: self._folder.open_stage(stage, parent)):
            announce.stage_result(stage.name, result, is_new=False)
            return load_model(
                self.workdir / stage.name / "model", code_in(stage.card.config).values()
            ), result
        stage.prepare(earlier, self.workdir)
        best, progress = train_stage(stage, self.workdir, self._profile)
        model = Trained(stage.card, self.placement.get_state(best))
        finished = {"steps": stage.steps, "best_step": progress.best_step, "val": progress.best_scores}
        hosts.on_leader(lambda: self._folder.close_stage(stage.name, model, finished))
        announce.stage_result(stage.name, finished, is_new=True)
        self.has_trained = True
        return model, finished

    def _held_out_scores(self, evaluation: Evaluation) -> dict[str, dict[str, float]]:
        name, card = self.config.report_split, evaluation.model.card
        scores: dict[str, float] = {}
        for role, source in self.sources.items():
            split = source.seen_by(card).held_out(name)
            if split is not None and role == "captions" and "captions" in card.outputs:
                scores |= evaluation.captions(split)
            elif split is not None and role == "graphs":
                scores |= evaluation.graphs(split)
        return {name: scores} if scores else {}


def _glove_digest(name: str) -> str:
    """Of the file, and not of the vectors in use, which depend on the tokenizer. A name may go on into a zip."""
    content = hashlib.sha256()
    if name:
        file = next(path for path in (Path(name), *Path(name).parents) if path.is_file())
        with open(file, "rb") as opened:
            content = hashlib.file_digest(opened, "sha256")
        content.update(str(Path(name).relative_to(file)).encode())
    return content.hexdigest()[:16]
