"""Scene files: JSON Lines, one `Scene` a line. The format of users' own data and of predictions."""

import dataclasses
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax import outputs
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
        note_stray_boxes(scene, report)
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


def note_stray_boxes(scene: Scene, report: Report) -> None:
    """True boxes often stray by a few pixels. Further out, they are likelier to be at another scale."""
    for part in filter(None, (scene, scene.truth)):
        if part.boxes_stray:
            reach = " x ".join(f"{side:g}" for side in part.boxes[:, 2:].max(axis=0))
            case = f"{scene.id} is {part.width} x {part.height}, and its boxes reach {reach}"
            report.note("images with boxes far outside them, perhaps at the scale of a larger copy", case)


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
    with outputs.replacing(path) as written:
        staged = written.with_name(features.name)
        _write(written, staged, scenes)
        if staged != features and staged.exists():
            shutil.rmtree(features, ignore_errors=True)
            shutil.move(staged, features)


def _write(path: Path, folder: Path, scenes: Iterable[Scene]) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for index, scene in enumerate(scenes):
            line = scene_to_json(scene)
            for part, fields, suffix in ((scene, line, ""), (scene.truth, line.get("truth", {}), "-truth")):
                if part is not None and part.features is not None:
                    folder.mkdir(exist_ok=True)
                    np.save(folder / f"{index:06}{suffix}.npy", part.features)
                    fields["features"] = f"{folder.name}/{index:06}{suffix}.npy"
            file.write(json.dumps(line, ensure_ascii=False) + "\n")
