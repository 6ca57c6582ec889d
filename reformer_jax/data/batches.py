"""Training batches: pure functions of the step, so that any thread can make any of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from reformer_jax.config import DataConfig
from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Split
from reformer_jax.data.feature_table import FeatureTable
from reformer_jax.data.layout import MAX_CAPTIONS
from reformer_jax.data.order import Order
from reformer_jax.data.pairs import PairTargets, matched_boxes, predicate_weights, true_labels, true_pairs
from reformer_jax.data.regions import kept_boxes, to_regions
from reformer_jax.errors import UserError
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import END, NO_LABEL, UNKNOWN_LABEL, UNKNOWN_WORD, PackedCaptions, Regions
from reformer_jax.scene import Scene

_STEERED = 0.25  # The share of captions that are told what to be about.
_TOLD = 0.6  # The share of such a caption's phrases whose boxes it is told.


class LinkTargets(NamedTuple):
    """By token, as `Links` are. `about` marks the regions that steer the token's caption."""

    lengths: Int[Array | np.ndarray, "batch tokens"]
    boxes: Bool[Array | np.ndarray, "batch tokens regions"]
    about: Bool[Array | np.ndarray, "batch tokens regions"]


class Batch(NamedTuple):
    """Regions, and whichever targets the stage has for them."""

    regions: Regions
    captions: PackedCaptions | None = None
    references: Int[Array, "batch references max_words"] | None = None  # -1 in padding
    pairs: PairTargets | None = None
    labels: Int[Array, "batch regions"] | None = None  # NO_LABEL where there is nothing to learn
    unannotated: Bool[Array, "batch predicates"] | None = None  # What the image's data set never looked for.
    seeds: UInt32[Array, " batch"] | None = None  # For sampling, so that it is the same in any microbatch.
    links: LinkTargets | None = None


class _Batches:
    order: Order

    def __init__(self, split: Split, card: Card, data: DataConfig, seed: Sequence[int]) -> None:
        self._split, self._card, self._data, self._seed = split, card, data, seed
        self._region_counts = np.minimum(split.region_counts, card.max_regions)
        self._with_features = card.reads(split.dataset.feature_dim, split.dataset.feature_source)
        self.table = FeatureTable(split) if data.on_devices and self._with_features else None

    def _read(
        self, images: Int[np.ndarray, " images"], shape: tuple[int, int], regions_only: bool = False
    ) -> tuple[list[Scene], Regions]:
        scenes = self.table.read(images) if self.table else self._split.read(images, regions_only)
        return scenes, to_regions(scenes, self._card, shape, self._with_features, numbered=bool(self.table))

    def _randoms(self, step: int, rows: Int[np.ndarray, " rows"]) -> list[np.random.Generator]:
        """One for each row of the global batch, so that no draw depends on the number of hosts."""
        return [np.random.default_rng([*self._seed, step, row + 1]) for row in rows.tolist()]

    def _hide_inputs(
        self, regions: Regions, scenes: Sequence[Scene], randoms: list[np.random.Generator]
    ) -> None:
        """Teaches the model to do with features or labels alone, and trains the unknown label."""
        labels, features = np.asarray(regions.labels), regions.features
        for row, (scene, random) in enumerate(zip(scenes, randoms, strict=True)):
            if scene.labels is None or not self._card.config.use_labels:
                continue
            draws = random.random(1 + labels.shape[1])
            labels[row, draws[1:] < self._data.unknown_labels] = UNKNOWN_LABEL
            if features is not None and scene.features is not None:
                if draws[0] < self._data.hide_labels:
                    labels[row] = NO_LABEL
                elif draws[0] >= 1 - self._data.hide_features:
                    np.asarray(features)[row] = 0


class GraphBatches(_Batches):
    """Images with true graphs. Detections are matched to the true boxes."""

    def __init__(
        self,
        split: Split,
        card: Card,
        data: DataConfig,
        batch_size: int,
        buckets: int,
        seed: Sequence[int],
        draws: Float[np.ndarray, " images"],
        unannotated: Bool[np.ndarray, "images predicates"] | None = None,
    ) -> None:
        super().__init__(split, card, data, seed)
        images, self._unannotated = np.flatnonzero(draws), unannotated
        self._predicate_weights = predicate_weights(card, data)
        self.order = Order(images, [self._region_counts[images]], batch_size, buckets, seed, draws[images])

    def __call__(self, step: int, rows: Int[np.ndarray, " rows"]) -> Batch:
        """Rows past the batch's size are left empty."""
        images, (width,) = self.order.batch(step)
        filled = rows[rows < len(images)]
        scenes, regions = self._read(images[filled], (len(rows), width))
        randoms = self._randoms(step, filled)
        self._hide_inputs(regions, scenes, randoms)

        shape = len(rows), min(self._data.pairs_per_image, width * width)
        ends, predicates = np.zeros((*shape, 2), np.int32), np.zeros((*shape, 1), np.int32)
        weights = np.zeros((*shape, 1), np.float32)
        labels = np.full((len(rows), width), NO_LABEL, np.int32)
        for row, (scene, random) in enumerate(zip(scenes, randoms, strict=True)):
            matched = matched_boxes(scene, kept_boxes(scene, self._card.max_regions))
            listed = true_pairs(scene, matched, self._card, shape[1], random)
            ends[row], predicates[row], weights[row] = listed
            if scene.features is not None and (regions.labels[row] == NO_LABEL).all():
                labels[row, : len(matched)] = true_labels(scene, matched, self._card)
            if self._data.box_jitter:
                boxes = np.asarray(regions.boxes)
                boxes[row] = _jittered(boxes[row], self._data.box_jitter, random)
        pairs = PairTargets(ends, predicates, weights * self._predicate_weights[predicates])
        batch = Batch(regions, pairs=pairs, labels=labels if self._with_features else None)  # type: ignore[arg-type]
        if self._unannotated is None:
            return batch
        return batch._replace(unannotated=self._unannotated[images[rows % len(images)]])  # type: ignore[arg-type]


def _jittered(
    boxes: Float[np.ndarray, "regions 4"], deviation: float, random: np.random.Generator
) -> Float[np.ndarray, "regions 4"]:
    """Stretches and shifts the whole layout, which leaves its relations true."""
    scale, shift = np.tile(random.normal(0, deviation, (2, 2)), 2)
    return (boxes - 0.5) * np.exp(scale) + 0.5 + shift / 2


class CaptionBatches(_Batches):
    """Images with captions: packed for cross-entropy, or `as_references` for the reward."""

    def __init__(
        self,
        split: Split,
        corpus: Corpus,
        card: Card,
        data: DataConfig,
        batch_size: int,
        seed: Sequence[int],
        inferred: PairTargets | None,
        as_references: bool,
        draws: Float[np.ndarray, " images"],
    ) -> None:
        super().__init__(split, card, data, seed)
        self._corpus, self._inferred, self._as_references = corpus, inferred, as_references
        self._ids = corpus.model_ids(card)
        self._known_ids = np.where(self._ids < card.word_count, self._ids, UNKNOWN_WORD)
        self._linked_tokens = corpus.links[:, 0].copy()
        self._most_references = int(corpus.caption_counts.max())
        if as_references and self._most_references > MAX_CAPTIONS:  # Every image is padded to that many.
            raise UserError(
                f"Image {split[int(corpus.caption_counts.argmax())].id!r} has {self._most_references:,} captions, "
                f"and self-critical training takes {MAX_CAPTIONS}. Pack it with fewer, or set scst.steps to 0."
            )
        images = np.flatnonzero(draws)
        sizes = [self._region_counts[images]]
        if not as_references:
            sizes.append(corpus.row_lengths(card.config.max_words, data.captions_per_image)[images])
        self.order = Order(images, sizes, batch_size, data.buckets, seed, draws[images])

    def __call__(self, step: int, rows: Int[np.ndarray, " rows"]) -> Batch:
        images, shape = self.order.batch(step)
        images = images[rows]
        scenes, regions = self._read(images, (len(rows), shape[0]), regions_only=True)
        batch = Batch(regions)
        if self._inferred is not None:
            slots = shape[0] * shape[0]
            batch = batch._replace(pairs=PairTargets(*(array[images, :slots] for array in self._inferred)))
        randoms = self._randoms(step, rows)
        if self._as_references:
            seeds = np.array([random.integers(2**32) for random in randoms], np.uint32)
            return batch._replace(references=self._references(images), seeds=seeds)  # type: ignore[arg-type]
        self._hide_inputs(batch.regions, scenes, randoms)
        captions, read = self._packed(images, shape[1], randoms)
        if "phrases" in self._card.outputs and len(self._corpus.links):
            batch = batch._replace(links=self._links(scenes, captions, read, shape[0], randoms))
        return batch._replace(captions=captions)

    def _links(
        self,
        scenes: Sequence[Scene],
        captions: PackedCaptions,
        read: Int[np.ndarray, "rows tokens"],
        width: int,
        randoms: list[np.random.Generator],
    ) -> LinkTargets:
        lengths, links = np.where(read < 0, 0, self._corpus.phrase_lengths[read]), self._corpus.links
        boxes = np.zeros((*read.shape, width), bool)
        for row, slot in zip(*lengths.nonzero(), strict=True):
            first, last = self._linked_tokens.searchsorted([read[row, slot], read[row, slot] + 1])
            named = links[first:last, 1]
            if len(scenes[row].boxes) > self._card.max_regions:
                named = np.flatnonzero(np.isin(kept_boxes(scenes[row], self._card.max_regions), named))
            boxes[row, slot, named] = True
        draws = np.stack([random.random((2, read.shape[1])) for random in randoms])
        starts = np.arange(read.shape[1]) - np.asarray(captions.positions).clip(0)
        is_told = (np.take_along_axis(draws[:, 0], starts, axis=1) < _STEERED) & (draws[:, 1] < _TOLD)
        about = (starts[..., None] == starts[:, None]).astype(np.float32) @ (boxes & is_told[..., None])
        return LinkTargets(lengths.astype(np.int32), boxes, about > 0)

    def _packed(
        self, images: np.ndarray, width: int, randoms: list[np.random.Generator]
    ) -> tuple[PackedCaptions, Int[np.ndarray, "rows tokens"]]:
        """The captions, and the corpus's token that each slot reads, or -1.

        In whole-batch operations, since a loop in Python would keep the loader's other threads waiting.
        """
        corpus, limit = self._corpus, self._data.captions_per_image
        firsts = corpus.image_starts[images]
        counts = corpus.image_starts[images + 1] - firsts
        places = np.tile(np.arange(min(limit, self._most_references)), (len(images), 1))
        for crowded in np.flatnonzero(counts > limit):
            places[crowded] = randoms[crowded].permutation(counts[crowded])[:limit]
        is_given = places < counts[:, None]
        chosen = np.where(is_given, firsts[:, None] + places, 0)
        starts = corpus.caption_starts[chosen]
        word_counts = np.minimum(corpus.caption_starts[chosen + 1] - starts, self._card.config.max_words)
        lengths = np.where(is_given, word_counts + 1, 0)
        row, place, position = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[..., None])
        slot = (lengths.cumsum(axis=1) - lengths)[row, place] + position
        is_word = position < word_counts[row, place]
        packed: Any = PackedCaptions.of([()] * len(images), width)
        packed.positions[row, slot] = position
        sources = (starts[row, place] + position)[is_word]
        packed.targets[row[is_word], slot[is_word]] = self._known_ids[corpus.tokens[sources]]
        read = np.full(packed.targets.shape, -1)
        read[row[is_word], slot[is_word] + 1] = sources
        return packed, read

    def _references(self, images: np.ndarray) -> Int[np.ndarray, "rows references max_words"]:
        """Each with its END, unless it fills the row: the same form that a sampled caption has."""
        max_words = self._card.config.max_words
        references = np.full((len(images), self._most_references, max_words), -1, np.int32)
        for row, image in enumerate(images.tolist()):
            for place, caption in enumerate(self._corpus.captions(image)):
                tokens = np.append(self._ids[caption], END)[:max_words]
                references[row, place, : len(tokens)] = tokens
        return references
