"""A run's data sets, opened, checked, and rid of the training images that one of them holds out."""

import dataclasses
import functools
import hashlib
import inspect
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from reformer_jax.config import DataConfig
from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Dataset, Split
from reformer_jax.data.demo import demo_folders
from reformer_jax.data.mixture import Mixture, parse_mixture
from reformer_jax.errors import UserError
from reformer_jax.feature_source import same_features
from reformer_jax.formats.parsing import ids
from reformer_jax.inference.input_checks import check_features, check_inputs
from reformer_jax.metrics.graphs import triplets
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import FIRST_PREDICATE
from reformer_jax.runtime.caches import cached_arrays, digest
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)
_TELLING_WORDS = 20  # Two photographs hardly share captions that are this long together.
_MARKS = np.dtype([(name, np.int64) for name in ("key", "name", "layout", "labels", "captions")])


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """The data of one role, "graphs" or "captions": one set, or a mixture.

    Attributes:
        weights: How often an epoch shows each training image, on average.
    """

    role: str
    parts: tuple[Dataset, ...]
    weights: Float[np.ndarray, " images"]

    @classmethod
    def open(cls, role: str, text: str) -> "TrainingData":
        try:
            folders, weights = zip(*parse_mixture(text), strict=True)
            parts = tuple(map(Dataset, folders))
            sizes = [len(part.split("train")) for part in parts]
        except UserError as error:
            raise UserError(f"data.{role}: {error}") from None
        source = cls(role, parts, np.repeat(weights, sizes))
        mixed = source.dataset
        for folder, part, corpus in zip(folders, parts, source._corpora, strict=True):
            if not (corpus.predicates if role == "graphs" else corpus.words):
                lacking = "relations" if role == "graphs" else "captions"
                raise UserError(
                    f"data.{role}: the train split of {folder} has no {lacking}. Pack it with --{role}."
                )
            is_alike = same_features(part.feature_source, mixed.feature_source)
            if part.feature_dim and not (is_alike and part.feature_dim == mixed.feature_dim):
                raise UserError(
                    f"data.{role}: {folder} has {part.feature_dim}-number features from "
                    f"{part.feature_source!r}, and another set {mixed.feature_dim}-number ones from "
                    f"{mixed.feature_source!r}. Extract both alike, or pack one without features."
                )
        return source

    @functools.cached_property
    def dataset(self) -> Dataset:
        return self.parts[0] if len(self.parts) == 1 else Mixture(self.parts)

    @functools.cached_property
    def train(self) -> Split:
        return self.dataset.split("train")

    @functools.cached_property
    def corpus(self) -> Corpus:
        return self._corpora[0] if len(self.parts) == 1 else Corpus.of(self.train)

    @functools.cached_property
    def _corpora(self) -> list[Corpus]:
        return [Corpus.of(part.split("train")) for part in self.parts]

    @property
    def fingerprint(self) -> str:
        """Of the content and its weights."""
        content = self.dataset.fingerprint
        return content if (self.weights == 1).all() else digest([content, self.weights.tolist()])

    @property
    def has_features(self) -> bool:
        return self.dataset.feature_dim > 0 and bool(self.train.has_features.any())

    @property
    def has_unnamed_features(self) -> bool:
        return any(part.feature_dim and not part.feature_source for part in self.parts)

    @property
    def mixes_inputs(self) -> bool:
        """Whether some of its sets have features and others none."""
        return len({part.feature_dim for part in self.parts}) > 1

    @property
    def has_labels(self) -> bool:
        return bool(self.corpus.labels) and bool(self.train.has_labels.any())

    def draws(self, min_captions: int = 1) -> Float[np.ndarray, " images"]:
        """`weights`, with 0 for the images that lack this role's annotations."""
        usable = self.train.has_graph if self.role == "graphs" else self.corpus.caption_counts >= min_captions
        return np.where(usable, self.weights, 0)

    def unannotated(self, card: Card) -> Bool[np.ndarray, "images predicates"] | None:
        """In a mixture, the predicates that each image's own set never uses, and so cannot deny."""
        if len(self.parts) == 1:
            return None
        lacks = np.ones((len(self.parts), card.predicate_count), bool)
        for row, corpus in zip(lacks, self._corpora, strict=True):
            row[:FIRST_PREDICATE] = row[card.predicate_ids(corpus.predicates)] = False
        return np.repeat(lacks, [len(part.split("train")) for part in self.parts], axis=0)

    def predicate_frequencies(self, card: Card) -> tuple[float, ...]:
        """How often an epoch shows each of the card's predicates."""
        counts = np.zeros(card.predicate_count)
        ends = np.cumsum([len(part.split("train")) for part in self.parts])
        for corpus, weights in zip(self._corpora, np.split(self.weights, ends[:-1]), strict=True):
            np.add.at(counts, card.predicate_ids(corpus.predicates), corpus.predicate_counts * weights.mean())
        return tuple(counts[FIRST_PREDICATE:].round(3).tolist())

    def seen_by(self, card: Card) -> "TrainingData":
        """Without its features, unless the model reads them."""
        if not self.has_features or card.reads(self.dataset.feature_dim, self.dataset.feature_source):
            return self
        return dataclasses.replace(self, parts=tuple(part.without_features() for part in self.parts))

    def held_out(self, name: str) -> Split | None:
        """The first split of that name that has this role's annotations."""
        for split in (part.split(name) for part in self.parts if name in part.splits):
            if self._annotated(split).any():
                return split
        return None

    def check_features(self, card: Card, otherwise: str, must_be_named: bool = False) -> None:
        if self.has_features:
            dim, extractor = self.dataset.feature_dim, self.dataset.feature_source
            may_be_others = self.has_unnamed_features and card.feature_source and dim == card.feature_dim
            if must_be_named and may_be_others:
                raise UserError(
                    f"data.{self.role} does not name the extractor of its features, and the model reads those of "
                    f"{card.feature_source!r}. If they are such, pack them with that --feature-source. Or {otherwise}."
                )
            check_features(card, f"data.{self.role}", dim, extractor, otherwise)

    def check_held_out(self, name: str, card: Card) -> None:
        """Refuses a split on which the model could not be scored."""
        if (split := self.held_out(name)) is None:
            return
        inputs = np.stack([split.has_features, split.has_labels], axis=1)
        try:
            for scene in split.annotations() if self.role == "graphs" else ():
                triplets(scene.annotated)
            for kinds in np.unique(inputs[self._annotated(split) & (split.region_counts > 0)], axis=0):
                check_inputs(card, "an image", *kinds)
        except UserError as error:
            place = f"the {name} split of {split.dataset.path}"
            raise UserError(f"data.{self.role}: in {place}, {error}") from None

    def _annotated(self, split: Split) -> Bool[np.ndarray, " images"]:
        return split.has_graph if self.role == "graphs" else split.caption_counts > 0


Sources = Mapping[str, TrainingData]  # By role.


def open_sources(data: DataConfig, begun: Mapping[str, str | None]) -> Sources:
    """With no data named, the demo's generated scenes. `begun` has the fingerprints of a run that resumes."""
    folders = {role: folder for role in ("graphs", "captions") if (folder := getattr(data, role))}
    if not folders:
        if not data.generated:
            raise UserError(
                "This preset needs data. Add --config.data.captions=FOLDER, --config.data.graphs=FOLDER or "
                "both; docs/data.md shows how to pack them. The demo preset runs without."
            )
        folders = dict(zip(("graphs", "captions"), map(str, demo_folders()), strict=True))
    sources = {role: TrainingData.open(role, folder) for role, folder in folders.items()}
    every = [part for source in sources.values() for part in source.parts]
    return {
        role: _without_overlap(sources[role], every, data.overlap, begun.get(f"data.{role}"))
        for role in sources
    }


def _without_overlap(
    source: TrainingData, every: list[Dataset], overlap: str, begun: str | None
) -> TrainingData:
    found = [_held_out_too(source.role, part, every, trusts_ids=overlap != "ignore") for part in source.parts]
    remaining = np.where(np.hstack(found), 0, source.weights)
    clean, by_ids = (dataclasses.replace(source, weights=row) for row in remaining)
    chosen = source if overlap == "warn" else clean
    if begun:  # A run goes on with the images that it began with, whichever rule chose them.
        chosen = next((each for each in (clean, by_ids, source) if each.fingerprint == begun), chosen)
    if chosen.weights[clean.weights == 0].any():
        _logger.warning(
            "This run trains on that overlap, which inflates its scores. A new one leaves it out by default."
        )
    elif not clean.weights.all():
        _logger.warning("They are left out. If only their ids are alike, add --config.data.overlap=ignore.")
    return chosen


def _held_out_too(
    role: str, dataset: Dataset, every: Sequence[Dataset], trusts_ids: bool
) -> Bool[np.ndarray, "2 images"]:
    """Marks and reports the training images that some set holds out, under any id.

    A second row marks all that merely have the id of another set's.
    """
    train = dataset.split("train")
    found = np.zeros((2, len(train)), bool)
    for other in {other.fingerprint: other for other in every}.values():
        for split in (other.split(name) for name in other.splits if name != "train"):
            ours, theirs = _marks(train), _marks(split)
            same = _same_inputs(train, ours, split, theirs)
            if not _are_stock(ours["captions"]):
                same |= _shared(ours["captions"], theirs["captions"])
            if trusts_ids and other.fingerprint != dataset.fingerprint:  # Packing judged a set's own ids.
                same |= np.isin(ours["name"], theirs["name"])
                found[1] |= np.isin(ours["key"], theirs["key"])
            if same.any():
                _logger.warning(
                    f"data.{role}: {same.sum()} training images of {dataset.path}, such as "
                    f"{train[same.argmax()].id!r}, are also in the {split.name} split of {other.path}."
                )
            found[0] |= same
    return found


def _are_stock(captions: np.ndarray) -> bool:
    """Whether many images repeat another's captions, as those from templates do. Then captions identify none."""
    given = captions[captions != 0]
    return len(given) - len(np.unique(given)) > max(len(given) / 20, 5)


def _same_inputs(train: Split, ours: np.ndarray, split: Split, theirs: np.ndarray) -> np.ndarray:
    """Equal boxes, with equal features or else labels. Only images with equal boxes have their features read."""
    first, second = train.dataset, split.dataset
    is_alike = same_features(first.feature_source, second.feature_source)
    if not (is_alike and 0 < first.feature_dim == second.feature_dim):
        return _shared(ours["labels"], theirs["labels"])

    def features(split: Split, marks: np.ndarray, others: np.ndarray) -> Int[np.ndarray, " images"]:
        found = np.where(split.has_features, 0, marks["labels"])
        for image in np.flatnonzero(np.isin(marks["layout"], others["layout"]) & split.has_features):
            scene = split[image]
            found[image] = _mark(scene.boxes, scene.features) if len(scene.boxes) else 0
        return found

    return _shared(features(train, ours, theirs), features(split, theirs, ours))


def _shared(ours: np.ndarray, theirs: np.ndarray) -> Bool[np.ndarray, " images"]:
    """0 is no mark, and one that many training images have, such as a class's caption, names no photograph."""
    _, kinds, counts = np.unique(ours, return_inverse=True, return_counts=True)
    return np.isin(ours, theirs) & (ours != 0) & (counts[kinds] <= np.clip(len(ours) // 10, 2, 5))


def _marks(split: Split) -> np.ndarray:
    def read() -> dict[str, np.ndarray]:
        return {"marks": np.array([_marks_of(scene) for scene in split.annotations()], _MARKS)}

    key = [split.dataset.fingerprint, split.name, inspect.getsource(ids), inspect.getsource(_marks_of)]
    return cached_arrays("marks", key, read)["marks"]


def _marks_of(scene: Scene) -> tuple[int, ...]:
    key, layout = ids.image_key(scene.id), _mark(float(scene.width), float(scene.height), scene.boxes)
    # Many sets count their images from 0, so a small number names one only together with its shape.
    shape = round(scene.width / scene.height, 1) if key.isdecimal() and len(key) < 5 else None
    labels = _mark(layout, list(scene.labels)) if scene.labels else 0
    words = " ".join(sorted(caption.lower() for caption in scene.captions)).split()
    captions = _mark(words) if len(words) >= _TELLING_WORDS else _mark(layout, words) if words else 0
    return _mark(key), _mark(key, shape), layout, labels, captions


def _mark(*parts: object) -> int:
    pieces = (part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode() for part in parts)
    return int.from_bytes(hashlib.sha256(b"".join(pieces)).digest()[:7])
