"""Predictions for files: photographs, folders of them, scene files, region files and packed data sets."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm.auto import tqdm

from reformer_jax.data.dataset import read_scenes
from reformer_jax.data.layout import MANIFEST
from reformer_jax.errors import UserError
from reformer_jax.figures.files import check_output
from reformer_jax.figures.gallery import Gallery, is_one_png
from reformer_jax.figures.text import as_text
from reformer_jax.formats import read_regions
from reformer_jax.formats.coco_results import coco_id, write_coco_results
from reformer_jax.formats.photos import find_photos, names_photos, read_photo
from reformer_jax.formats.scene_file import scene_to_json, write_scenes
from reformer_jax.inference.decoding import Decoding
from reformer_jax.inference.model import Model
from reformer_jax.inference.prediction import explained, predictions
from reformer_jax.runtime.files import in_bucket
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The files to write, each named as its flag is."""

    out: Path | None = None
    coco: Path | None = None
    html: Path | None = None
    png: Path | None = None

    @property
    def named(self) -> dict[str, Path]:
        return {flag: path for flag, path in vars(self).items() if path}

    @property
    def is_one_png(self) -> bool:
        return self.png is not None and is_one_png(self.png)

    def check(self, inputs: "Inputs") -> None:
        """Whatever can be refused before a model is read."""
        uses = {os.path.realpath(path): "an input" for path in inputs.files if not os.path.isdir(path)}
        for flag, path in self.named.items():
            if use := uses.get(os.path.realpath(path)):
                raise UserError(f"{path} is {use} too, and would be overwritten. Name another output file.")
            uses[os.path.realpath(path)] = f"given to --{flag}"
            check_output(path, folder=flag == "png" and not is_one_png(path))
        self.check_count(len(inputs.photos))
        for photo in inputs.photos if self.coco else ():
            coco_id(photo.name)

    def check_count(self, images: int) -> None:
        if self.is_one_png and images > 1:
            raise UserError(f"{self.png} can hold one image, and there are several. Give --png a folder.")


class Inputs:
    """The scenes of the files named, and the photographs behind them."""

    def __init__(
        self,
        names: Sequence[str],
        sizes: Sequence[Path],
        labels: Path | None,
        feature_source: str | None,
        split: str | None,
    ) -> None:
        paths: list[Any] = [name if in_bucket(name) else Path(name) for name in names]
        if absent := [path for path in paths if not (in_bucket(path) or os.path.exists(path))]:
            raise UserError(
                f"{absent[0]} does not exist. Give photographs, folders, scene files or region files."
            )
        if split and (loose := [path for path in paths if _kind(path) != "packed"]):
            raise UserError(f"--split chooses from a packed data set, and {loose[0]} is none. Leave it out.")
        self._split = split
        self._read_regions = functools.partial(
            read_regions, sizes=list(sizes), labels=labels, feature_source=feature_source
        )
        self._runs = [
            (kind, find_photos(run) if kind == "photos" else list(run))
            for kind, run in itertools.groupby(paths, _kind)
        ]
        self.photos = [path for kind, run in self._runs if kind == "photos" for path in run]
        self.files = [*paths, *self.photos, *sizes, *filter(None, [labels])]
        self.read = self.unreadable = 0
        # For each scene that is yet to be drawn, the iterator whose next item is its photograph.
        self._origins: collections.deque[Iterator[Image.Image | None]] = collections.deque()

    def scenes(self, model: Model) -> Iterator[Scene]:
        for kind, paths in self._runs:
            origin: Iterator[Image.Image | None] = itertools.repeat(None)
            if kind == "photos":
                scenes, origin = model.detector.detect(paths, on_error=self._skip), _readable(paths)
            elif kind == "packed":
                scenes = (scene for path in paths for scene in read_scenes(path, self._split))
            else:
                scenes = self._read_regions(paths)
            for scene in scenes:
                self._origins.append(origin)
                self.read += 1
                yield scene

    def next_photo(self) -> Image.Image | None:
        """For each of `scenes` in turn. It is read again, since a whole batch may not fit in memory."""
        return next(self._origins.popleft(), None)

    def _skip(self, error: UserError) -> None:
        _logger.error("skipped: %s", error)
        self.unreadable += 1


def _kind(path: Path) -> str:
    if in_bucket(path) or os.path.exists(path / MANIFEST):
        return "packed"
    return "photos" if names_photos(path) else "regions"


def predict_files(
    model: Model, inputs: Inputs, outputs: Outputs, decoding: Decoding, batch_size: int
) -> None:
    """Writes the outputs, or else prints the predictions."""
    if outputs.coco and "captions" not in model.card.outputs:
        raise UserError("This model writes no captions, which --coco needs. Use --out, or another model.")
    scenes: Iterable[Scene] = inputs.scenes(model)
    if outputs.is_one_png:
        scenes = list(itertools.islice(scenes, 2))
        outputs.check_count(len(scenes))
    gallery, captioned = Gallery(outputs.html, outputs.png), []

    def found_scenes() -> Iterator[Scene]:
        stream = predictions(model.predictor, scenes, decoding, batch_size)
        as_lines = sys.stdout.isatty() and not outputs.named  # A bar would break up the text.
        for index, (scene, found) in enumerate(tqdm(stream, unit="image", delay=5, disable=as_lines or None)):
            if as_lines:
                least = model.card.min_confidence
                print("\n" * bool(index) + as_text(found, min_confidence=least))
            elif not outputs.named:
                _print_json(found)
            if outputs.html or outputs.png:
                gallery.add(
                    explained(model.predictor, scene, found, inputs.next_photo()), *scene.captions[:1]
                )
            if outputs.coco:
                coco_id(found.id)  # Fails at the first unusable id, not after the last image.
                captioned.append(found.replace(boxes=[], labels=None, scores=None, relations=None))
            yield found
        if inputs.unreadable and not inputs.read:
            raise UserError("No photograph could be read, so nothing was written.")

    if outputs.out:
        write_scenes(outputs.out, found_scenes())
    else:
        collections.deque(found_scenes(), maxlen=0)
    gallery.finish()
    if outputs.coco:
        write_coco_results(captioned, outputs.coco)
    for path in outputs.named.values():
        if path.exists():
            _logger.info("Wrote %s", path)


def _readable(paths: Sequence[Path]) -> Iterator[Image.Image]:
    """Passes over the photographs that the detector does. Ids would not do: two folders may share a name."""
    for path in paths:
        with contextlib.suppress(UserError):
            yield read_photo(path)


def _print_json(found: Scene) -> None:
    line = json.dumps(scene_to_json(found), ensure_ascii=False).encode(errors="backslashreplace")
    print(line.decode(), flush=True)  # Escaped, because a file's name need not be UTF-8.
