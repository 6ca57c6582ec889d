"""Predictions for files: photographs, folders of them, scene files and region files."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from tqdm.auto import tqdm

from reformer_jax.errors import UserError
from reformer_jax.formats import read_regions
from reformer_jax.formats.photos import find_photos, names_photos
from reformer_jax.formats.scene_file import scene_to_json, write_scenes
from reformer_jax.inference.describer import Describer
from reformer_jax.metrics.coco_results import write_coco_results
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)


def predict_files(
    model: Describer,
    inputs: Sequence[Path],
    *,
    sizes: Sequence[Path] = (),
    labels: Path | None = None,
    beam: int | None = None,
    batch_size: int = 32,
    out: Path | None = None,
    coco: Path | None = None,
) -> int:
    """Writes the outputs asked for, or else prints a scene file. Returns how many photographs were unreadable."""
    for output in filter(None, (out, coco)):
        if any(output.resolve() == path.resolve() for path in inputs):
            raise UserError(f"{output} is an input too, and would be overwritten. Name another output file.")
    unreadable: list[UserError] = []
    captioned: list[Scene] = []

    def skip(error: UserError) -> None:
        _logger.error("skipped: %s", error)
        unreadable.append(error)

    def scenes() -> Iterator[Scene]:
        for are_photos, paths in itertools.groupby(inputs, names_photos):
            if are_photos:
                yield from model.detector.detect(find_photos(paths), on_error=skip)
            else:
                yield from read_regions(list(paths), list(sizes), labels=labels)

    def predictions() -> Iterator[Scene]:
        for _, found in tqdm(model.stream(scenes(), beam, batch_size), unit="image", delay=5, disable=None):
            if coco:
                captioned.append(
                    Scene(id=found.id, width=found.width, height=found.height, caption=found.caption)
                )
            yield found

    if out:
        write_scenes(out, predictions())
    else:
        for found in predictions():
            if not coco:
                print(json.dumps(scene_to_json(found), ensure_ascii=False))
    if coco:
        write_coco_results(captioned, coco)
    return len(unreadable)
