"""Scene files: JSON Lines, one `Scene` a line. The format of users' own data and of predictions."""

import dataclasses
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import arrays, json_stream, text
from reformer_jax.formats.parsing.piece import Context, Piece
from reformer_jax.formats.parsing.report import Report
from reformer_jax.runtime import files, outputs
from reformer_jax.scene import Phrase, Scene

_Made = TypeVar("_Made")
KEYS = tuple(field.name for field in dataclasses.fields(Scene))
_REQUIRED = ("id", "width", "height")
_PASSED_OVER = {"class_scores", "photo_digest"}  # `extract` writes these, for users' own code and for itself.
_ID_IN_BROKEN_LINE = re.compile(r'"id"\s*:\s*"?([^",}]{1,200})')


def read_scenes(path: str | os.PathLike[str]) -> Iterator[Scene]:
    """The scenes of a file, in order, with their features."""
    report = Report()
    yield from (note_stray_boxes(scene, report) for scene in _read(files.local_path(path), report, _scene))
    report.log()


def read_pieces(path: Path, context: Context) -> Iterator[Piece]:
    """Features stay in their files until the scene is joined."""
    return _read(path, context.report, _piece, (*KEYS, "file_name"))


def _read(
    path: Path, report: Report, make: Callable[..., _Made], keys: tuple[str, ...] = KEYS
) -> Iterator[_Made]:
    unknown, inherited = set[str](), dict[str, Any]()
    for place, line in text.rows(path, report):
        named = _ID_IN_BROKEN_LINE.search(line)
        with report.guard(place, named and named[1]):
            fields = _fields(json_stream.parse(line), path.parent, inherited, others := set[str](), keys)
            for key in sorted(others - unknown):
                report.note("keys ignored, since scene files have no such key", f"{key!r} ({place})")
            unknown |= others
            made, inherited = make(dict(fields), place), {"renamings": fields.get("renamings")}
            yield made


def _scene(fields: dict[str, Any], place: str) -> Scene:
    if isinstance(fields.get("features"), Path):
        fields["features"] = arrays.load_npy(fields["features"])
    truth = fields.pop("truth", None)
    return check_boxes(Scene(**fields, truth=truth and _scene(truth, place)))


def _piece(fields: dict[str, Any], place: str) -> Piece:
    name, truth = fields.pop("file_name", None), fields.get("truth")
    true = truth and _piece(truth, place)  # Takes the truth's features out of its fields too.
    file = fields.pop("features") if isinstance(fields.get("features"), Path) else None
    piece = Piece.of(scene := _scene(fields, place), place)
    piece.truth, piece.features_file, piece.vouched = true, file, True
    if "boxes" in fields or file:
        piece.boxes = scene.boxes
    piece.file_name = name if isinstance(name, str) and name != piece.id else None
    return piece


def check_boxes(scene: Scene) -> Scene:
    """Refuses too many boxes, and boxes that can only be fractions of the image."""
    arrays.check_box_count(len(boxes := scene.boxes))
    if len(boxes) and min(scene.width, scene.height) >= 32 and boxes.max() <= 1 and (boxes % 1).any():
        problem = f"is {scene.width} x {scene.height}, but no box reaches past its first pixel"
        raise UserError(f"image {scene.id!r} {problem}. They look like fractions: multiply them by the size.")
    return scene


def note_stray_boxes(scene: Scene, report: Report) -> Scene:
    """True boxes often stray by a few pixels. Further out, they are likelier to be at another scale."""
    for part in filter(None, (scene, scene.truth)):
        if part.boxes_stray:
            reach = " x ".join(f"{side:g}" for side in part.boxes[:, 2:].max(axis=0))
            case = f"{scene.id} is {part.width} x {part.height}, and its boxes reach {reach}"
            report.note("images with boxes far outside them, perhaps at the scale of a larger copy", case)
    return scene


def _fields(
    value: Any, folder: Path, inherited: dict[str, Any], others: set[str], keys: tuple[str, ...] = KEYS
) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError('this is no scene. Write one a line, as in {"id": 1, "width": 640, "height": 480}.')
    given = {key.strip().lower(): item for key, item in value.items() if item is not None}
    others |= given.keys() - keys - _PASSED_OVER
    fields = inherited | {key: item for key, item in given.items() if key in keys}
    if missing := [key for key in _REQUIRED if key not in fields]:
        raise UserError(f"the scene has no {' or '.join(missing)}. Every scene needs id, width and height.")
    if isinstance(fields.get("features"), str):
        fields["features"] = folder / fields["features"].replace("\\", "/")
    if fields.get("renamings") == []:
        del fields["renamings"]
    if "truth" in fields:
        fields["truth"] = _fields(fields["truth"], folder, {key: fields[key] for key in _REQUIRED}, others)
        if "features" in fields["truth"] and "feature_source" in fields:
            fields["truth"].setdefault("feature_source", fields["feature_source"])
    return fields


def scene_to_json(scene: Scene) -> dict[str, Any]:
    """A scene as its line holds it, without features and `renamings`."""
    fields = {name: getattr(scene, name) for name in ("id", "split", "width", "height", "caption", "metrics")}
    fields["candidates"] = None if scene.candidates is None else list(map(list, scene.candidates))
    fields["boxes"] = [_shortest(box) for box in scene.boxes]
    fields["labels"] = None if scene.labels is None else list(scene.labels)
    fields["scores"] = None if scene.scores is None else _shortest(scene.scores)
    fields |= {"feature_source": scene.feature_source, "captions": list(scene.captions) or None}
    fields["phrases"] = None if scene.phrases is None else list(map(_listed, scene.phrases))
    fields["caption_phrases"] = None if scene.caption_phrases is None else _listed(scene.caption_phrases)
    for name, edges in (("graph", scene.graph), ("relations", scene.relations)):
        fields[name] = None if edges is None else [list(e[:3] if e.probability is None else e) for e in edges]
    if scene.truth is not None:
        truth = scene_to_json(scene.truth)
        fields["truth"] = {k: v for k, v in truth.items() if k not in _REQUIRED or v != fields[k]}
    return {key: value for key, value in fields.items() if value is not None}


def _listed(phrases: Iterable[Phrase]) -> list[list[Any]]:
    return [[start, end, list(boxes)] for start, end, boxes in phrases]


def _shortest(values: np.ndarray) -> list[float]:
    """0.99 rather than 0.9900000095367432: the fewest digits that give the same float32."""
    numbers = (float(str(value)) for value in values)
    return [int(number) if number.is_integer() else number for number in numbers]


def write_scenes(path: str | os.PathLike[str], scenes: Iterable[Scene]) -> None:
    """Writes a scene file, with any features in the folder `NAME.features` beside it.

    An earlier file of that name is replaced only once every scene is written. Its features stay, since a
    copy of it may name them.
    """
    with outputs.replacing(path) as written, open(written, "wb") as file:
        renamings = None
        for scene in scenes:
            fields = saved_fields(scene, path)
            if scene.renamings != renamings:  # The table is long, so it holds until a line has another.
                fields["renamings"] = (renamings := scene.renamings) or []
            file.write(as_line(fields))


def as_line(fields: dict[str, Any]) -> bytes:
    """With escapes where a file's name is not UTF-8."""
    return (json.dumps(fields, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def saved_fields(scene: Scene, path: str | os.PathLike[str]) -> dict[str, Any]:
    """A scene's line in the file at `path`, beside which this saves its features."""
    line = scene_to_json(scene)
    for part, fields in ((scene, line), (scene.truth, line.get("truth", {}))):
        if part is not None and part.features is not None:
            np.save(array := io.BytesIO(), part.features)
            fields["features"] = save_beside(path, array.getvalue(), ".npy")
    return line


def save_beside(path: str | os.PathLike[str], content: bytes, suffix: str) -> str:
    """Returns the name for a line. It comes from the content, so no other writer can change what a line means."""
    scenes = files.as_path(path)
    name = f"{scenes.name}.features/{hashlib.sha256(content).hexdigest()[:24]}{suffix}"
    files.write_whole(scenes.parent / name, content)
    return name
