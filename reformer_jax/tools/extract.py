"""A whole collection of photographs into a scene file: in shards, resumably, and past damaged files."""

import contextlib
import io
import json
import logging
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.boxes import VIEW_LABEL, is_view
from reformer_jax.detector.bottom_up import ClassifiedScene
from reformer_jax.detector.pipeline import Detector
from reformer_jax.errors import UserError
from reformer_jax.feature_source import BottomUpRecipe
from reformer_jax.formats import scene_file
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.runtime import files, outputs, streams
from reformer_jax.scene import Scene

_REMEDY = "Name another file with --out, or delete this one to start again"
_KEPT = ("id", "width", "height", "boxes", "labels", "scores", "feature_source")
_HEADS = ("class_scores", "attribute_scores", "refined_boxes")

logger = logging.getLogger(__name__)


def extract(
    detector: Detector,
    photos: Sequence[Path],
    out: str | os.PathLike[str],
    *,
    boxes: Iterable[Scene] | None = None,
    shard: tuple[int, int] = (0, 1),
    batch_size: int | None = None,
) -> list[UserError]:
    """Adds to `out` the photographs that it lacks, and returns the errors of those that had to be skipped.

    Args:
        boxes: Scenes whose boxes get features, in place of detections. They are matched to photographs by id.
        shard: This run's index, and the count of runs. A file's name alone decides which takes it.
    """
    _refuse_equal_names(photos)
    given = {} if boxes is None else _match(photos, boxes)
    ids = {photo: photo.name for photo in photos} if boxes is None else {p: s.id for p, s in given.items()}
    index, count = shard
    mine = [photo for photo in ids if zlib.crc32(ascii(image_key(photo.name)).encode()) % count == index]
    errors: list[UserError] = []
    out = files.local_path(outputs.check(out))
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a file. Give --out a name such as scenes.jsonl.")

    with outputs.claimed(out), contextlib.ExitStack() as stack:
        finished = {scene.id: scene for scene in _resume(out, detector.feature_source)}
        # An earlier run may have called 7.jpg image 7.
        renamed = {image_key(i): finished[i] for i in finished.keys() - set(ids.values())}
        for photo in mine:
            earlier = finished.get(ids[photo]) or renamed.get(image_key(photo.name))
            if earlier and not _has_boxes_of(earlier, given.get(photo)):
                raise UserError(f"{out} has image {earlier.id!r} with other boxes. Name another file.")
        todo = [photo for photo in mine if ids[photo] not in finished]
        done = len(mine) - len(todo)
        if finished:
            logger.info("%s has %d images already, %d of them named here.", out, len(finished), done)
        file = stack.enter_context(out.open("ab"))
        progress = stack.enter_context(streams.progress(None, "extracting", "photos", len(mine), done=done))

        def skip(error: UserError) -> None:
            errors.append(error)
            logger.warning("Skipped: %s", error)
            progress.update()

        if boxes is None:
            scenes = detector.detect(todo, on_error=skip, batch_size=batch_size)
        else:
            scenes = detector.pool(((p, given[p]) for p in todo), on_error=skip, batch_size=batch_size)
        for scene in scenes:
            file.write(scene_file.as_line(_saved_fields(scene, out, with_heads=boxes is not None)))
            file.flush()
            progress.update()

    logger.info("Wrote %d images to %s and skipped %d.", len(todo) - len(errors), out, len(errors))
    return errors


def _saved_fields(scene: Scene, out: Path, with_heads: bool) -> dict[str, Any]:
    line = scene_file.saved_fields(scene, out)
    for part, fields in ((scene, line), (scene.truth, line.get("truth", {}))):
        if with_heads and isinstance(part, ClassifiedScene):
            np.savez(heads := io.BytesIO(), **{name: getattr(part, name) for name in _HEADS})
            fields["class_scores"] = scene_file.save_beside(out, heads.getvalue(), ".npz")
    return line


def _resume(out: Path, feature_source: str) -> Iterator[Scene]:
    """What earlier runs wrote, without features. A line at which one was stopped is cut off."""
    with out.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, 1):
            is_ours = number > 1 or Path(f"{out}.features").exists()
            if is_ours and not line.endswith(b"\n"):
                file.truncate(file.tell() - len(line))
            else:
                yield _earlier_scene(line, out, f"{out}, line {number}", feature_source)


def _earlier_scene(line: bytes, out: Path, place: str, feature_source: str) -> Scene:
    try:
        fields = json.loads(line)
        source, features = fields["feature_source"], out.parent / fields["features"]
        kind = ClassifiedScene if "class_scores" in fields else Scene
        scene = kind(**{key: fields.get(key) for key in _KEPT})
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{place} was not written by extract. {_REMEDY}.") from error
    if source != feature_source:
        raise UserError(f"{place} has features from {source!r}, not {feature_source!r}. {_REMEDY}.")
    if not features.is_file():
        raise UserError(f"{place}: its features, {features}, are gone. {_REMEDY}.")
    return scene


def _has_boxes_of(earlier: Scene, given: Scene | None) -> bool:
    """Whether an earlier run used the boxes given now, or, with none given, also detected its own."""
    views = is_view(earlier)
    if given is None and BottomUpRecipe.parse(earlier.feature_source):
        return not isinstance(earlier, ClassifiedScene)  # Only given boxes have their class scores written.
    if given is None:
        return VIEW_LABEL in (earlier.labels or ())[:1] or (bool(views.any()) and earlier.scores is not None)
    return any(np.array_equal(boxes, given.boxes) for boxes in (earlier.boxes, earlier.boxes[~views]))


def _refuse_equal_names(photos: Sequence[Path]) -> None:
    by_name: dict[str, Path] = {}
    for photo in photos:
        if (other := by_name.setdefault(photo.name, photo)) != photo:
            raise UserError(
                f"{other} and {photo} would both get the id {photo.name!r}. Rename one, or extract them to "
                "different files."
            )


def _match(photos: Sequence[Path], scenes: Iterable[Scene]) -> dict[Path, Scene]:
    by_key = defaultdict(list)
    for photo in photos:
        by_key[image_key(photo.name)].append(photo)
    matched: dict[Path, Scene] = {}
    without_photo = []
    for scene in scenes:
        candidates = by_key[image_key(scene.id)]
        candidates = [photo for photo in candidates if photo.name == scene.id] or candidates
        if not candidates:
            without_photo.append(scene.id)
        elif len(candidates) > 1:
            raise UserError(f"image {scene.id!r} may be {candidates[0]} or {candidates[1]}. Leave one out.")
        elif candidates[0] in matched:
            raise UserError(f"boxes are given twice for {candidates[0]}. Give one scene for each photograph.")
        else:
            matched[candidates[0]] = scene.replace(features=None)
    if not matched:
        raise UserError(
            f"no image with boxes has a photograph: the ids begin {without_photo[:3]}, and the files "
            f"{[photo.name for photo in photos[:3]]}. Use file names as ids."
        )
    without_boxes = [photo.name for photo in photos if photo not in matched]
    left_out = {"images with no photograph": without_photo, "photographs with no boxes": without_boxes}
    for what, names in left_out.items():
        if names:
            logger.warning("Left out %d %s, such as %s.", len(names), what, ", ".join(map(str, names[:5])))
    return matched
