"""A whole collection of photographs into a scene file: in shards, resumably, and past damaged files."""

import logging
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from reformer_jax.boxes import is_view
from reformer_jax.detector.bottom_up import ClassifiedScene
from reformer_jax.detector.pipeline import Detector
from reformer_jax.detector.regions import WHOLE_IMAGE
from reformer_jax.errors import UserError
from reformer_jax.feature_source import BottomUpRecipe
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.scene import Scene
from reformer_jax.tools.journal import open_journal

logger = logging.getLogger(__name__)


def extract(
    detector: Detector,
    photos: Sequence[Path],
    out: Path,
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

    with open_journal(out, detector.feature_source) as journal:
        # An earlier run may have called 7.jpg image 7.
        renamed = {image_key(i): journal.finished[i] for i in journal.finished.keys() - set(ids.values())}
        for photo in mine:
            earlier = journal.finished.get(ids[photo]) or renamed.get(image_key(photo.name))
            if earlier and not _has_boxes_of(earlier, given.get(photo)):
                raise UserError(f"{out} has image {earlier.id!r} with other boxes. Name another file.")
        todo = [photo for photo in mine if ids[photo] not in journal.finished]
        done = len(mine) - len(todo)
        if journal.finished:
            logger.info("%s has %d images already, %d of them named here.", out, len(journal.finished), done)
        interval = 0.5 if sys.stderr.isatty() else 30
        progress = tqdm(
            total=len(mine), initial=done, unit="photo", smoothing=0, mininterval=interval, maxinterval=60
        )

        def skip(error: UserError) -> None:
            errors.append(error)
            logger.warning("Skipped: %s", error)
            progress.update()

        if boxes is None:
            scenes = detector.detect(todo, on_error=skip, batch_size=batch_size)
        else:
            scenes = detector.pool(((p, given[p]) for p in todo), on_error=skip, batch_size=batch_size)
        with progress, logging_redirect_tqdm([logging.getLogger("reformer_jax")]):
            for scene in scenes:
                journal.append(scene, with_heads=boxes is not None)
                progress.update()

    logger.info("Wrote %d images to %s and skipped %d.", len(todo) - len(errors), out, len(errors))
    return errors


def _has_boxes_of(earlier: Scene, given: Scene | None) -> bool:
    """Whether an earlier run used the boxes given now, or, with none given, also detected its own."""
    views = is_view(earlier)
    if given is None and BottomUpRecipe.parse(earlier.feature_source):
        return not isinstance(earlier, ClassifiedScene)  # Only given boxes have their class scores written.
    if given is None:
        return WHOLE_IMAGE in (earlier.labels or ())[:1] or (bool(views.any()) and earlier.scores is not None)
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
    for names, what in (
        (without_photo, "images with no photograph"),
        (without_boxes, "photographs with no boxes"),
    ):
        if names:
            logger.warning("Left out %d %s, such as %s.", len(names), what, ", ".join(map(str, names[:5])))
    return matched
