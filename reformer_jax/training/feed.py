"""What the loop hands to the devices: the batches of one step, or of several that run in one dispatch."""

import dataclasses
from collections.abc import Generator, Iterator
from typing import NamedTuple

import jax
import numpy as np

from reformer_jax.runtime import ahead, files
from reformer_jax.training.stages import Batches, Stage

PaddedSizes = tuple[int, ...]  # The size of each padded axis.


class Dispatch(NamedTuple):
    """With `steps_per_dispatch` above 1, each array has a second axis of that length, filled from the start."""

    batches: Batches
    shape: PaddedSizes
    steps: int


@dataclasses.dataclass(frozen=True)
class Feed:
    """A dispatch ends where the shape changes, at a validation, and at each multiple of a `pause_every`."""

    stage: Stage
    steps_per_dispatch: int = 1
    pause_every: tuple[int, ...] = ()

    def dispatches(self, start: int) -> Generator[Dispatch, None, None]:
        """All that follow `start` updates, made ahead of the loop."""
        from_bucket = any(files.in_bucket(part.path) for part in self.stage.plan.source.parts)
        if self.steps_per_dispatch == 1:  # Finding runs would shuffle every epoch before the first step.
            return ahead.prefetch(self._one_step, range(start, self.stage.plan.steps), from_bucket)
        return ahead.prefetch(self.dispatch, list(self.runs(start)), from_bucket)

    def dispatch(self, steps: range) -> Dispatch:
        """Of steps that share a shape, on the devices."""
        batches = [self.stage.batches(step) for step in steps]
        if self.steps_per_dispatch > 1:
            filled = batches + batches[-1:] * (self.steps_per_dispatch - len(batches))
            batches = [jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *filled)]
        return Dispatch(self.stage.plan.placement.put_rows(batches[0]), self._shape(steps[0]), len(steps))

    def first_of_each_shape(self, start: int) -> list[Dispatch]:
        """Within an epoch from `start`, in the order in which they come."""
        firsts: dict[PaddedSizes, int] = {}
        for step in range(start, min(start + self.stage.order.steps_per_epoch, self.stage.plan.steps)):
            firsts.setdefault(self._shape(step), step)
        return [self._one_step(step) for step in firsts.values()]

    def runs(self, start: int) -> Iterator[range]:
        """The steps of each dispatch."""
        for done in range(start + 1, self.stage.plan.steps + 1):
            pauses = any(done % every == 0 for every in self.pause_every) or self.stage.validates_at(done)
            if pauses or done - start == self.steps_per_dispatch or self._shape(done) != self._shape(start):
                yield range(start, done)
                start = done

    def _one_step(self, step: int) -> Dispatch:
        return self.dispatch(range(step, step + 1))

    def _shape(self, step: int) -> PaddedSizes:
        return self.stage.order.batch(step)[1]
