"""`Context`: what a reader needs beside its own file: a report, and the names behind class numbers."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reformer_jax.errors import UserError
from reformer_jax.formats import json_stream, text
from reformer_jax.formats.piece import integer
from reformer_jax.formats.report import Report

logger = logging.getLogger(__name__)

_BOTTOM_UP_NAMES = "objects_vocab.txt"


@dataclasses.dataclass
class Context:
    """Shared by the readers of one run."""

    report: Report
    labels: Path | None = None  # The file that names class numbers, if the user gave one.
    files: Sequence[Path] = ()  # Every input, among which a format looks for its companions.
    categories: dict[int, str] = dataclasses.field(default_factory=dict)  # Of the COCO files read so far.
    images: int = 0  # How many the files without features mention, once those are read. For progress bars.
    _names: dict[Path, Mapping[int, str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.labels:
            self._names[self.labels] = read_names(self.labels)

    def class_names(self, path: Path, numbers: Iterable[int], *, coco: bool = False) -> list[str]:
        """The names of the classes that the file at `path` gives by number."""
        source = self.labels or path.parent / _BOTTOM_UP_NAMES
        names: Mapping[int, str] = self.categories if coco and not self.labels else self._read(source)
        if not names:
            self.report.note_once("classes left as numbers, such as #7; name them with --labels", path)
            return [f"#{number}" for number in numbers]
        remedy = "Give the detector's own list with --labels."
        return [name_of(names, number, "class", remedy) for number in numbers]

    def _read(self, source: Path) -> Mapping[int, str]:
        if source not in self._names:
            self._names[source] = read_names(source) if source.is_file() else {}
            if self._names[source]:
                logger.info("Class names come from %s.", source)
        return self._names[source]

    def companion(self, path: Path, pattern: str) -> Path:
        """The input whose name matches `pattern`, or else such a file beside `path`."""
        found = [file for file in self.files if file.match(pattern) and file != path]
        found.sort(key=lambda file: file.parent != path.parent)
        found = found or sorted(path.parent.glob(pattern))
        if not found:
            raise UserError(f"{path} needs {pattern.replace('*', '')}. Put it beside it, or name it too.")
        return found[0]


def name_of(
    names: Mapping[int, str], number: Any, kind: str, remedy: str = "Give the matching names."
) -> str:
    """The name behind a number."""
    if (number := integer(number, kind)) not in names:
        raise UserError(f"it has the {kind} {number}, which is not among the {len(names)} named. {remedy}")
    return names[number]


def relations_in(triples: Iterable[Any], names: Mapping[int, str]) -> list[tuple[int, str, int]]:
    """Out of rows of subject, object and predicate, all as numbers."""
    return [(integer(s, "box"), name_of(names, p, "predicate"), integer(o, "box")) for s, o, p in triples]


def read_names(path: Path) -> dict[int, str]:
    """Class names by number: lines or a JSON list counted from 0, a JSON object, or COCO's categories."""
    if text.start(path)[:1] not in ("[", "{"):
        listed = [line.split(",")[0].strip().strip('"') for _, line in text.filled_lines(path)]
        names = dict(enumerate(listed[1:] if listed[:1] == ["__background__"] else listed))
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
