"""YOLO's labels: a text for each photograph, beside it or in the `labels` that matches its `images`."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import photos
from reformer_jax.formats.parsing import arrays, text
from reformer_jax.formats.parsing.ids import id_from_text, split_of_folders
from reformer_jax.formats.parsing.piece import Context, Piece, integer, name_of, number, read_classes
from reformer_jax.formats.parsing.report import UNNAMED_CLASSES

ROW = re.compile(r"\s*[0-9]+(\.0*)?([\s,]+-?[0-9.][-+0-9.e]*){4,}\s*", re.IGNORECASE)
_NAME_FILES = ("data.y*ml", "classes.txt", "*.names", "*.labels", "labels.txt", "*.yaml", "*.yml")
_AROUND_KIND = re.compile(r"(?is)(.*/)(?:images|labels)(/.*|$)")  # The last folder of such a name.
_INNER_FOLDER = re.compile(r"(?i)images|labels|obj(_\w+_data)?|(train|val|valid|validation|test)[0-9]*")


def is_settings(file: Path) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def is_in(folder: Path) -> bool:
    labels_first = sorted(_twins(folder), key=lambda top: str(top).lower(), reverse=True)
    files = (file for top in labels_first for file in photos.files_in(top))
    texts = (file for file in files if file.suffix.lower() == ".txt" and file.stat().st_size)
    return any(ROW.fullmatch(_start(file)) for file in itertools.islice(texts, 100))


def read(path: Path, context: Context) -> Iterator[Piece]:
    """A folder, or the `data.yaml` in one. A photograph without a text has no boxes, if its neighbours have one."""
    tops = _twins(path if path.is_dir() else path.parent)

    @functools.cache
    def classes(near: Path) -> tuple[dict[int, str], bool]:
        """Their names, and whether keypoints follow each box."""
        file = _names_file(tops, near) if path.is_dir() else path
        names = context.labels or (read_classes(file) if file else {})
        if not names:
            context.report.note_once(UNNAMED_CLASSES, path)
        return names, bool(file and is_settings(file) and "kpt_shape" in text.read_yaml(file))

    named = {file: file.relative_to(top) for top in tops for file in photos.files_in(top)}
    pictures = {_stem(file): file for file in named if photos.PHOTO_SUFFIX.search(file.name)}
    texts = {
        _stem(file): file
        for file in named
        if file.suffix.lower() == ".txt" and file.stem not in ("classes", "labels")
    }
    labelled = {stem.parent for stem in texts.keys() & pictures}
    for stem in sorted(texts.keys() | {stem for stem in pictures if stem.parent in labelled}):
        file, photo = texts.get(stem), pictures.get(stem)
        if file and not photo and (start := _start(file)) and not ROW.fullmatch(start):
            context.report.note("text files passed over, since they hold no boxes", file)
            continue
        name = named[photo] if photo else named[texts[stem]].with_suffix("")
        piece = Piece(id_from_text(name.as_posix()), str(file or photo), split=split_of_folders(name))
        rows = []
        for place, line in text.rows(file, context.report) if file else ():
            names, has_keypoints = classes(texts[stem].parent)
            with context.report.guard(place):
                kind, *values = line.replace(",", " ").split()
                label = name_of(names, kind, "class") if names else f"#{integer(kind, 'class')}"
                rows.append((label, *_box([number(value, "box") for value in values], has_keypoints)))
        with context.report.guard(piece.place, piece.id):
            piece.size, piece.relative = photos.photo_size(photo) if photo else None, True
            piece.labels, boxes, scores = zip(*rows, strict=True) if rows else ((), (), ())
            piece.boxes, piece.scores = np.array(boxes), np.array(scores) if any(scores) else None
            yield piece.checked()


def _box(values: list[float], has_keypoints: bool) -> tuple[tuple[float, ...], float | None]:
    """The corners and any confidence, out of a centre and a size, or out of a polygon."""
    visibilities = values[6::3]
    if has_keypoints or (len(visibilities) > 1 and len(values) % 3 and {2} <= {*visibilities} <= {0, 1, 2}):
        values = values[:4]
    if len(values) < 4:
        raise UserError("the line is cut off. Give a class, then the box's centre, width and height.")
    arrays.check_fractions(tuple(values))
    score = values.pop() if len(values) % 2 else None
    points = np.reshape(values, (-1, 2))
    if len(points) == 2:
        return (*points[0] - points[1] / 2, *points[0] + points[1] / 2), score
    return (*points.min(axis=0), *points.max(axis=0)), score


def _names_file(tops: set[Path], folder: Path) -> Path | None:
    """The nearest one. Above the folder that was named, it may be another data set's."""
    for file in (file for pattern in _NAME_FILES for file in sorted(folder.glob(pattern))):
        if not is_settings(file) or "names" in text.read_yaml(file):
            return file
    is_inner = not tops.isdisjoint(folder.parents) or _INNER_FOLDER.fullmatch(folder.name)
    return _names_file(tops, folder.parent) if is_inner else None


def _twins(folder: Path) -> set[Path]:
    """The folder, and its counterpart under images or labels."""
    twins = {folder.absolute()}
    if parts := _AROUND_KIND.fullmatch(folder.absolute().as_posix()):
        kinds = (each for each in Path(parts[1]).glob("*") if each.name.lower() in ("images", "labels"))
        twins |= {Path(f"{kind}{parts[2]}") for kind in kinds}
    return set(filter(Path.is_dir, twins))


def _stem(file: Path) -> Path:
    """What a photograph and its text have in common."""
    return Path(_AROUND_KIND.sub(r"\1labels\2", file.as_posix())).with_suffix("")


def _start(file: Path) -> str:
    with contextlib.suppress(UserError):
        return text.start(file)
    return "unreadable"
