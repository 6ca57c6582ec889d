"""Puts one of `questions` to a model: scenes go in as padded batches, and an answer for each comes out."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Float

from reformer_jax.data.regions import kept_boxes, round_up, to_regions
from reformer_jax.inference import questions
from reformer_jax.inference.decoding import check_batch_size
from reformer_jax.inference.input_checks import InputWatch
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.scene import Scene

if TYPE_CHECKING:
    from reformer_jax.inference.model import Model

Question = Callable[..., Any]
Shape = tuple[int, int]  # This host's rows, and regions.


def ask(model: "Model", question: Question, regions: Sequence[Regions], *arrays: Any) -> Any:
    """Takes this host's rows, with regions for each member. The answer stays on the devices."""
    rows = model.placement.put_rows((list(regions), *arrays))
    static = {"cards": model.cards, "dtype": model.dtype, "placement": model.placement}
    return questions.program(model.placement.platform)(
        model.device_weights, *rows, question=question, **static
    )


def answers(
    model: "Model", question: Question, scenes: Sequence[Scene], shape: Shape, *arrays: Any
) -> list[Any]:
    """One for each scene, in NumPy. Every host calls this together, each with scenes of its own."""
    return collect(model, start(model, question, scenes, shape, *arrays), len(scenes))


def start(model: "Model", question: Question, scenes: Sequence[Scene], shape: Shape, *arrays: Any) -> Any:
    """The first half of `answers`, which does not wait for the devices."""
    regions = [to_regions(scenes, card, shape, card.config.use_features) for card in model.cards]
    return ask(model, question, regions, *arrays)


def collect(model: "Model", started: Any, count: int) -> list[Any]:
    rows = model.placement.get_rows(started)
    return [jax.tree.map(operator.itemgetter(row), rows) for row in range(count)]


def padded_width(model: "Model", scenes: Sequence[Scene]) -> int:
    return min(round_up(max((len(scene.boxes) for scene in scenes), default=0), 16), model.card.max_regions)


def batches(model: "Model", scenes: Iterator[Scene], size: int) -> Iterator[tuple[list[Scene], Shape]]:
    """Checked batches, each with a shape that only grows, so that few are compiled."""
    watch, rows, width = InputWatch(model.cards), 0, 0
    while batch := list(itertools.islice(scenes, size)):
        watch.check(batch)
        rows = max(rows, min(size, 1 << (len(batch) - 1).bit_length()))
        width = max(width, padded_width(model, batch))
        yield batch, (rows, width)
    watch.report()


def about_captions(
    model: "Model", question: Question, scene: Scene, captions: Sequence[Sequence[int]]
) -> Any:
    """The answer for their tokens, laid end to end, each caption with its END."""
    InputWatch(model.cards).check([scene])
    tokens = sum(len(words) + 1 for words in captions)
    packed = PackedCaptions.of([captions], max(1 << (tokens - 1).bit_length(), 32))
    return answers(model, question, [scene], (1, padded_width(model, [scene])), packed)[0]


def about_boxes(
    model: "Model", question: Question, scenes: Iterator[Scene], batch_size: int
) -> Iterator[Float[np.ndarray, "*boxes values"]]:
    """Answers for each region or pair of regions, with a place for every box. Those not seen get NaN."""
    check_batch_size(batch_size)
    for batch, shape in batches(model, scenes, batch_size):
        for scene, answer in zip(batch, answers(model, question, batch, shape), strict=True):
            kept, axes = kept_boxes(scene, model.card.max_regions), answer.ndim - 1
            whole = np.full((*[len(scene.boxes)] * axes, answer.shape[-1]), np.nan, np.float32)
            whole[np.ix_(*[kept] * axes)] = answer[(slice(len(kept)),) * axes]
            yield whole
