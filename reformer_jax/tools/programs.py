"""The programs of a run, with the shapes of its largest batches in place of data."""

import dataclasses
import math
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int, PyTree

from reformer_jax.config import Config
from reformer_jax.data.dataset import write_dataset
from reformer_jax.data.regions import round_up, to_regions
from reformer_jax.inference import evaluation, questions
from reformer_jax.inference.decoding import Decoding
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import Relation, Scene
from reformer_jax.training.run import Run
from reformer_jax.training.scst import SelfCritical
from reformer_jax.training.scst.ngrams import ORDERS, NgramTable
from reformer_jax.training.stages import Stage
from reformer_jax.training.stages.captions import Captions
from reformer_jax.training.stages.inferred_labels import LabelPairs
from reformer_jax.training.step import Trainer

_WORDS, _FEATURE, _LABELS, _PREDICATES, _NGRAMS = 9486, 2048, 150, 50, 1_000_000
ASSUMED = (
    f"none named, so shapes like COCO's are assumed: {_WORDS:,} words, {_FEATURE}-wide features, "
    f"{_LABELS} labels, {_PREDICATES} predicates, {_NGRAMS:,} n-grams, and every image at the limits"
)


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced program.

    Attributes:
        hypotheses: The captions of each image that its decoding loop extends, or 0 without such a loop.
    """

    name: str
    traced: jax.stages.Traced
    card: Card
    images: int
    regions: int
    hypotheses: int = 0
    microbatches: int = 1


class _WholeBatches(Placement):
    """As if one host fed all devices."""

    def local_rows(self, batch_size: int) -> Int[np.ndarray, " rows"]:  # type: ignore[override]
        return np.arange(batch_size)


def has_data(config: Config) -> bool:
    return bool(config.data.captions or config.data.graphs)


def programs(config: Config, placement: Placement) -> Iterator[Program]:
    """Each stage's step, by itself and with its features sent along, then beam search."""
    data = dataclasses.replace(config.data, on_devices=False)
    config = dataclasses.replace(config, data=data, steps_per_dispatch=1)
    with tempfile.TemporaryDirectory(prefix="reformer-jax-") as folder:
        assumed = not has_data(config)
        if assumed:
            write_dataset(folder, _stand_ins(config))
            data = dataclasses.replace(config.data, graphs=folder, captions=folder, min_word_count=1)
            config = dataclasses.replace(config, data=data)
        run = Run(config, placement=_WholeBatches(placement.mesh))
        for stage in run.stages:
            if assumed and "captions" in stage.card.outputs:
                words = (*stage.card.words, *map(str, range(len(stage.card.words), _WORDS)))
                stage.card = stage.card.replace(words=words)
            yield _step(stage, assumed)
        if "captions" in stage.card.outputs:
            yield _beam_search(stage)


def _stand_ins(config: Config) -> Iterator[Scene]:
    count = max(config.data.max_regions, 2)
    for number in range(math.ceil(_LABELS / count)):
        yield Scene(
            id=number,
            width=1,
            height=1,
            boxes=np.tile([0, 0, 1, 1], (count, 1)),
            labels=[f"label {(number * count + box) % _LABELS}" for box in range(count)],
            features=np.ones((count, _FEATURE), np.float16),
            captions=["word " * config.model.max_words] * config.data.captions_per_image,
            relations=[Relation(0, f"predicate {kind}", 1) for kind in range(_PREDICATES)],
        )


def _step(stage: Stage, assumed: bool) -> Program:
    config, placement, hypotheses = stage.config, stage.placement, 0
    if isinstance(stage, Captions) and stage.keeps_graph:
        labels = _question(stage, LabelPairs(config.inferred_labels))[0].out_info
        rows = len(stage.source.train)
        stage.inferred = jax.tree.map(
            lambda x: np.broadcast_to(x.dtype.type(0), (rows, *x.shape[1:])), labels
        )
    if isinstance(stage, SelfCritical):
        hypotheses = config.scst.samples + (config.scst.baseline == "greedy")
        stage.constants = _assumed_table() if assumed else NgramTable.of(stage.source.corpus, stage.card)
    largest = max(range(stage.order.steps_per_epoch), key=lambda step: math.prod(stage.order.batch(step)[1]))
    trainer = Trainer(stage)
    traced = trainer.program.jitted.trace(
        trainer.state_shapes,
        _shapes(stage.batches(largest), placement.by_image),
        _shapes(np.int32(1), placement.everywhere),
        (None, None),
        *_shapes((stage.constants, np.uint32(0)), placement.everywhere),
        _shapes(np.zeros(placement.size, bool), placement.by_image),
    )
    settings, width = stage.settings, stage.order.batch(largest)[1][0]
    return Program(
        stage.name, traced, stage.card, settings.batch_size, width, hypotheses, settings.microbatches
    )


def _beam_search(stage: Stage) -> Program:
    traced, shape = _question(
        stage, questions.Describe(stage.card, Decoding(), ("captions",)), np.float32, bool
    )
    return Program("beam search", traced, stage.card, *shape, stage.card.beam_size)


def _question(stage: Stage, question: Any, *by_region: type) -> tuple[jax.stages.Traced, tuple[int, int]]:
    """Traced for a batch of evaluation, with seeds and an array of each type in `by_region`. And its shape."""
    card, placement = stage.card, stage.placement
    width = round_up(min(stage.source.train.region_counts.max(), card.max_regions), 4)
    shape = round_up(evaluation.BATCH_SIZE, placement.size), width
    regions = to_regions([], card, shape, card.config.use_features)
    rows = [regions], np.zeros(shape[0], np.uint32), *(np.zeros(shape, kind) for kind in by_region)
    weights = Network.shapes(card)
    static = {"question": question, "cards": (card,), "dtype": stage.dtype, "placement": placement}
    placed = jax.tree.map(_shapes, weights, placement.of_state(weights))
    program = questions.program(placement.platform)
    return program.jitted.trace([placed], *_shapes(rows, placement.by_image), **static), shape


def _assumed_table() -> NgramTable:
    starts = np.zeros(1 << (2 * _NGRAMS).bit_length(), np.int32)
    return NgramTable(np.zeros((_NGRAMS, ORDERS + 1), np.int32), starts, documents=113_287, fullest_bucket=8)


def _shapes(arrays: PyTree, sharding: NamedSharding) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
