"""The training loop, the same for every stage."""

import logging
from contextlib import closing

# Its import swaps `__import__` for a moment, which would break a thread that is tracing a step.
import grain  # noqa: F401
import jax
import jax.numpy as jnp
from etils import epath

from reformer_jax.config import Config
from reformer_jax.model.network import Weights
from reformer_jax.runtime import signals
from reformer_jax.training.checkpoints import Checkpoints, Progress
from reformer_jax.training.feed import Feed
from reformer_jax.training.monitor import Monitor
from reformer_jax.training.stages import Stage
from reformer_jax.training.step import State, Trainer

_logger = logging.getLogger(__name__)
_copy = jax.jit(lambda weights: jax.tree.map(jnp.copy, weights))  # The next step consumes the originals.


def train_stage(stage: Stage, config: Config, workdir: epath.Path, profile: bool) -> tuple[Weights, Progress]:
    """Trains from the newest checkpoint, or from the start. Returns the best weights, and their scores."""
    plan, trainer = stage.plan, Trainer(stage, config.steps_per_dispatch)
    feed = Feed(stage, config.steps_per_dispatch, pause_every=(config.log_every, config.checkpoint_every))
    with closing(Checkpoints(workdir / plan.name / "checkpoints", config.keep_checkpoints)) as checkpoints:
        state, best, progress = _resume(stage, trainer, checkpoints)
        # GPU processes tune kernels together, so they have to compile in one order.
        if jax.process_count() == 1 or plan.placement.platform != "gpu":
            for first in feed.first_of_each_shape(progress.step):
                trainer.compile_ahead(first)
        monitor = Monitor(stage, workdir, progress.step, config.log_every, config.callback, profile)
        with closing(monitor), closing(feed.dispatches(progress.step)) as dispatches:
            try:
                best = _validate_if_owed(stage, state, best, progress, monitor)
                for dispatch in monitor.timed(dispatches):
                    state, metrics = trainer.step(state, dispatch)
                    progress.step += dispatch.steps
                    progress.owes_validation = stage.validates_at(progress.step)
                    is_saving = progress.step % config.checkpoint_every == 0 or progress.step == plan.steps
                    checkpoints.check()
                    monitor.record(progress.step, metrics, at_once=is_saving or progress.owes_validation)
                    if monitor.a_host_is_stopping:
                        signals.check()
                    best = _validate_if_owed(stage, state, best, progress, monitor)
                    if is_saving:
                        _save(state, best, progress, checkpoints, monitor)
            except signals.Stopped:
                _save(state, best, progress, checkpoints, monitor)
                _logger.info("%s: stopping after step %d.", plan.name, progress.step)
                raise
    return best, progress


def _resume(stage: Stage, trainer: Trainer, checkpoints: Checkpoints) -> tuple[State, Weights, Progress]:
    if restored := checkpoints.restore(trainer.state_shapes):
        _logger.info("%s: resuming from step %d.", stage.plan.name, restored[2].step)
        return restored
    weights = stage.first_weights()
    return trainer.start(weights), weights, Progress(owes_validation=stage.validates_at(0))


def _validate_if_owed(
    stage: Stage, state: State, best: Weights, progress: Progress, monitor: Monitor
) -> Weights:
    """The best weights so far."""
    if progress.owes_validation:
        scores = stage.validate(state.weights)
        score = stage.best_by(scores)
        if score is None or progress.best_score is None or score >= progress.best_score:
            best = _copy(state.weights)
            progress.best_step, progress.best_score, progress.best_scores = progress.step, score, scores
        progress.owes_validation = False
        monitor.record_validation(progress.step, score, scores)
    return best


def _save(
    state: State, best: Weights, progress: Progress, checkpoints: Checkpoints, monitor: Monitor
) -> None:
    monitor.flush()  # Nothing is saved unread.
    try:
        checkpoints.save(state, best, progress)
    except FloatingPointError:
        raise monitor.diverged("The weights are", progress.step) from None
