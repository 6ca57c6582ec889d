"""`Piece`: what one file says about one image. Readers yield these, and `join` makes `Scene`s of them."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import arrays, json_stream, text
from reformer_jax.formats.parsing.report import UNNAMED_CLASSES, Report
from reformer_jax.runtime.files import local_path
from reformer_jax.scene import Phrase, Relation, Renaming, Scene

PathLike = str | os.PathLike[str]
# Open Images' class descriptions, as in /m/0bt9lr,Dog
CLASS_CODE = re.compile(r"""\s*"?(/[mg]/\w+)"?\s*[,;\t]\s*(?:"([^"]+)"|([^,;\t"]+))""", re.IGNORECASE)


@dataclasses.dataclass
class Piece:
    """Any part of a `Scene`, mostly with the same field names."""

    id: str | int
    place: str  # The file and line, for messages.
    size: tuple[float, float] | None = None  # Width and height.
    boxes: Float[np.ndarray, "regions 4"] | None = None
    relative: bool = False  # Whether `boxes` are fractions of the image rather than pixels.
    labels: Sequence[str] | None = None
    scores: Float[np.ndarray, " regions"] | None = None
    features: Float[np.ndarray, "regions feature"] | None = None
    features_file: Path | None = None  # An `.npy` that becomes `features` at the last moment.
    feature_source: str | None = None
    captions: Sequence[str] = ()
    phrases: Sequence[Sequence[Phrase]] | None = None
    linked: "Piece | None" = None  # The boxes that `phrases` count, which joining may reorder or leave out.
    relations: Sequence[Any] | None = None
    truth: "Piece | None" = None
    split: str | None = None
    caption: str | None = None
    caption_phrases: Sequence[Phrase] | None = None
    graph: Sequence[Relation] | None = None
    renamings: Sequence[Renaming] | None = None
    candidates: Sequence[tuple[str, float]] | None = None
    metrics: Mapping[str, float] | None = None
    unread: Sequence[str] = ()  # The headings of a record's other sentences, which may be the predictions.
    photo: Path | None = None  # What `size` was read from.
    file_name: str | None = None  # Of the photograph, beside an `id` that other entries refer to.
    alias: str | int | None = None  # A number, perhaps only a counter, beside an `id` that is a file name.
    vouched: bool = False  # The image counts as annotated even if nothing is here, as after a rejection.

    @classmethod
    def of(cls, scene: Scene, place: str) -> "Piece":
        """All of a scene. One that says nothing of regions leaves them to other files."""
        fields = {name: value for name, value in vars(scene).items() if name in cls.__annotations__}
        fields["truth"] = scene.truth and cls.of(scene.truth, place)
        piece = cls(place=place, size=(scene.width, scene.height), **fields)
        if scene.phrases is not None:
            true = scene.annotated
            piece.linked = cls(scene.id, place, (true.width, true.height), true.boxes)
        known = (scene.labels, scene.features, scene.relations, scene.truth)
        if not len(scene.boxes) and all(part is None for part in known):
            piece.boxes = None
        return piece

    def checked(self) -> "Piece":
        """Puts the piece through `Scene`'s checks, so that a fault is named where it was read."""
        width, height = self.size or (1, 1)
        arrays.check_box_count(self.box_count)
        boxes = np.zeros((self.box_count, 4)) if self.boxes is None else self.boxes
        names = ("id", "labels", "scores", "features", "captions", "relations", "split")
        scene = Scene(width=width, height=height, boxes=boxes, **{n: getattr(self, n) for n in names})
        vars(self).update({name: getattr(scene, name) for name in names})
        self.size = self.size and (scene.width, scene.height)
        self.boxes = None if self.boxes is None else scene.boxes
        return self

    @property
    def box_count(self) -> int:
        return next((len(part) for part in (self.boxes, self.labels, self.features) if part is not None), 0)

    @property
    def has_features(self) -> bool:
        return self.features is not None or self.features_file is not None

    @property
    def has_regions(self) -> bool:
        parts = (self.boxes, self.labels, self.relations)
        return self.has_features or any(part is not None for part in parts)


def number(value: Any, name: str) -> float:
    """A number that may have been written as text."""
    try:  # This runs for every coordinate, and `contextlib.suppress` costs several times the rest.
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"its {name} is {str(value)[:40]!r}. Give a plain number.")


def integer(value: Any, name: str) -> int:
    """A count or an index, which may have been written as text or with a point."""
    if not number(value, name).is_integer():
        raise UserError(f"its {name} is {value}. Give a whole number.")
    return int(float(value))


def size_in(fields: Any, width: str = "width", height: str = "height") -> tuple[float, float] | None:
    if width not in fields and height not in fields:
        return None
    for side in (width, height):
        if isinstance(fields[side], str) and re.fullmatch(r"[0-9]{1,2}\.[0-9]{3}", fields[side]):
            raise UserError(f"its {side} is {fields[side]}. Write thousands without a point.")
    return number(fields[width], width), number(fields[height], height)


class Context:
    """Shared by the readers of one run. `labels` is the user's file of class names, and `files` every input."""

    def __init__(self, report: Report, labels: PathLike | None = None, files: Iterable[object] = ()) -> None:
        self.report, self.files = report, [file for file in files if isinstance(file, Path)]
        self.labels = read_classes(local_path(labels)) if labels else {}
        self.categories: dict[int, str] = {}  # Of the COCO files read so far.
        self.images = 0  # How many the files without features mention, once those are read.
        self._names_in = functools.cache(_names_if_there)

    def class_names(self, path: Path, numbers: Iterable[int], *, coco: bool = False) -> list[str]:
        """The names of the classes that the file at `path` gives by number."""
        names = self.labels or (
            self.categories if coco else self._names_in(path.parent / "objects_vocab.txt")
        )
        if not names:
            self.report.note_once(UNNAMED_CLASSES, path)
            return [f"#{number}" for number in numbers]
        remedy = "Give the detector's own list with --labels."
        return [name_of(names, number, "class", remedy) for number in numbers]

    def companion(self, path: Path, pattern: str) -> Path:
        """The input whose name matches `pattern`, or else such a file beside `path`."""
        found = [file for file in self.files if file.match(pattern) and file != path]
        found.sort(key=lambda file: file.parent != path.parent)
        found = found or sorted(path.parent.glob(pattern))
        if not found:
            raise UserError(f"{path} needs {pattern.replace('*', '')}. Put it beside it, or name it too.")
        return found[0]


def _names_if_there(path: Path) -> dict[int, str]:
    if not path.is_file():
        return {}
    logging.getLogger(__name__).info("Class names come from %s.", path)
    return read_classes(path)


def name_of(names: Mapping[int, str], number: Any, kind: str, remedy: str = "Give the right names.") -> str:
    if (number := integer(number, kind)) not in names:
        raise UserError(f"it has the {kind} {number}, which is not among the {len(names)} named. {remedy}")
    return names[number]


def relations_in(triples: Iterable[Any], names: Mapping[int, str]) -> list[tuple[int, str, int]]:
    """Out of rows of subject, object and predicate, all as numbers."""
    return [(integer(s, "box"), name_of(names, p, "predicate"), integer(o, "box")) for s, o, p in triples]


def read_classes(path: Path) -> dict[Any, str]:
    """Class names by number or code: lines or a list counted from 0, a mapping, or COCO's categories."""
    names: dict[Any, str]
    if path.suffix.lower() in (".yaml", ".yml"):
        with Report().guard(str(path)):
            listed = text.read_yaml(path)["names"]
            names = (
                dict(enumerate(listed)) if isinstance(listed, list) else {int(n): listed[n] for n in listed}
            )
    elif text.start(path)[:1] not in ("[", "{"):
        lines = [line for _, line in text.filled_lines(path)]
        listed = [line.split(",")[0].strip().strip('"') for line in lines]
        names = {row[1].lower(): (row[2] or row[3]).strip() for row in map(CLASS_CODE.match, lines) if row}
        names = names or dict(enumerate(listed[1:] if listed[:1] == ["__background__"] else listed))
    else:
        names, report = {}, Report()
        for key, value, place in json_stream.items(path, lists=("images", "annotations", "categories")):
            with report.guard(place):
                if key == "categories" or (key == "" and isinstance(value, dict)):
                    names[int(value["id"])] = value["name"]
                elif key == "" or key.isdecimal():
                    names[int(key or len(names))] = value
    if not names or not all(isinstance(name, str) for name in names.values()):
        raise UserError(f"{path} holds no class names. Give one a line, a JSON list, or COCO instances.")
    return names
