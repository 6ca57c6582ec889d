"""`Predictor` puts one of `questions` to trained networks: scenes go in, and an answer for each comes out."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from reformer_jax.data.regions import kept_boxes, round_up, to_regions
from reformer_jax.errors import UserError
from reformer_jax.inference import questions
from reformer_jax.inference.decoding import check_batch_size
from reformer_jax.inference.folder import Trained
from reformer_jax.inference.input_checks import MOST_TRUE_BOXES, InputWatch
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Weights
from reformer_jax.model.speedups import flipped
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import Scene

Question = Callable[..., Any]
Shape = tuple[int, int]  # This host's rows, and regions.
_VOCABULARIES = {"captions": "words", "relations": "predicates"}


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """One network, or an ensemble that averages their probabilities. `dtype` is that of matmul inputs.

    `caches_traces` spares a later process the tracing of `Describe`. It is for one device, and for a process that
    runs no code but this package's, since a change to other code would go unnoticed.
    """

    members: Sequence[Trained]
    dtype: jnp.dtype
    placement: Placement
    caches_traces: bool = False

    @functools.cached_property
    def card(self) -> Card:
        return _joint_card([member.card for member in self.members])

    @functools.cached_property
    def cards(self) -> tuple[Card, ...]:
        return tuple(member.card.replace(max_regions=self.card.max_regions) for member in self.members)

    @functools.cached_property
    def for_true_boxes(self) -> "Predictor":
        """It sees every box. A graph of the largest few would lose true relations."""
        limit = max(MOST_TRUE_BOXES, self.card.max_regions)
        members = [Trained(card.replace(max_regions=limit), weights) for card, weights in self.members]
        return dataclasses.replace(self, members=members)

    @functools.cached_property
    def _flipped_weights(self) -> list[Weights]:
        return self.placement.put_state([flipped(own, self.placement.platform) for _, own in self.members])

    def ask(self, question: Question, regions: Sequence[Regions], *arrays: Any) -> Any:
        """Takes this host's rows, with regions for each member. The answer stays on the devices."""
        rows = self.placement.put_rows((list(regions), *arrays))
        static = {"cards": self.cards, "dtype": self.dtype, "placement": self.placement}
        static |= {"question": question, "caches_trace": self.caches_traces}
        return questions.jitted(self.placement.platform)(self._flipped_weights, *rows, **static)

    def answers(
        self, question: Question, scenes: Sequence[Scene], shape: Shape, *arrays: Any
    ) -> Iterator[Any]:
        """One for each scene, in NumPy. The devices start at once, and only the first answer waits for them.

        Every host calls this together, each with scenes of its own.
        """
        regions = [to_regions(scenes, card, shape, card.config.use_features) for card in self.cards]
        return self._each_row(self.ask(question, regions, *arrays), len(scenes))

    def _each_row(self, batch: Any, count: int) -> Iterator[Any]:
        rows = self.placement.get_rows(batch)
        for row in range(count):
            yield jax.tree.map(operator.itemgetter(row), rows)

    def padded_width(self, scenes: Sequence[Scene]) -> int:
        return min(
            round_up(max((len(scene.boxes) for scene in scenes), default=0), 16), self.card.max_regions
        )

    def batches(self, scenes: Iterable[Scene], size: int) -> Iterator[tuple[list[Scene], Shape]]:
        """Checked batches, each with a shape that only grows, so that few are compiled."""
        watch, rows, width, remaining = InputWatch(self.cards), 0, 0, iter(scenes)
        while batch := list(itertools.islice(remaining, size)):
            watch.check(batch)
            rows = max(rows, min(size, _power_of_two(len(batch))))
            width = max(width, self.padded_width(batch))
            yield batch, (rows, width)
        watch.report()

    def about_captions(self, question: Question, scene: Scene, captions: Sequence[Sequence[int]]) -> Any:
        """The answer for their tokens, laid end to end, each caption with its END."""
        InputWatch(self.cards).check([scene])
        tokens = sum(len(words) + 1 for words in captions)
        packed = PackedCaptions.of([captions], max(_power_of_two(tokens), 32))
        return next(self.answers(question, [scene], (1, self.padded_width([scene])), packed))

    def about_boxes(
        self, question: Question, scenes: Iterable[Scene], batch_size: int
    ) -> Iterator[Float[np.ndarray, "*boxes values"]]:
        """Answers for each region or pair of regions, with a place for every box. Those not seen get NaN."""
        check_batch_size(batch_size)
        for batch, shape in self.batches(scenes, batch_size):
            for scene, answer in zip(batch, self.answers(question, batch, shape), strict=True):
                kept, axes = kept_boxes(scene, self.card.max_regions), answer.ndim - 1
                whole = np.full((*[len(scene.boxes)] * axes, answer.shape[-1]), np.nan, np.float32)
                whole[np.ix_(*[kept] * axes)] = answer[(slice(len(kept)),) * axes]
                yield whole


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _joint_card(cards: Sequence[Card]) -> Card:
    """The first card, with the outputs that all have and the fewest regions and words that any takes."""
    first = cards[0]
    outputs = [name for name in first.outputs if all(name in card.outputs for card in cards)]
    if len(cards) > 1 and not _VOCABULARIES.keys() & outputs:
        raise UserError(
            "These models have no output in common. An ensemble needs captions, or graphs, from all."
        )
    for number, card in enumerate(cards[1:], 2):
        for kind in (kind for output, kind in _VOCABULARIES.items() if output in outputs):
            ours, theirs = getattr(first, kind), getattr(card, kind)
            if ours != theirs:
                odd = sorted(set(ours) ^ set(theirs))
                how = f"only one of them has {odd[0]!r}" if odd else "their order differs"
                raise UserError(
                    f"Models 1 and {number} do not share their {kind} ({how}). Train an ensemble's models on the "
                    "same data, with the same data.min_word_count."
                )
    if "labels" in outputs and any(card.labels != first.labels for card in cards):
        outputs.remove("labels")
    return first.replace(
        outputs=tuple(outputs),
        predicate_frequencies=max((card.predicate_frequencies for card in cards), key=len)
        if "relations" in outputs
        else (),
        max_regions=min(card.max_regions for card in cards),
        max_words=min(card.config.max_words for card in cards),
    )
