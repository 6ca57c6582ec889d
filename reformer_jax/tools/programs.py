"""The programs of a run, with the shapes of its largest batches in place of data."""

import dataclasses
import math
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int, PyTree

from reformer_jax.config import Config
from reformer_jax.data.regions import round_up, to_regions
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference import evaluation, questions
from reformer_jax.inference.decoding import Decoding
from reformer_jax.model.network import Network
from reformer_jax.model.speedups import flipped
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import Relation, Scene
from reformer_jax.training.planning import StagePlan, first_model, fit_to_devices, plan_stages
from reformer_jax.training.planning.sources import open_sources
from reformer_jax.training.run import STAGE_KINDS
from reformer_jax.training.scst.ngrams import ORDERS, NgramTable
from reformer_jax.training.stages.inferred_labels import LabelPairs
from reformer_jax.training.step import Trainer

_WORDS, _FEATURE, _LABELS, _PREDICATES, _NGRAMS = 9486, 2048, 150, 50, 1_000_000
ASSUMED = (
    f"none named, so shapes like COCO's are assumed: {_WORDS:,} words, {_FEATURE}-wide features, "
    f"{_LABELS} labels, {_PREDICATES} predicates, {_NGRAMS:,} n-grams, and every image at the limits"
)


class TracedStep(NamedTuple):
    name: str
    traced: jax.stages.Traced
    images: int


class _WholeBatches(Placement):
    """As if one host fed all devices."""

    def local_rows(self, batch_size: int) -> Int[np.ndarray, " rows"]:  # type: ignore[override]
        return np.arange(batch_size)


def has_data(config: Config) -> bool:
    return bool(config.data.captions or config.data.graphs)


def programs(config: Config, placement: Placement) -> Iterator[TracedStep]:
    """Each stage's step, by itself and with its features sent along, then beam search."""
    assumed, data = not has_data(config), dataclasses.replace(config.data, on_devices=False)
    with tempfile.TemporaryDirectory(prefix="reformer-jax-") as folder:
        if assumed:
            write_dataset(folder, _stand_ins(config))
            data = dataclasses.replace(data, graphs=folder, captions=folder, min_word_count=1)
        config = fit_to_devices(dataclasses.replace(config, data=data), placement.size)
        start = first_model(config).card if config.init_from else None
        for plan in plan_stages(config, open_sources(data, {}), _WholeBatches(placement.mesh), start, {}):
            if assumed and "captions" in plan.card.outputs:
                words = (*plan.card.words, *map(str, range(len(plan.card.words), _WORDS)))
                plan = dataclasses.replace(plan, card=plan.card.replace(words=words))
            yield _step(plan, assumed)
        if "captions" in plan.card.outputs:
            search = questions.Describe(plan.card, Decoding(), ("captions",))
            yield _question("beam search", plan, search, np.float32, bool)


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
            captions=["word " * (config.model.max_words or 16)] * config.data.captions_per_image,
            relations=[Relation(0, f"predicate {kind}", 1) for kind in range(_PREDICATES)],
        )


def _step(plan: StagePlan, assumed: bool) -> TracedStep:
    placement, inferred, ngrams = plan.placement, None, None
    if plan.infers_labels:
        labels = _question("labels", plan, LabelPairs(plan.inferred_labels)).traced.out_info
        rows = len(plan.source.train)
        inferred = jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(0), (rows, *x.shape[1:])), labels)
    if plan.name == "scst":
        ngrams = _assumed_table() if assumed else NgramTable.of(plan.source.corpus, plan.card)
    stage = STAGE_KINDS[plan.name](plan, inferred=inferred, constants=ngrams)
    largest = max(range(stage.order.steps_per_epoch), key=lambda step: math.prod(stage.order.batch(step)[1]))
    trainer = Trainer(stage)
    traced = trainer.jitted.trace(
        trainer.state_shapes,
        _shapes(stage.batches(largest), placement.by_image),
        _shapes(np.int32(1), placement.everywhere),
        (None, None),
        *_shapes((ngrams, np.uint32(0)), placement.everywhere),
        _shapes(np.zeros(placement.size, bool), placement.by_image),
    )
    return TracedStep(plan.name, traced, plan.settings.batch_size)


def _question(name: str, plan: StagePlan, question: Any, *by_region: type) -> TracedStep:
    """For a batch of evaluation, with seeds and an array of each type in `by_region`."""
    card, placement = plan.card, plan.placement
    images = round_up(evaluation.BATCH_SIZE, placement.size)
    shape = images, round_up(min(plan.source.train.region_counts.max(), card.max_regions), 4)
    regions = to_regions([], card, shape, card.config.use_features)
    rows = [regions], np.zeros(images, np.uint32), *(np.zeros(shape, kind) for kind in by_region)
    weights = jax.eval_shape(lambda own: flipped(own, placement.platform), Network.shapes(card))
    static = {"question": question, "cards": (card,), "dtype": plan.dtype, "placement": placement}
    placed = jax.tree.map(_shapes, weights, placement.of_state(weights))
    ask = questions.jitted(placement.platform)
    return TracedStep(name, ask.trace([placed], *_shapes(rows, placement.by_image), **static), images)


def _assumed_table() -> NgramTable:
    starts = np.zeros(1 << (2 * _NGRAMS).bit_length(), np.int32)
    return NgramTable(np.zeros((_NGRAMS, ORDERS + 1), np.int32), starts, documents=113_287, fullest_bucket=8)


def _shapes(arrays: PyTree, sharding: NamedSharding) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)
