"""`Detector`: reads photographs, runs the network on them, and makes scenes of what it finds."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import get_args

import jax
import numpy as np
from jaxtyping import UInt8

from reformer_jax.detector import regions
from reformer_jax.detector.checkpoint import load_detr, load_dinov2
from reformer_jax.detector.detr import Detr
from reformer_jax.detector.dinov2 import Dinov2
from reformer_jax.detector.hub import Folder
from reformer_jax.detector.network import Network, Outputs
from reformer_jax.detector.recipe import DEFAULT_SIZE, Features, Recipe
from reformer_jax.errors import UserError
from reformer_jax.formats.photos import Photo, photo_id, read_photo
from reformer_jax.scene import Scene

OnError = Callable[[UserError], object] | None

_BATCHES_READ_AHEAD = 8
_READERS = 4


class Detector:
    """DETR ResNet-50's boxes and labels, with features from DETR itself or from DINOv2.

    Args:
        weights: A folder with `config.json` and `model.safetensors`. By default the folder named in
            REFORMER_JAX_DETECTOR_WEIGHTS, or else the model hub's `facebook/detr-resnet-50`.
        size: Photographs are resized to about `size` squared pixels.
        features: "detr" pools 2,048 numbers a box from DETR's own ResNet. "dinov2" pools 768 from
            `facebook/dinov2-small`, or from the folder named in REFORMER_JAX_DINOV2_WEIGHTS.
    """

    def __init__(
        self, weights: Folder = None, *, size: int = DEFAULT_SIZE, features: Features = "detr"
    ) -> None:
        if features not in get_args(Features):
            raise UserError(
                f"features = {features!r} is not known. Use one of: {', '.join(get_args(Features))}."
            )
        detr = load_detr(weights)
        self._class_names = np.array(detr.class_names)
        self._networks: dict[Features, Network] = {"detr": Network(Detr(detr))}
        self._files = [detr.tensors.file]
        if features == "dinov2":
            dinov2 = load_dinov2()
            self._networks["dinov2"] = Network(Dinov2(dinov2))
            self._files.append(dinov2.tensors.file)
        self._recipe = Recipe(size, *(file.digest for file in self._files))

    @classmethod
    def from_source(cls, feature_source: str | None, weights: Folder = None) -> "Detector":
        """The detector that made the features of that name, or a `UserError` that says why there is none."""
        recipe = Recipe.parse(feature_source)
        detector = cls(weights, size=recipe.size, features=recipe.features)
        for file, digest in zip(detector._files, (recipe.digest, recipe.dinov2_digest), strict=False):
            if file.digest != digest:
                raise UserError(
                    f"features from {feature_source!r} need weights whose SHA-256 begins {digest}, and that "
                    f"of {file.path} begins {file.digest}. Name the folder with the right ones in "
                    f"{file.model.variable}."
                )
        return detector

    @property
    def feature_source(self) -> str:
        return str(self._recipe)

    def detect(
        self, photos: Iterable[Photo], *, on_error: OnError = None, batch_size: int | None = None
    ) -> Iterator[Scene]:
        """A scene for each photograph, in order: the whole image, then 9 to 49 detections, best first.

        Args:
            photos: Paths, PIL images or arrays. A scene's id is the file's name, or else the position.
            on_error: Gets the error of each unreadable photograph, and the rest go on. Without it, the
                error is raised.
            batch_size: Photographs in one call of the network.
        """
        pairs = ((photo, None) for photo in photos)
        for scene, outputs in self._run(pairs, list(self._networks), on_error, batch_size):
            yield self._with_features(self._with_detections(scene, outputs[0]), outputs[-1])

    def pool(
        self, pairs: Iterable[tuple[Photo, Scene]], *, on_error: OnError = None, batch_size: int | None = None
    ) -> Iterator[Scene]:
        """Each scene with features for its own boxes, from its photograph, which may be a scaled copy."""
        for scene, (outputs,) in self._run(pairs, [self._recipe.features], on_error, batch_size):
            yield self._with_features(scene, outputs)

    def _run(
        self,
        pairs: Iterable[tuple[Photo, Scene | None]],
        networks: list[Features],
        on_error: OnError,
        batch_size: int | None,
    ) -> Iterator[tuple[Scene, list[Outputs]]]:
        """Each readable photograph's scene, with the outputs of each of `networks`."""
        if batch_size is None:
            batch_size = 1 if jax.default_backend() == "cpu" else 16  # Larger is no quicker on a CPU.
        if batch_size < 1:
            raise UserError(f"the batch size is {batch_size}. Give 1 or more.")
        readers = ThreadPoolExecutor(_READERS)

        def start_reading(position: int, photo: Photo, scene: Scene | None) -> Future:
            reading = readers.submit(self._read, position, photo, scene, networks)
            if not isinstance(photo, str | os.PathLike):
                wait([reading])  # The caller may close or overwrite this picture to make the next.
            return reading

        readings = (start_reading(position, *pair) for position, pair in enumerate(pairs))
        try:
            upcoming = list(itertools.islice(readings, _BATCHES_READ_AHEAD * batch_size))
            while window := upcoming:
                upcoming = list(itertools.islice(readings, len(window)))
                readable = []
                for reading in window:
                    try:
                        readable.append(reading.result())
                    except UserError as error:
                        if on_error is None:
                            raise
                        on_error(error)
                outputs = [
                    self._networks[name]([pixels[name] for _, pixels in readable], batch_size)
                    for name in networks
                ]
                for (scene, _), *of_scene in zip(readable, *outputs, strict=True):
                    yield scene, of_scene
        finally:
            readers.shutdown(cancel_futures=True)

    def _read(
        self, position: int, photo: Photo, scene: Scene | None, networks: list[Features]
    ) -> tuple[Scene, dict[Features, UInt8[np.ndarray, "_ _ 3"]]]:
        image = read_photo(photo)
        name, (width, height) = photo_id(photo, position), image.size
        if scene is None:
            scene = Scene(id=name, width=width, height=height)
        elif abs(np.log(scene.width * height / (scene.height * width))) > 0.02 + 1 / min(width, height):
            raise UserError(
                f"photograph {name!r} is {width} x {height} when upright, but the boxes of image "
                f"{scene.id!r} are for {scene.width} x {scene.height}. Give boxes for the upright picture."
            )
        return scene, {name: self._recipe.pixels(image, name) for name in networks}

    def _with_detections(self, scene: Scene, outputs: Outputs) -> Scene:
        _, probabilities, boxes = outputs
        # COCO's ids have gaps, which the checkpoint fills with "N/A".
        probabilities = np.where(self._class_names == "N/A", -1, probabilities[:, :-1])
        boxes, classes, scores = boxes.clip(0, 1), probabilities.argmax(1), probabilities.max(1)
        chosen = regions.choose_detections(boxes, classes, scores)
        corners = np.vstack([[0, 0, 1, 1], boxes[chosen]]) * ([scene.width, scene.height] * 2)
        return scene.replace(
            boxes=corners.round(2),
            labels=[regions.WHOLE_IMAGE, *self._class_names[classes[chosen]]],
            scores=np.append(1, scores[chosen]).round(4),
        )

    def _with_features(self, scene: Scene, outputs: Outputs) -> Scene:
        boxes = scene.boxes / ([scene.width, scene.height] * 2)
        if self._recipe.features == "detr":
            features = regions.pool_features(outputs[0], boxes)
        else:
            features = regions.pool_tokens(outputs[0], outputs[1], boxes)
        truth = scene.truth and self._with_features(scene.truth, outputs)
        return scene.replace(
            features=features.astype(np.float16), feature_source=self.feature_source, truth=truth
        )
