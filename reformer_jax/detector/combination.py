"""Boxes and labels from DETR, OWL-ViT or both, with features from DETR, DINOv2 or SigLIP."""

import dataclasses
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from reformer_jax.boxes import VIEW_LABEL, WHOLE_IMAGE, with_views
from reformer_jax.detector import regions
from reformer_jax.detector.classes import BEYOND_COCO, COCO, split_classes
from reformer_jax.detector.extractors import EXTRACTORS
from reformer_jax.detector.network import Outputs
from reformer_jax.detector.networks.checkpoint import HUB_MODELS
from reformer_jax.detector.networks.weights import Checkpoint, Folder, announce_downloads
from reformer_jax.feature_source import Recipe
from reformer_jax.formats.photos import stretched
from reformer_jax.scene import Scene

Pictures = dict[str, UInt8[np.ndarray, "_ _ 3"]]  # One for each network that runs.


class Combination:
    """Makes scenes with the networks that a recipe names."""

    takes_batches = True

    def __init__(self, recipe: Recipe, weights: Folder) -> None:
        if recipe.detector == "detr" and not {*recipe.classes} <= {*split_classes(COCO)}:
            recipe = dataclasses.replace(recipe, detector="detr+owl-vit")
        folders = dict.fromkeys(recipe.networks) | {recipe.detectors[0]: weights}
        self.checkpoints = {name: Checkpoint(HUB_MODELS[name], folder) for name, folder in folders.items()}
        announce_downloads(self.checkpoints.values())
        with ThreadPoolExecutor() as threads:  # Reading and hashing release the interpreter's lock.
            opened = threads.map(lambda name: EXTRACTORS[name](self.checkpoints[name]), self.checkpoints)
        self._extractors = {extractor.name: extractor for extractor in opened}
        digests = {name: extractor.digest for name, extractor in self._extractors.items()}
        self.recipe = dataclasses.replace(recipe, digests={**recipe.digests, **digests})

    @functools.cached_property
    def _classes(self) -> dict[str, list[str]]:
        """What each detector looks for. One with nothing to find is left out."""
        recipe = self.recipe
        known = self._extractors["detr"].class_names if "detr" in recipe.detectors else ()
        known = tuple(name for name in known if name != "N/A")  # The gaps in COCO's ids.
        wanted = recipe.classes or [*(known or split_classes(COCO)), *BEYOND_COCO]
        classes = {
            "detr": [name for name in wanted if name in known],
            "owl-vit": [name for name in wanted if name not in known],
        }
        return {name: classes[name] for name in recipe.detectors if classes[name]}

    def prepare(self, image: Image.Image, detects: bool) -> Pictures:
        sizes = {
            name: self._extractors[name].input_size(self.recipe, *image.size)
            for name in self._networks(detects)
        }
        return {name: stretched(image, size) for name, size in sizes.items()}

    def scenes(
        self, prepared: list[tuple[Scene, Pictures]], detects: bool, batch_size: int
    ) -> Iterator[Scene]:
        running = {
            name: self._extractors[name].network([pictures[name] for _, pictures in prepared], batch_size)
            for name in self._networks(detects)
        }
        for scene, _ in prepared:
            outputs = {name: next(each) for name, each in running.items()}
            yield self._with_features(self._with_detections(scene, outputs) if detects else scene, outputs)

    def _networks(self, detects: bool) -> list[str]:
        return list(dict.fromkeys([*(self._classes if detects else ()), self.recipe.features]))

    def _with_detections(self, scene: Scene, outputs: dict[str, Outputs]) -> Scene:
        guesses = {
            name: self._extractors[name].guesses(outputs[name], classes)
            for name, classes in self._classes.items()
        }
        if self.recipe.fills_regions:
            boxes, labels, scores = guesses["detr"].take(regions.choose_detections(*guesses["detr"]))
        else:
            boxes, labels, scores = regions.distinct_detections(list(guesses.values()))
        if self.recipe.features != "siglip":  # Grass, snow and water are no class of COCO's.
            boxes = np.vstack([WHOLE_IMAGE, boxes])
            labels, scores = np.append(VIEW_LABEL, labels), np.append(1, scores)
        corners = boxes.astype(float) * ([scene.width, scene.height] * 2)
        return scene.replace(boxes=corners.round(2), labels=labels, scores=scores.round(4))

    def _with_features(self, scene: Scene, outputs: dict[str, Outputs]) -> Scene:
        name = self.recipe.features
        if name == "siglip":
            scene = with_views(scene)
        boxes = scene.boxes / ([scene.width, scene.height] * 2)
        features = self._extractors[name].features(outputs[name], boxes)
        truth = scene.truth and self._with_features(scene.truth, outputs)
        return scene.replace(
            features=features.astype(np.float16), feature_source=str(self.recipe), truth=truth
        )
