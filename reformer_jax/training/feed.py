"""What the loop hands to the devices: the batches of one step, or of several that run in one dispatch."""

from collections.abc import Generator, Iterator
from typing import NamedTuple

import jax
import numpy as np

from reformer_jax.runtime import ahead, files
from reformer_jax.training.stages import Batches, Stage


class Dispatch(NamedTuple):
    """With `steps_per_dispatch` above 1, each array has a second axis of that length, filled from the start."""

    batches: Batches
    steps: int = 1


def dispatches(stage: Stage, start: int) -> Generator[Dispatch, None, None]:
    """All that follow `start` updates, made ahead of the loop."""
    from_bucket = any(files.in_bucket(part.path) for part in stage.source.parts)
    if stage.config.steps_per_dispatch == 1:  # Finding runs would shuffle every epoch before the first step.
        return ahead.prefetch(
            lambda i: dispatch(stage, range(i, i + 1)), range(start, stage.steps), from_bucket
        )
    return ahead.prefetch(lambda steps: dispatch(stage, steps), list(runs(stage, start)), from_bucket)


def dispatch(stage: Stage, steps: range) -> Dispatch:
    """Of steps that share a shape, on the devices."""
    length, batches = stage.config.steps_per_dispatch, [stage.batches(step) for step in steps]
    if length > 1:
        filled = batches + batches[-1:] * (length - len(batches))
        batches = [jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *filled)]
    return Dispatch(stage.placement.put_rows(batches[0]), len(steps))


def first_of_each_shape(stage: Stage, start: int) -> list[Dispatch]:
    """Within an epoch from `start`, in the order in which they come."""
    firsts: dict[tuple[int, ...], int] = {}
    for step in range(start, min(start + stage.order.steps_per_epoch, stage.steps)):
        firsts.setdefault(stage.order.batch(step)[1], step)
    return [dispatch(stage, range(step, step + 1)) for step in firsts.values()]


def runs(stage: Stage, start: int) -> Iterator[range]:
    """The steps of each dispatch. One ends where the shape changes, or where the loop logs, validates or saves."""
    config = stage.config

    def shape(step: int) -> tuple[int, ...]:
        return stage.order.batch(step)[1]

    for done in range(start + 1, stage.steps + 1):
        if (
            done - start == config.steps_per_dispatch
            or done % config.log_every == 0
            or done % config.checkpoint_every == 0
            or stage.validates_at(done)
            or shape(done) != shape(start)
        ):
            yield range(start, done)
            start = done
