"""`Scene`: what is known or predicted about one image. Every part of the package hands these to the next."""

import dataclasses
import functools
import math
import numbers
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError

if TYPE_CHECKING:
    import networkx

Renaming = tuple[str, str, str]  # "label" or "predicate", a name's `name_key`, and the name that it gets.

_SPLITS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Relation(NamedTuple):
    """An edge of a scene graph. `subject` and `object` count boxes from 0; predictions have a probability."""

    subject: int
    predicate: str
    object: int
    probability: float | None = None


class Phrase(NamedTuple):
    """The words `caption[start:end]`, and the boxes that they name."""

    start: int
    end: int
    boxes: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scene:
    """An image's regions, with whichever of its labels, features, captions and relations are known.

    Lists are accepted for every array and tuple. A scene that exists is valid: anything else raises
    `UserError` on construction.

    Attributes:
        id: Any string or integer, kept as given.
        width: Of the image, in pixels, as is `height`.
        boxes: Pixel corners x1, y1, x2, y2. They may reach past the image.
        labels: A name for each box.
        scores: The detector's confidence in each box.
        features: A row for each box.
        feature_source: Names the extractor. Features of two extractors cannot be mixed.
        captions: Reference captions, as written.
        phrases: For each reference caption, its phrases that name boxes: those of `truth`, if there is one.
        relations: None when nobody looked for any; empty when there are none.
        truth: The true graph on boxes of its own, when `boxes` are detections.
        split: Such as "train", "val" or "test".
        caption: A predicted caption.
        caption_phrases: Its phrases that name boxes.
        graph: The few of a prediction's `relations` that are shown.
        candidates: Several predicted captions, best first, each with its log-probability.
        renamings: The name table of the model that predicted the relations, by which they are scored.
        metrics: A prediction's own scores against the references, times 100.
    """

    id: str | int
    width: float
    height: float
    boxes: Float[np.ndarray, "regions 4"] = dataclasses.field(default_factory=lambda: np.zeros((0, 4)))
    labels: Sequence[str] | None = None
    scores: Float[np.ndarray, " regions"] | None = None
    features: Float[np.ndarray, "regions feature"] | None = None
    feature_source: str | None = None
    captions: Sequence[str] = ()
    phrases: Sequence[Sequence[Phrase]] | None = None
    relations: Sequence[Relation] | None = None
    truth: "Scene | None" = None
    split: str | None = None
    caption: str | None = None
    caption_phrases: Sequence[Phrase] | None = None
    graph: Sequence[Relation] | None = None
    candidates: Sequence[tuple[str, float]] | None = None
    renamings: Sequence[Renaming] | None = None
    metrics: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        self._check_header()
        self._set("boxes", self._checked_boxes())
        self._set("captions", self._strings("captions", self.captions))
        if self.labels is not None:
            self._set("labels", self._strings("labels", self.labels))
        if self.scores is not None:
            self._set("scores", self._numbers("scores", self.scores, ndim=1))
        if self.features is not None:
            self._set("features", self._numbers("features", self.features, ndim=2))
        for name in ("labels", "scores", "features"):
            values = getattr(self, name)
            if values is not None and len(values) != len(self.boxes):
                self._refuse(f"has {len(self.boxes)} boxes but {len(values)} {name}. Give one for each box")
        for name in ("relations", "graph"):
            if not isinstance(relations := getattr(self, name), list | tuple | None):
                self._refuse("has relations that are not a list. Write [[subject, predicate, object], ...]")
            if relations is not None:
                self._set(name, tuple(map(self._checked_relation, relations)))
        self._check_phrases()
        self._check_results()

    def replace(self, **changes: Any) -> "Scene":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def annotated(self) -> "Scene":
        """The scene whose boxes the true relations and phrases refer to: `truth` if there is one, else this one."""
        return self.truth or self

    @property
    def boxes_stray(self) -> bool:
        """Whether a box ends more than a tenth of the image beyond it."""
        return bool((self.boxes[:, 2:] > 1.1 * np.array([self.width, self.height]) + 2).any())

    def to_networkx(self, min_probability: float = 0.0) -> "networkx.MultiDiGraph":
        """A node for each box, with its `box`, `label` and `score`, and an edge for each relation.

        An edge's key is its predicate, and it has `predicate` and `probability`. What is unknown is left out.
        """
        import networkx

        graph = networkx.MultiDiGraph(name=str(self.id))
        graph.add_nodes_from((number, {"box": tuple(box)}) for number, box in enumerate(self.boxes.tolist()))
        networkx.set_node_attributes(graph, dict(enumerate(self.labels or ())), "label")
        if self.scores is not None:
            networkx.set_node_attributes(graph, dict(enumerate(self.scores.tolist())), "score")
        for subject, predicate, target, probability in self.relations or ():
            if probability is None:
                graph.add_edge(subject, target, predicate, predicate=predicate)
            elif probability >= min_probability:
                graph.add_edge(subject, target, predicate, predicate=predicate, probability=probability)
        return graph

    def to_dot(self, min_probability: float = 0.0) -> str:
        """The same graph in Graphviz's language, without the boxes that are in no relation."""
        import graphviz

        graph, dot = self.to_networkx(min_probability), graphviz.Digraph()
        for number, label in graph.nodes(data="label", default="box"):
            if graph.degree(number):
                dot.node(str(number), graphviz.escape(label))
        for subject, target, predicate in graph.edges(keys=True):
            dot.edge(str(subject), str(target), graphviz.escape(predicate))
        return dot.source

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _refuse(self, problem: str) -> NoReturn:
        raise UserError(f"image {self.id!r} {problem}.")

    def _check_header(self) -> None:
        # Spreadsheets and pandas save 7 as 7.0. From 2**53 on, a float has lost digits.
        whole = isinstance(self.id, float | np.floating) and self.id % 1 == 0 and abs(self.id) < 2**53
        if whole or _is_integer(self.id):
            self._set("id", int(self.id))
        elif not isinstance(self.id, str) or not self.id:
            self._refuse("has an unusable id. Give a non-empty string or an integer")
        for name in ("width", "height"):
            size = getattr(self, name)
            if not _is_number(size) or not 0 < size < 2**31:
                self._refuse(f"has {name} {size!r}. Give the image's size in pixels")
            self._set(name, int(size) if size == int(size) else float(size))
        for name in ("feature_source", "split", "caption"):
            if not isinstance(getattr(self, name), str | None):
                self._refuse(f"has {name} {getattr(self, name)!r}. Give a string")
        if self.truth is not None and (not isinstance(self.truth, Scene) or self.truth.truth is not None):
            self._refuse("has a truth that is not a plain scene. Give its boxes, labels and relations")

    def _check_phrases(self) -> None:
        if self.phrases is not None:
            if not isinstance(self.phrases, list | tuple) or len(self.phrases) != len(self.captions):
                self._refuse(f"has {len(self.captions)} captions. Give a list of phrases for each")
            checked = functools.partial(self._checked_phrases, len(self.annotated.boxes))
            self._set("phrases", tuple(map(checked, self.captions, self.phrases)))
        if (own := self.caption_phrases) is not None:
            self._set("caption_phrases", self._checked_phrases(len(self.boxes), self.caption or "", own))

    def _checked_phrases(self, box_count: int, caption: str, phrases: Any) -> tuple[Phrase, ...]:
        if not isinstance(phrases, list | tuple) or not all(map(_is_phrase, phrases)):
            self._refuse(f"has the phrases {phrases!r}. Write [[start, end, [boxes]], ...] for each caption")
        for start, end, boxes in phrases:
            if not 0 <= start < end <= len(caption):
                self._refuse(f"has a phrase from {start} to {end} in {caption!r}. Count its letters from 0")
            if not all(0 <= box < box_count for box in boxes):
                self._refuse(
                    f"links {caption[start:end]!r} to a box that is not there. Count its {box_count} boxes from 0"
                )
        return tuple(Phrase(int(start), int(end), tuple(map(int, boxes))) for start, end, boxes in phrases)

    def _check_results(self) -> None:
        if self.candidates is not None:
            if not isinstance(self.candidates, list | tuple) or not all(map(_is_candidate, self.candidates)):
                self._refuse(f"has the candidates {self.candidates!r}. Write [[text, log-probability], ...]")
            self._set("candidates", tuple((text, float(score)) for text, score in self.candidates))
        if self.renamings is not None:
            if not isinstance(self.renamings, list | tuple) or not all(map(_is_renaming, self.renamings)):
                self._refuse("has renamings that are not a list of [kind, from, to]. Mend or remove them")
            self._set("renamings", tuple(map(tuple, self.renamings)))
        if self.metrics is not None:
            if not isinstance(self.metrics, Mapping) or not all(map(_is_number, self.metrics.values())):
                self._refuse(f'has the metrics {self.metrics!r}. Write them as in {{"CIDEr-D": 101.9}}')
            self._set("metrics", {name: float(value) for name, value in self.metrics.items()})

    def _strings(self, name: str, values: Any) -> tuple[str, ...]:
        if not isinstance(values, list | tuple | np.ndarray) or not all(isinstance(v, str) for v in values):
            self._refuse(f'has {name} that are not a list of strings. Write them as in ["...", "..."]')
        return tuple(map(str, values))

    def _numbers(self, name: str, values: Any, ndim: int) -> Float[np.ndarray, "regions ..."]:
        try:
            array = np.asarray(values)
        except ValueError:
            self._refuse(f"has {name} with rows of different lengths. Give each box the same count")
        if array.shape == (0,):
            array = array.reshape((0,) * ndim)
        if array.dtype.kind not in "fiu" or array.ndim != ndim:
            each = "one" if ndim == 1 else "a row"
            self._refuse(f"has {name} that are not numbers. Give {each} for each box")
        if not (name == "features" and array.dtype == np.float16):
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            row = np.argwhere(~np.isfinite(array))[0, 0]
            self._refuse(f"has NaN or infinity in its {name}, at box {row}. Mend or remove that box")
        return array

    def _checked_boxes(self) -> Float[np.ndarray, "regions 4"]:
        if isinstance(self.boxes, np.ndarray) and self.boxes.shape == (0, 4):  # As each caption's row has.
            return np.zeros((0, 4), np.float32)
        boxes = self._numbers("boxes", self.boxes, ndim=2)
        if len(boxes) == 0:
            return boxes.reshape(0, 4)
        if boxes.shape[1] != 4:
            self._refuse(f"has boxes of {boxes.shape[1]} numbers. Give pixel corners x1, y1, x2, y2")
        inverted = (boxes[:, 2:] < boxes[:, :2]).any(axis=1)
        if inverted.any():
            row = inverted.argmax()
            self._refuse(
                f"has box {row} = {boxes[row].tolist()}, which ends before it starts. "
                "Give pixel corners x1, y1, x2, y2, not a width and height"
            )
        return boxes

    def _checked_relation(self, relation: Any) -> Relation:
        if not isinstance(relation, list | tuple) or len(relation) not in (3, 4):
            self._refuse(f"has the relation {relation!r}. Write [subject, predicate, object]")
        subject, predicate, target, probability = Relation(*relation)
        if not isinstance(predicate, str) or not predicate:
            self._refuse(f"has the relation {list(relation)}. Give the predicate's name in the middle")
        if not all(_is_integer(box) and 0 <= box < len(self.boxes) for box in (subject, target)):
            self._refuse(
                f"has the relation {list(relation[:3])} to a box that is not there. "
                f"Count its {len(self.boxes)} boxes from 0"
            )
        if probability is not None and not (_is_number(probability) and 0 <= probability < math.inf):
            self._refuse(f"has the relation {list(relation)}. Give a probability as its fourth item")
        return Relation(int(subject), predicate, int(target), probability and float(probability))


@functools.lru_cache(maxsize=2**14)
def name_key(name: str) -> str:
    """What labels and predicates are compared by: "Traffic_light" is "traffic light"."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())


def split_name(spelling: str) -> str:
    """Gives "train", "val" or "test" for their other spellings, and any other name as it is."""
    return _SPLITS.get(spelling.strip().lower(), spelling)


def names_a_split(word: str) -> bool:
    """Whether it is any spelling of "train", "val" or "test"."""
    return split_name(word) in _SPLITS.values()


def _is_candidate(pair: object) -> bool:
    match pair:
        case (str(), score):
            return _is_number(score)
    return False


def _is_renaming(row: object) -> bool:
    return isinstance(row, list | tuple) and [*map(type, row)] == [str] * 3


def _is_phrase(phrase: object) -> bool:
    match phrase:
        case (start, end, (*boxes,)):
            return all(map(_is_integer, (start, end, *boxes)))
    return False


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
