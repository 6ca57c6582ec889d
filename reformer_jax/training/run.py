"""A whole run: the stages in order, each from the best weights of the one before."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from reformer_jax.config import Config, code_in, flatten, to_dict
from reformer_jax.config_files import to_schema
from reformer_jax.inference.evaluation import Evaluation
from reformer_jax.inference.folder import Trained, editable_settings, load_model, save_model
from reformer_jax.inference.readme import write_readme
from reformer_jax.runtime import caches, devices, files, hosts, locks, outputs, signals
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training import announce
from reformer_jax.training.loop import train_stage
from reformer_jax.training.planning import StagePlan, first_model, fit_to_devices, plan_stages
from reformer_jax.training.planning.first_weights import glove_digest
from reformer_jax.training.planning.sources import open_sources
from reformer_jax.training.scst import SelfCritical
from reformer_jax.training.scst.ngrams import NgramTable
from reformer_jax.training.stages import Stage, inferred_labels
from reformer_jax.training.stages.captions import Captions
from reformer_jax.training.stages.relations import Relations
from reformer_jax.training.workdir import Workdir

STAGE_KINDS: dict[str, type[Stage]] = {"relations": Relations, "captions": Captions, "scst": SelfCritical}
Earlier = Mapping[str, Trained]  # The models so far, in order: that of "init_from", then each stage's.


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


def make_stage(plan: StagePlan, earlier: Earlier, workdir: epath.Path) -> Stage:
    previous, teacher = _needs(plan, earlier)
    inferred = inferred_labels.stored_or_inferred(plan, teacher, workdir) if teacher else None
    count_ngrams = functools.partial(NgramTable.of, plan.source.corpus, plan.card)
    ngrams = signals.wait_for(signals.in_thread(count_ngrams)) if plan.name == "scst" else None
    return STAGE_KINDS[plan.name](plan, previous, inferred, ngrams)


def _needs(plan: StagePlan, earlier: Earlier) -> tuple[Trained | None, Trained | None]:
    """The model before a stage, and the teacher of its relation labels. If one changes, it starts again."""
    previous = list(earlier.values())[-1] if earlier else None
    return previous, (earlier.get("relations") or earlier["init_from"]) if plan.infers_labels else None


class Run:
    """Making one plans its `stages`, and so checks the config. Nothing compiles until `train`."""

    def __init__(self, config: Config, workdir: epath.PathLike | None = None, profile: bool = False) -> None:
        self._profile, self.has_trained = profile, False
        folder = outputs.check(workdir or f"runs/{config.name}", kind="folder")
        self.workdir = folder if files.in_bucket(folder) else folder.resolve()
        self._folder = Workdir(self.workdir)
        placement = Placement.of(config.mesh.data, config.mesh.fsdp)
        inputs, settings = self._folder.begun()
        self._has_new_confidence = config.min_confidence != settings.get("min_confidence", 0.0)
        # A run that began with a limit on its captions keeps it.
        max_words = config.model.max_words or settings.get("model.max_words", 0)
        config = dataclasses.replace(config, model=dataclasses.replace(config.model, max_words=max_words))
        self.config = fit_to_devices(config, placement.size)
        self.sources = open_sources(config.data, inputs)
        self._start = first_model(config, inputs.get("init_from")) if config.init_from else None
        self._first_card = self._start.card if self._start else None
        stored = self._folder.vocabularies()
        self.stages = plan_stages(self.config, self.sources, placement, self._first_card, stored)

    def train(self) -> dict[str, Any]:
        caches.enable_compilation_cache()
        with contextlib.ExitStack() as stack:
            self._claim(stack)
            announce.start(self.config, self.sources, self.stages, self._first_card, self.workdir)
            stack.enter_context(signals.listening())
            models = {"init_from": self._start} if self._start else {}
            stage_results = {}
            for plan in self.stages:
                models[plan.name], stage_results[plan.name] = self._finish(plan, models)
            if not self.has_trained:
                announce.nothing_to_train(self.workdir)
            results = self._publish(plan, models[plan.name], stage_results)
            signals.check()
        return results

    def _claim(self, stack: contextlib.ExitStack) -> None:
        """Takes the work folder for as long as `stack` lasts, if it holds no other run."""
        inputs, cards = self._input_digests(), caches.digest([to_dict(plan.card) for plan in self.stages])
        hosts.check_alike(flatten(to_dict(self.config)) | inputs | {"the model": cards})
        hosts.on_leader(stack.enter_context, locks.workdir(self.workdir))
        steps = {plan.name: plan.steps for plan in self.stages}
        hosts.on_leader(self._folder.claim, self.config, inputs, steps)
        self._folder.check_shared()

    def _input_digests(self) -> dict[str, str | None]:
        data = {role: source.fingerprint for role, source in self.sources.items()}
        return {f"data.{role}": data.get(role) for role in ("graphs", "captions")} | {
            "data.names": caches.digest(self.stages[0].card.names) if self.config.data.names else None,
            "data.glove": glove_digest(self.config.data.glove),
            "init_from": self._start.digest if self._start else None,
        }

    def _finish(self, plan: StagePlan, earlier: Earlier) -> tuple[Trained, dict[str, Any]]:
        """The stage's model and result, from the work folder if it has them."""
        signals.check()
        parent = "".join(model.digest for model in _needs(plan, earlier) if model)
        if result := hosts.on_leader(self._folder.open_stage, plan, parent):
            announce.stage_result(plan.name, result, is_new=False)
            return load_model(self.workdir / plan.name / "model", code_in(plan.card.config).values()), result
        stage = make_stage(plan, earlier, self.workdir)
        best, progress = train_stage(stage, self.config, self.workdir, self._profile)
        model = Trained(plan.card, plan.placement.get_state(best))
        finished = {"steps": plan.steps, "best_step": progress.best_step, "val": progress.best_scores}
        hosts.on_leader(self._folder.close_stage, plan.name, model, finished)
        announce.stage_result(plan.name, finished, is_new=True)
        self.has_trained = True
        return model, finished

    def _publish(self, last: StagePlan, model: Trained, stage_results: dict[str, Any]) -> dict[str, Any]:
        """Saves the final model, and only then scores it."""
        # A stage that had finished earlier may have been saved without these.
        latest = ("min_confidence", "predicate_frequencies", "terms")
        card = model.card.replace(**{name: getattr(last.card, name) for name in latest})
        folder = self.workdir / "model"
        edits = hosts.on_leader(editable_settings, folder, model)
        if self._has_new_confidence:
            edits.pop("min_confidence", None)
        saved = card.replace(**edits)
        hosts.on_leader(save_model, folder, saved, model.weights)
        name, scores = self.config.report_split, dict[str, float]()
        evaluation = Evaluation(last.predictor(Trained(card, model.weights)))
        for role, source in self.sources.items():
            split = source.seen_by(card).held_out(name)
            if split and role == "graphs":
                scores |= evaluation.graphs(split)
            elif split and "captions" in card.outputs:
                scores |= evaluation.captions(split)
        results = {"stages": stage_results, name: scores} if scores else {"stages": stage_results}
        validated = stage_results[last.name]["val"]
        shown = {name: scores} if scores else {"val": validated} if validated else {}
        hosts.on_leader(write_readme, folder, saved, model.weights, shown, self.config.init_from)
        hosts.on_leader(files.write_json, self.workdir / "results.json", results)
        return results
