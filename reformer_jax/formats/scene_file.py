"""Scene files: JSON Lines, one `Scene` a line. The format of users' own data and of predictions."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import arrays, json_stream, text
from reformer_jax.formats.report import Report
from reformer_jax.scene import Scene

KEYS = tuple(field.name for field in dataclasses.fields(Scene))
_REQUIRED = ("id", "width", "height")
_ID_IN_BROKEN_LINE = re.compile(r'"id"\s*:\s*"?([^",}]{1,200})')


def read_scenes(path: str | os.PathLike[str]) -> Iterator[Scene]:
    """The scenes of a file, in order, with their features."""
    report = Report()
    for place, fields in read_fields(Path(path), report):
        with report.guard(place, fields["id"]):
            scene = scene_from_fields(fields)
        yield scene
    report.log()


def read_fields(path: Path, report: Report) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's place and `Scene` fields. Features are still a path, and `truth` is such fields too."""
    unknown: set[str] = set()
    for number, line in text.filled_lines(path, report):
        place, named = f"{path}, line {number}", _ID_IN_BROKEN_LINE.search(line)
        with report.guard(place, named and named[1]):
            others: set[str] = set()
            fields = _fields(json_stream.parse(line), path.parent, {}, others)
            for key in sorted(others - unknown):
                report.note("keys ignored, since scene files have no such key", f"{key!r} ({place})")
            unknown |= others
            yield place, fields


def scene_from_fields(fields: dict[str, Any]) -> Scene:
    """Loads the features that `read_fields` left on disk."""
    fields = dict(fields)
    if isinstance(fields.get("features"), Path):
        fields["features"] = arrays.load_npy(fields["features"])
    if "truth" in fields:
        fields["truth"] = scene_from_fields(fields["truth"])
    scene = Scene(**fields)
    check_boxes(scene)
    return scene


def check_boxes(scene: Scene) -> None:
    """Refuses too many boxes, and boxes that can only be fractions of the image."""
    arrays.check_box_count(len(scene.boxes))
    boxes = scene.boxes
    if len(boxes) and min(scene.width, scene.height) >= 32 and boxes.max() <= 1 and (boxes % 1).any():
        raise UserError(
            f"image {scene.id!r} is {scene.width} x {scene.height}, but no box reaches past its first pixel. "
            "They look like fractions: multiply them by the width and the height."
        )


def _fields(value: Any, folder: Path, inherited: dict[str, Any], others: set[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(
            'this is not a scene. Write one a line, as in {"id": 1, "width": 640, "height": 480}.'
        )
    given = {key.strip().lower(): item for key, item in value.items() if item is not None}
    others |= given.keys() - KEYS
    fields = inherited | {key: item for key, item in given.items() if key in KEYS}
    if missing := [key for key in _REQUIRED if key not in fields]:
        raise UserError(f"the scene has no {' or '.join(missing)}. Every scene needs id, width and height.")
    if isinstance(fields.get("features"), str):
        fields["features"] = folder / fields["features"].replace("\\", "/")
    if "truth" in fields:
        fields["truth"] = _fields(fields["truth"], folder, {key: fields[key] for key in _REQUIRED}, others)
        if "features" in fields["truth"] and "feature_source" in fields:
            fields["truth"].setdefault("feature_source", fields["feature_source"])
    return fields


def scene_to_json(scene: Scene) -> dict[str, Any]:
    """A scene as its line holds it, without features."""
    fields: dict[str, Any] = {
        "id": scene.id,
        "split": scene.split,
        "width": scene.width,
        "height": scene.height,
        "caption": scene.caption,
        "boxes": [_shortest(box) for box in scene.boxes],
        "labels": None if scene.labels is None else list(scene.labels),
        "scores": None if scene.scores is None else _shortest(scene.scores),
        "feature_source": scene.feature_source,
        "captions": list(scene.captions) or None,
    }
    if scene.relations is not None:
        fields["relations"] = [
            list(edge[:3] if edge.probability is None else edge) for edge in scene.relations
        ]
    if scene.truth is not None:
        truth = scene_to_json(scene.truth)
        fields["truth"] = {k: v for k, v in truth.items() if k not in _REQUIRED or v != fields[k]}
    return {key: value for key, value in fields.items() if value is not None}


def _shortest(values: np.ndarray) -> list[float]:
    """0.99 rather than 0.9900000095367432: the fewest digits that give the same float32."""
    numbers = (float(str(value)) for value in values)
    return [int(number) if number.is_integer() else number for number in numbers]


def write_scenes(path: str | os.PathLike[str], scenes: Iterable[Scene]) -> None:
    """Writes a scene file, with any features in the folder `NAME.features` beside it.

    An earlier file of that name is replaced only once every scene is written.
    """
    path = Path(path)
    features = path.with_name(f"{path.name}.features")
    try:
        if path.exists() and (not path.is_file() or path.is_symlink()):  # Such as /dev/stdout.
            return _write(path, features, features.name, scenes)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged, staged_features = (p.with_name(f".{p.name}.partial") for p in (path, features))
        try:
            _write(staged, staged_features, features.name, scenes)
            if staged_features.exists():
                shutil.rmtree(features, ignore_errors=True)
                staged_features.rename(features)
            staged.replace(path)
        finally:
            shutil.rmtree(staged_features, ignore_errors=True)
            with contextlib.suppress(OSError):
                staged.unlink()
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Make room, or name another.") from error
    return None


def _write(path: Path, folder: Path, folder_name: str, scenes: Iterable[Scene]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for index, scene in enumerate(scenes):
            line = scene_to_json(scene)
            for part, fields, suffix in ((scene, line, ""), (scene.truth, line.get("truth", {}), "-truth")):
                if part is not None and part.features is not None:
                    folder.mkdir(exist_ok=True)
                    np.save(folder / f"{index:06}{suffix}.npy", part.features)
                    fields["features"] = f"{folder_name}/{index:06}{suffix}.npy"
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
