"""Relation labels for the caption data, from the frozen first-stage model (ReFormer 3.5).

Each image keeps a fixed number of pairs: half are its best-scoring ones, and half are drawn from the
rest and weighted to stand for them.
"""

import dataclasses
import functools
import itertools
import logging
import math

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from etils import epath
from jax import Array, lax
from jax.experimental import multihost_utils
from jaxtyping import Bool, Float, Int, UInt32

from reformer_jax.config import InferredLabelsConfig
from reformer_jax.data.dataset import Split
from reformer_jax.data.pairs import PairTargets
from reformer_jax.data.regions import object_mask, round_up, to_regions
from reformer_jax.inference import evaluation, questions
from reformer_jax.inference.folder import Trained
from reformer_jax.inference.predictor import Predictor
from reformer_jax.model.inputs import BACKGROUND, FIRST_PREDICATE, UNKNOWN_LABEL
from reformer_jax.model.randomness import random_key
from reformer_jax.runtime import ahead, files, hosts
from reformer_jax.runtime.caches import digest
from reformer_jax.scene import Scene
from reformer_jax.training.planning import StagePlan

_logger = logging.getLogger(__name__)
_SOFT_CHOICES = 8  # The likeliest predicates that a soft label keeps.
_PREFIX = "inferred-labels-"


def stored_or_inferred(plan: StagePlan, teacher: Trained, workdir: epath.Path) -> PairTargets:
    """A row for each training image. The work folder keeps those of the latest teacher."""
    split, config = plan.source.train, plan.inferred_labels
    origin = digest([teacher.digest, split.dataset.fingerprint, plan.card.max_regions, vars(config)])
    path = workdir / f"{_PREFIX}{origin}.safetensors"
    stored = _read(path, len(split))
    if all(hosts.gather(stored is not None)) and stored is not None:
        return stored
    teacher = Trained(teacher.card.replace(max_regions=plan.card.max_regions), teacher.weights)
    # What a set without features taught, the teacher knows only without them.
    with_features = not (plan.graphs and plan.graphs.mixes_inputs)
    targets = _infer(plan.predictor(teacher), split, config, with_features)
    hosts.on_leader(_store, path, targets)
    return targets


def _store(path: epath.Path, targets: PairTargets) -> None:
    for other in files.children(path.parent):
        if other.name.startswith(_PREFIX):
            files.remove(other)
    files.write_whole(path, safetensors.numpy.save(targets._asdict()))


def _read(path: epath.Path, images: int) -> PairTargets | None:
    try:
        with files.reading(path):
            targets = PairTargets(**safetensors.numpy.load(path.read_bytes()))
    except (OSError, TypeError, safetensors.SafetensorError):
        return None
    return targets if len(targets.pairs) == images else None


def _infer(
    teacher: Predictor, split: Split, config: InferredLabelsConfig, with_features: bool
) -> PairTargets:
    card, placement = teacher.card, teacher.placement
    batch_size = round_up(evaluation.BATCH_SIZE, placement.size)
    rows = len(placement.local_rows(batch_size))
    with_features &= card.reads(split.dataset.feature_dim, split.dataset.feature_source)
    # The cost is the square of the regions, so the many images with few go by themselves.
    counts = np.minimum(split.region_counts, card.max_regions)
    order, widest = np.argsort(counts, kind="stable"), round_up(counts.max(), 4)
    narrow = min(round_up(math.ceil(math.sqrt(config.pairs)), 12), widest)
    unknown, boxes = 0, 0

    def start(number: int, batch: tuple[list[int], list[Scene]]) -> PairTargets:
        nonlocal unknown, boxes
        indices, scenes = batch
        largest = counts[order[number * batch_size : (number + 1) * batch_size]].max()
        shape = rows, narrow if largest <= narrow else widest
        regions = to_regions(scenes, card, shape, with_features)
        regions = regions._replace(mask=object_mask(scenes, card, shape))  # type: ignore[arg-type]
        unknown += int((regions.mask & (regions.labels == UNKNOWN_LABEL)).sum())
        boxes += int(regions.mask.sum())
        images = np.array(indices + [0] * (rows - len(indices)), np.uint32)
        return teacher.ask(LabelPairs(config), [regions], images)

    batches = evaluation.local_batches(split, order, batch_size, placement, "inferring labels")
    started = ahead.one_behind(itertools.starmap(start, enumerate(batches)))
    parts = [multihost_utils.process_allgather(labelled, tiled=True) for labelled in started]
    targets = jax.tree.map(lambda *arrays: np.concatenate(arrays)[np.argsort(order)], *parts)
    unknown, boxes = np.sum(hosts.gather([unknown, boxes]), axis=0)
    related = targets.weights.sum(where=targets.predicates != BACKGROUND, dtype=np.float64)
    related /= max(targets.weights.sum(dtype=np.float64), 1)
    _logger.info(
        f"Inferred relation labels for {len(split)} images: {related:.1%} of pairs are related, and "
        f"{unknown / max(boxes, 1):.1%} of boxes have a name that the model does not know."
    )
    return targets


@dataclasses.dataclass(frozen=True)
class LabelPairs:
    """The question that is put to the teacher. An image's seed decides its draw of pairs."""

    config: InferredLabelsConfig

    def __call__(self, readings: questions.Readings, seeds: UInt32[Array, " batch"]) -> PairTargets:
        ((network, encoded),) = readings
        probabilities = jax.nn.softmax(network.relation_head.all_pairs(encoded))
        of_image = functools.partial(_image_labels, self.config)
        return jax.vmap(of_image)(probabilities, encoded.regions.mask, seeds)


def _image_labels(
    config: InferredLabelsConfig,
    probabilities: Float[Array, "regions regions predicates"],
    mask: Bool[Array, " regions"],
    seed: UInt32[Array, ""],
) -> PairTargets:
    regions = len(mask)
    probabilities = probabilities.reshape(regions * regions, -1)
    is_pair = (mask[:, None] & mask & ~jnp.eye(regions, dtype=bool)).reshape(-1)
    related = jnp.where(is_pair, 1 - probabilities[:, BACKGROUND], -1)
    slots = min(config.pairs, regions * regions)
    best = lax.top_k(related, slots // 2)[1]
    is_rest = is_pair.at[best].set(False)
    # A pair has the same number at any padding, so that its draw does not depend on the batch.
    numbers = ((jnp.arange(regions)[:, None] << 16) + jnp.arange(regions)).ravel()
    draws = jax.vmap(jax.random.uniform)(jax.vmap(jax.random.fold_in, (None, 0))(random_key(seed), numbers))
    drawn = lax.top_k(jnp.where(is_rest, draws, -1), slots - len(best))[1]
    stands_for = jnp.maximum(is_rest.sum() / len(drawn), 1)
    chosen = jnp.concatenate([best, drawn])
    weights = jnp.concatenate([is_pair[best], is_rest[drawn] * stands_for])[:, None]

    predicates: Int[Array, "pairs choices"]
    if config.soft:
        shares, predicates = lax.top_k(probabilities[chosen], min(_SOFT_CHOICES, probabilities.shape[1]))
        weights *= shares / shares.sum(axis=1, keepdims=True)
    else:
        # An argmax would be background nearly everywhere, so as many pairs as the model expects to be
        # related get their best predicate.
        expected = jnp.clip(related.clip(min=0).sum().round(), 1, len(best))
        likeliest = FIRST_PREDICATE + probabilities[chosen, FIRST_PREDICATE:].argmax(axis=1)
        predicates = jnp.where(jnp.arange(slots) < expected, likeliest, BACKGROUND)[:, None]
    pairs = jnp.stack(jnp.divmod(chosen, regions), axis=1)
    return PairTargets(pairs.astype(jnp.int16), predicates.astype(jnp.uint16), weights.astype(jnp.float16))
