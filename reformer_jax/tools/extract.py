"""A whole collection of photographs into a scene file: in shards, resumably, and past damaged files."""

import hashlib
import io
import json
import logging
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from reformer_jax.boxes import VIEW_LABEL, is_view
from reformer_jax.detector.bottom_up import ClassifiedScene
from reformer_jax.detector.pipeline import Detector
from reformer_jax.errors import UserError
from reformer_jax.feature_source import BottomUpRecipe, extract_command
from reformer_jax.formats import scene_file
from reformer_jax.formats.parsing.ids import image_key, name_different_files, spelling
from reformer_jax.formats.photo_files import find_photos
from reformer_jax.formats.photos import DAMAGE, PhotoFile, Stored, photo_size
from reformer_jax.runtime import files, outputs, streams
from reformer_jax.scene import Scene

_REMEDY = "Name another file with --out, or delete this one to start again"
_KEPT = ("id", "width", "height", "boxes", "labels", "scores", "feature_source")
_HEADS = ("class_scores", "attribute_scores", "refined_boxes")

logger = logging.getLogger(__name__)


class _Finished(NamedTuple):
    """What an earlier run wrote of an image, without its features. Older files have no digest."""

    scene: Scene
    photo_digest: str | None


def extract(
    detector: Detector,
    photos: Iterable[Stored],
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
    out = files.local_path(outputs.check(out))
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a file. Give --out a name such as scenes.jsonl.")
    found = find_photos(photos)
    given = {} if boxes is None else _match(found, boxes)
    by_id = {photo.id: photo for photo in found} if boxes is None else {s.id: p for p, s in given.items()}
    index, count = shard
    mine = {
        name: p for name, p in by_id.items() if zlib.crc32(ascii(image_key(p.id)).encode()) % count == index
    }
    errors: list[UserError] = []

    # Each run goes on in a copy. One that was suspended meanwhile wakes with a file that nobody reads.
    with outputs.claimed(out) as stage, open(stage / out.name, "wb") as file:
        finished = _resume(out, file, detector.feature_source) if out.exists() else {}
        todo = _lacking(mine, given, finished, out)
        file.flush()
        files.publish(stage / out.name, files.as_path(out.resolve()))
        done = len(mine) - len(todo)
        if finished:
            logger.info("%s has %d images already, %d of them named here.", out, len(finished), done)

        def skip(error: UserError) -> None:
            errors.append(error)
            logger.warning("Skipped: %s", error)
            progress.update()

        if boxes is None:
            scenes = detector.detect(todo, on_error=skip, batch_size=batch_size)
        else:
            scenes = detector.pool(((p, given[p]) for p in todo), on_error=skip, batch_size=batch_size)
        with streams.progress(None, "extracting", "photos", len(mine), done=done) as progress:
            for scene in scenes:
                fields = _saved_fields(scene, out, with_heads=boxes is not None)
                file.write(scene_file.as_line(fields | {"photo_digest": _digest(mine[scene.id])}))
                file.flush()
                progress.update()

    logger.info("Wrote %d images to %s and skipped %d.", len(todo) - len(errors), out, len(errors))
    return errors


def _lacking(
    photos: dict[str | int, PhotoFile],
    given: dict[PhotoFile, Scene],
    finished: dict[str | int, _Finished],
    out: Path,
) -> list[PhotoFile]:
    """The photographs that no earlier run wrote. One may have called a/7.jpg image 7, or 7.jpg."""
    renamed = defaultdict(list)
    for name in finished.keys() - photos.keys():
        renamed[image_key(name)].append(name)
    todo = []
    for name, photo in photos.items():
        aliases = (other for other in renamed[image_key(name)] if not name_different_files(name, other))
        if not (earlier := finished.get(name) or finished.get(next(aliases, ""))):
            todo.append(photo)
        elif not _has_boxes_of(earlier.scene, given.get(photo)):
            raise UserError(f"{out} has image {earlier.scene.id!r} with other boxes. Name another file.")
        elif not _is_of(earlier, photo, is_detected=not given):
            problem = f"{out} has another photograph than {photo} as image {earlier.scene.id!r}"
            raise UserError(f"{problem}. {_REMEDY}. One run on all the folders tells equal names apart.")
    return todo


def _is_of(earlier: _Finished, photo: PhotoFile, is_detected: bool) -> bool:
    if earlier.photo_digest:
        return earlier.photo_digest == _digest(photo)
    return not is_detected or photo_size(photo) == (earlier.scene.width, earlier.scene.height)


def _digest(photo: PhotoFile) -> str:
    try:
        with photo.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]  # type: ignore[call-overload]
    except DAMAGE as error:
        problem = f"{photo} cannot be read ({files.reason(error)})"
        raise UserError(f"{problem}. Replace it, or leave it out.") from error


def _saved_fields(scene: Scene, out: Path, with_heads: bool) -> dict[str, Any]:
    line = scene_file.saved_fields(scene, out)
    for part, fields in ((scene, line), (scene.truth, line.get("truth", {}))):
        if with_heads and isinstance(part, ClassifiedScene):
            np.savez(heads := io.BytesIO(), **{name: getattr(part, name) for name in _HEADS})
            fields["class_scores"] = scene_file.save_beside(out, heads.getvalue(), ".npz")
    return line


def _resume(out: Path, copy: IO[bytes], feature_source: str) -> dict[str | int, _Finished]:
    """Reads and copies the lines of earlier runs, but for one at which a run was stopped."""
    shutil.copymode(out, copy.name)
    finished: dict[str | int, _Finished] = {}
    with out.open("rb") as file:
        for number, line in enumerate(file, 1):
            place = f"{out}, line {number}"
            try:
                fields = json.loads(line)
                source, features = fields["feature_source"], out.parent / fields["features"]
                kind = ClassifiedScene if "class_scores" in fields else Scene
                scene = kind(**{key: fields.get(key) for key in _KEPT})
            except (ValueError, KeyError, TypeError) as error:
                if not line.endswith(b"\n") and (finished or Path(f"{out}.features").exists()):
                    break
                raise UserError(f"{place} was not written by extract. {_REMEDY}.") from error
            if source != feature_source:
                resuming = f" It goes on with `{command}`." if (command := extract_command(source)) else ""
                raise UserError(
                    f"{place} has features from {source!r}, not {feature_source!r}. {_REMEDY}.{resuming}"
                )
            if not features.is_file():
                raise UserError(f"{place}: its features, {features}, are gone. {_REMEDY}.")
            finished[scene.id] = _Finished(scene, fields.get("photo_digest"))
            copy.write(line.removesuffix(b"\n") + b"\n")
    return finished


def _has_boxes_of(earlier: Scene, given: Scene | None) -> bool:
    """Whether an earlier run used the boxes given now, or, with none given, also detected its own."""
    views = is_view(earlier)
    if given is None and BottomUpRecipe.parse(earlier.feature_source):
        return not isinstance(earlier, ClassifiedScene)  # Only given boxes have their class scores written.
    if given is None:
        return VIEW_LABEL in (earlier.labels or ())[:1] or (bool(views.any()) and earlier.scores is not None)
    return any(np.array_equal(boxes, given.boxes) for boxes in (earlier.boxes, earlier.boxes[~views]))


def _match(photos: Sequence[PhotoFile], scenes: Iterable[Scene]) -> dict[PhotoFile, Scene]:
    by_key = defaultdict(list)
    for photo in photos:
        by_key[image_key(photo.id)].append(photo)
    matched: dict[PhotoFile, Scene] = {}
    without_photo = []
    for scene in scenes:
        candidates = by_key[image_key(scene.id)]
        likeness = [(photo.id == scene.id, _shared_tail(photo, scene.id)) for photo in candidates]
        best = max(likeness, default=None)
        candidates = [photo for photo, each in zip(candidates, likeness, strict=True) if each == best]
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
            f"{[photo.id for photo in photos[:3]]}. Use file names as ids."
        )
    without_boxes = [photo.id for photo in photos if photo not in matched]
    left_out = {"images with no photograph": without_photo, "photographs with no boxes": without_boxes}
    for what, names in left_out.items():
        if names:
            logger.warning("Left out %d %s, such as %s.", len(names), what, ", ".join(map(str, names[:5])))
    return matched


def _shared_tail(photo: PhotoFile, image_id: str | int) -> int:
    """In how many parts, from the file's name up, a photograph's path and an id agree."""
    paths = (spelling(name).split("/")[::-1] for name in (os.path.abspath(str(photo)), image_id))
    return len(os.path.commonprefix(list(paths)))  # noqa: RUF071 (they are lists)
