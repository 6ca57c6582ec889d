"""`Detector`: reads photographs, runs the networks on them, and makes scenes of what they find."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
import numpy as np

from reformer_jax.detector.bottom_up import BottomUp
from reformer_jax.detector.classes import split_classes
from reformer_jax.detector.combination import Combination, OwnFeatures
from reformer_jax.detector.networks.weights import Folder
from reformer_jax.errors import UserError
from reformer_jax.feature_source import BOTTOM_UP, AnyRecipe, Recipe, parse_source, recipe_for
from reformer_jax.formats.photos import Photo, PhotoFile, photo_id, read_photo
from reformer_jax.runtime import ahead, devices
from reformer_jax.scene import Scene

OnError = Callable[[UserError], object] | None
Pairs = Iterable[tuple[Photo, Scene | None]]
Classes = str | Sequence[str] | None

_BATCHES_READ_AHEAD = 8
_READERS = 4

logger = logging.getLogger(__name__)


class Detector:
    """Finds a photograph's boxes and labels, and gives each box a feature.

    Args:
        weights: A folder with the files of the detector, or of the first of two. By default each network is
            that of its environment variable, or else the model hub's.
        size: That detector resizes photographs to about `size` squared pixels: DETR to 384, or to 320 with
            detr or dinov2 features, and OWL-ViT to 576. For Faster R-CNN it is the short side, 600.
        features: "siglip", the default, and "dinov2" pool 768 numbers a box, and "detr" 2,048. A function of
            yours gets the upright picture and boxes in its pixels, and returns a row for each box.
        detector: "detr", "owl-vit", "faster-rcnn", or "detr+owl-vit", where OWL-ViT adds what DETR lacks. That
            is the default, except with detr or dinov2 features. Faster R-CNN has features of its own.
        classes: What to look for. Names that DETR does not know bring in OWL-ViT.
        regions: How many boxes Faster R-CNN keeps: a count such as 36, the default, a range such as
            "10-100", or "paper" for ReFormer's "10-50". With "10-50", DETR fills up with doubtful boxes.
        overlap: Faster R-CNN suppresses a box that overlaps a better one by more than this, 0.3.
        refine: Whether Faster R-CNN's box head moves the boxes, which then suppress across classes.
        labels: The file that names Faster R-CNN's classes.
        precision: Of the products: "float32", "bfloat16", or "auto" for bfloat16 or int8 on a CPU that has it.
    """

    def __init__(
        self,
        weights: Folder = None,
        *,
        size: int | None = None,
        features: str | OwnFeatures | None = None,
        detector: str | None = None,
        classes: Classes = None,
        regions: int | str | None = None,
        overlap: float | None = None,
        refine: bool | None = None,
        labels: Folder = None,
        precision: str = "auto",
    ) -> None:
        if labels is not None and detector != "faster-rcnn":
            raise UserError("labels are for faster-rcnn alone. Leave them out.")
        recipe = recipe_for(detector, features, size, regions, overlap, refine)
        self._open(recipe, weights, classes, precision, features if callable(features) else None, labels)

    @classmethod
    def from_source(
        cls,
        feature_source: str | None,
        weights: Folder = None,
        *,
        classes: Classes = None,
        precision: str = "auto",
        code: Mapping[str, Any] | None = None,
    ) -> Self:
        """The detector that made the features of that name, or a `UserError` that says why there is none.

        For "bottom-up" that is Faster R-CNN, with 36 regions. `code` has the user's functions, by name.
        """
        recipe, detector = parse_source(feature_source), cls.__new__(cls)
        own = (code or {}).get(recipe.digests.get("own", ""))
        if "own" in recipe.digests and not callable(own):
            raise UserError(
                f"these features come from a function, {recipe.digests['own']}, and a model folder holds no code. "
                "Name a Python file that you trust and that defines it: --code FILE.py, or load(..., code=FILE)."
            )
        detector._open(recipe, weights, classes, precision, own)
        for name, file in detector._networks.checkpoints.items():
            if file.digest != recipe.digests.get(name, file.digest):
                raise UserError(
                    f"features from {feature_source!r} need weights whose SHA-256 begins "
                    f"{recipe.digests[name]}, and that of {file.path} begins {file.digest}. Name the folder "
                    f"with the right ones in {file.model.variable}."
                )
        if feature_source == BOTTOM_UP:
            logger.warning(
                "This model knows Caffe's bottom-up features. Those of photographs come from a port of that "
                "detector, and are close to Caffe's, not equal."
            )
        return detector

    def _open(
        self,
        recipe: AnyRecipe,
        weights: Folder,
        classes: Classes,
        precision: str,
        own: OwnFeatures | None,
        labels: Folder = None,
    ) -> None:
        if classes is not None:
            recipe = dataclasses.replace(recipe, classes=split_classes(classes))
        if precision != "auto":
            dtype = devices.matmul_dtype(precision)
        elif isinstance(recipe, Recipe) and not recipe.fills_regions:
            # In int8, DINOv2's features of a plain background are off by over a tenth.
            dtype = devices.photograph_dtype(takes_int8=recipe.features == "siglip")
        else:  # Doubtful boxes nearly tie, so that rounding would choose others than a model was trained on.
            dtype = np.dtype(np.float32)
        if isinstance(recipe, Recipe):
            self._networks: Combination | BottomUp = Combination(recipe, weights, dtype, own)
        else:
            self._networks = BottomUp(recipe, weights, labels, dtype)

    @property
    def feature_source(self) -> str:
        return str(self._networks.recipe)

    def detect(
        self, photos: Iterable[Photo], *, on_error: OnError = None, batch_size: int | None = None
    ) -> Iterator[Scene]:
        """A scene for each photograph, in order. docs/photographs.md says which regions it has.

        Args:
            photos: Paths, PIL images or arrays. A scene's id is the file's name, or else the position.
            on_error: Gets the error of each unreadable photograph, and the rest go on. Without it, the
                error is raised.
            batch_size: Photographs in one call of the network.
        """
        return self._run(((photo, None) for photo in photos), on_error, batch_size, detects=True)

    def pool(
        self, pairs: Iterable[tuple[Photo, Scene]], *, on_error: OnError = None, batch_size: int | None = None
    ) -> Iterator[Scene]:
        """Each scene with features for its own boxes, from its photograph, which may be a scaled copy.

        SigLIP's views follow those boxes. Faster R-CNN adds their class scores, in a `ClassifiedScene`.
        """
        return self._run(pairs, on_error, batch_size, detects=False)

    def _run(self, pairs: Pairs, on_error: OnError, batch_size: int | None, detects: bool) -> Iterator[Scene]:
        """Reads photographs ahead in threads, and hands the readable ones to the networks."""
        if batch_size is None:
            batch_size = 1 if jax.default_backend() == "cpu" else 16  # Larger is no quicker on a CPU.
        if batch_size < 1:
            raise UserError(f"the batch size is {batch_size}. Give 1 or more.")
        batch_size = batch_size if self._networks.takes_batches else 1
        lanes = {name: ThreadPoolExecutor(1) for name in self._networks.checkpoints}
        readers = ThreadPoolExecutor(_READERS)

        def start_reading(position: int, photo: Photo, scene: Scene | None) -> Future:
            reading = readers.submit(self._read, position, photo, scene, detects)
            if not isinstance(photo, PhotoFile | str | os.PathLike):
                wait([reading])  # The caller may close or overwrite this picture to make the next.
            return reading

        readings = (start_reading(position, *pair) for position, pair in enumerate(pairs))
        windows = _readable(readings, _BATCHES_READ_AHEAD * batch_size, on_error)
        started = (self._networks.scenes(window, detects, batch_size, lanes) for window in windows)
        try:
            for scenes in ahead.one_behind(started):
                yield from scenes
        finally:
            for threads in (readers, *lanes.values()):
                threads.shutdown(wait=False, cancel_futures=True)

    def _read(self, position: int, photo: Photo, scene: Scene | None, detects: bool) -> tuple[Scene, Any]:
        image = read_photo(photo)
        name, (width, height) = photo_id(photo, position), image.size
        if scene is None:
            scene = Scene(id=name, width=width, height=height)
        elif abs(np.log(scene.width * height / (scene.height * width))) > 0.02 + 1 / min(width, height):
            raise UserError(
                f"photograph {name!r} is {width} x {height} when upright, but the boxes of image "
                f"{scene.id!r} are for {scene.width} x {scene.height}. Give boxes for the upright picture."
            )
        return scene, self._networks.prepare(image, detects)


def _readable(readings: Iterator[Future], size: int, on_error: OnError) -> Iterator[list[tuple[Scene, Any]]]:
    """The results of `size` readings at a time, while the next are being read."""
    upcoming = list(itertools.islice(readings, size))
    while window := upcoming:
        upcoming, readable = list(itertools.islice(readings, size)), []
        for reading in window:
            try:
                readable.append(reading.result())
            except UserError as error:
                if on_error is None:
                    raise
                on_error(error)
        yield readable
