"""Predictions for files: photographs, folders of them, scene files, region files and packed data sets."""

import functools
import itertools
import logging
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from reformer_jax.data.dataset import read_scenes
from reformer_jax.data.layout import is_packed
from reformer_jax.errors import UserError
from reformer_jax.figures.explanation import as_text
from reformer_jax.figures.gallery import Gallery, is_one_png
from reformer_jax.formats.coco_results import coco_id, write_coco_results
from reformer_jax.formats.joining import read_regions
from reformer_jax.formats.photo_files import find_photos, names_photos
from reformer_jax.formats.photos import PhotoFile, read_photo
from reformer_jax.formats.scene_file import as_line, scene_to_json, write_scenes
from reformer_jax.inference.model import Model, explained
from reformer_jax.runtime import files, outputs, streams
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)


class InputFiles:
    """The scenes of the files named, and the photographs behind them."""

    def __init__(
        self,
        names: Sequence[str],
        sizes: Sequence[str],
        labels: str | None,
        feature_source: str | None,
        split: str | None,
    ) -> None:
        self._by_kind: dict[str, list[Any]] = {}
        for path in map(files.as_path, names):
            kind = _kind(path)
            if split and kind != "packed":
                raise UserError(f"--split chooses from a packed data set, and {path} is none. Leave it out.")
            self._by_kind.setdefault(kind, []).append(path if kind == "packed" else Path(path))
        self._split, names_file = split, files.local_path(labels) if labels else None
        self._read_regions = functools.partial(
            read_regions,
            sizes=list(map(files.local_path, sizes)),
            labels=names_file,
            feature_source=feature_source,
        )
        self.photos = find_photos(self._by_kind.get("photos", ()))
        self.files = [*names, *{photo.path for photo in self.photos}, *sizes, *filter(None, [labels])]
        self.unreadable = 0
        self.photo_of = weakref.WeakKeyDictionary[Scene, PhotoFile]()

    def scenes(self, model: Model) -> Iterator[Scene]:
        for kind, paths in self._by_kind.items():
            if kind == "photos":
                by_id = {photo.id: photo for photo in self.photos}
                for scene in model.detector.detect(self.photos, on_error=self._skip):
                    self.photo_of[scene] = by_id[scene.id]
                    yield scene
            elif kind == "packed":
                yield from (scene for path in paths for scene in read_scenes(path, self._split))
            else:
                yield from self._read_regions(paths)

    def _skip(self, error: UserError) -> None:
        _logger.error("skipped: %s", error)
        self.unreadable += 1
        if self.unreadable == len(self.photos) and len(self._by_kind) == 1:
            raise UserError("No photograph could be read, so nothing was written.")


def _kind(path: epath.Path) -> str:
    if files.in_bucket(path) or is_packed(path):
        return "packed"
    if not path.exists():
        raise UserError(f"{path} does not exist. Give photographs, folders, scene files or region files.")
    return "photos" if names_photos(Path(path)) else "regions"


def checked_outputs(inputs: InputFiles, names: Mapping[str, str | None]) -> dict[str, epath.Path]:
    """The paths to write, by flag. Refuses whatever can be refused before a model is read."""
    paths: dict[str, epath.Path] = {}
    for flag, path in ((flag, files.as_path(name)) for flag, name in names.items() if name):
        if other := next((other for other in paths if paths[other].resolve() == path.resolve()), None):
            raise UserError(f"{path} is given to --{other} too. Name another output file.")
        is_folder = flag == "png" and not is_one_png(path)
        paths[flag] = outputs.check(path, inputs.files, "folder" if is_folder else "file")
    _check_count(paths.get("png"), len(inputs.photos))
    for photo in inputs.photos if "coco" in paths else ():
        coco_id(photo.id)
    return paths


def _check_count(png: epath.Path | None, images: int) -> None:
    if images > 1 and png and is_one_png(png):
        raise UserError(f"{png} can hold one image, and there are several. Give --png a folder.")


def predict_files(
    model: Model,
    inputs: InputFiles,
    paths: Mapping[str, epath.Path],
    batch_size: int,
    choices: dict[str, Any],
) -> None:
    """Writes the outputs, or else prints the predictions."""
    out, coco, html, png = map(paths.get, ("out", "coco", "html", "png"))
    if coco and "captions" not in model.card.outputs:
        raise UserError("This model writes no captions, which --coco needs. Use --out, or another model.")
    results = model.predictions(inputs.scenes(model), batch_size, **choices)
    first = list(itertools.islice(results, 2 if png else 0))
    _check_count(png, len(first))
    gallery, captioned = Gallery(html, png), []

    def found_scenes() -> Iterator[Scene]:
        for scene, found in itertools.chain(first, results):
            if html or png:
                # It is read again, since a whole batch of photographs may not fit in memory.
                photo = read_photo(inputs.photo_of[scene]) if scene in inputs.photo_of else None
                gallery.add(explained(model.predictor, scene, found, photo), *scene.captions[:1])
            if coco:
                coco_id(found.id)  # Fails at the first unusable id, not after the last image.
                captioned.append(Scene(id=found.id, width=1, height=1, caption=found.caption))
            yield found

    if not paths and sys.stdout.isatty():  # A bar would break up the text.
        for index, found in enumerate(found_scenes()):
            print("\n" if index else "", as_text(found), sep="")
        return
    stream = streams.progress(found_scenes(), "predicting", "images")
    if out:
        write_scenes(out, stream)
    else:
        for index, found in enumerate(stream):
            if not paths:
                once = {"renamings": found.renamings} if found.renamings and not index else {}
                print(as_line(scene_to_json(found) | once).decode(), end="", flush=True)
    gallery.finish()
    if coco:
        write_coco_results(captioned, coco)
    for path in filter(files.exists, paths.values()):
        _logger.info("Wrote %s", path)
