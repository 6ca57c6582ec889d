"""Boxes and labels from DETR, OWL-ViT or both, with features from DETR, DINOv2, SigLIP or the user."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image
from scipy.special import expit, logit

from reformer_jax.boxes import VIEW_LABEL, WHOLE_IMAGE, with_views
from reformer_jax.detector import regions
from reformer_jax.detector.classes import BEYOND_COCO, COCO, OWL_VIT_FLOOR, split_classes
from reformer_jax.detector.network import NETWORKS_CODE, Arrays, BatchedNetwork, cached, compiled, in_groups
from reformer_jax.detector.networks import detr, dinov2, owl_vit, siglip
from reformer_jax.detector.networks.weights import HUB_MODELS, Checkpoint, Folder, announce_downloads
from reformer_jax.detector.regions import Boxes, Features, Guesses
from reformer_jax.errors import UserError
from reformer_jax.feature_source import Recipe
from reformer_jax.runtime.caches import cached_or_made
from reformer_jax.scene import Scene

Pixels = dict[str, UInt8[np.ndarray, "_ _ 3"]]  # For each network that runs.
OwnFeatures = Callable[[Image.Image, Boxes], Features]

_MODULES = {"detr": detr.Detr, "dinov2": dinov2.Dinov2, "siglip": siglip.Siglip, "owl-vit": owl_vit.OwlVit}
_BOXES_AT_ONCE = 32


class Combination:
    """Makes scenes with the networks that a recipe names."""

    def __init__(self, recipe: Recipe, weights: Folder, dtype: np.dtype, own: OwnFeatures | None) -> None:
        self._own, self.takes_batches = own, own is None  # Its photographs wait at their full size.
        if recipe.detector == "detr" and not {*recipe.classes} <= {*split_classes(COCO)}:
            recipe = dataclasses.replace(recipe, detector="detr+owl-vit")
        folders = dict.fromkeys(recipe.networks) | {recipe.detectors[0]: weights}
        self.checkpoints = {
            name: Checkpoint(HUB_MODELS[name], folder, dtype) for name, folder in folders.items()
        }
        announce_downloads(self.checkpoints.values())
        kinds = [_MODULES[name] for name in folders]
        with ThreadPoolExecutor() as threads:  # Reading releases the interpreter's lock.
            networks = threads.map(BatchedNetwork, kinds, self.checkpoints.values())
            self.networks = dict(zip(folders, networks, strict=True))
        digests = {name: checkpoint.digest for name, checkpoint in self.checkpoints.items()}
        self.recipe = dataclasses.replace(recipe, digests={**recipe.digests, **digests})
        self._detr_names = detr.class_names(self.checkpoints["detr"]) if "detr" in recipe.detectors else ()
        self._classes = _classes_by_detector(recipe, self._detr_names)

    def prepare(self, image: Image.Image, detects: bool) -> Pixels:
        """Stretched and not padded, so that nothing depends on the rest of a batch."""
        sizes = {name: self._input_size(name, image) for name in self._running(detects)}
        if self._own:
            sizes["own"] = image.size
        return {
            name: np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for name, size in sizes.items()
        }

    def _input_size(self, name: str, image: Image.Image) -> tuple[int, int]:
        return (self._siglip_size,) * 2 if name == "siglip" else self.recipe.input_size(*image.size, name)

    def scenes(
        self,
        prepared: list[tuple[Scene, Pixels]],
        detects: bool,
        batch_size: int,
        lanes: Mapping[str, Executor],
    ) -> Iterator[Scene]:
        """Each network starts at once, in its own lane. Side by side they keep a CPU's cores busy."""
        running = {
            name: self.networks[name]([pixels[name] for _, pixels in prepared], batch_size, lanes[name].map)
            for name in self._running(detects)
        }

        def finished(scene: Scene, pixels: Pixels) -> Scene:
            outputs = {name: next(each) for name, each in running.items()}
            boxed = self._with_detections(scene, outputs) if detects else scene
            return self._with_features(
                boxed, (pixels["own"],) if self._own else outputs[self.recipe.features]
            )

        return (finished(*each) for each in prepared)

    def _running(self, detects: bool) -> list[str]:
        needed = {self.recipe.features, *(self._classes if detects else ())}
        return [name for name in self.networks if name in needed]

    def _with_detections(self, scene: Scene, outputs: dict[str, Arrays]) -> Scene:
        guesses, doubtful = [], None
        if classes := self._classes.get("detr"):
            guesses.append(_detr_guesses(outputs["detr"], classes, self._detr_names))
        if classes := self._classes.get("owl-vit"):
            doubtful = _owl_vit_guesses(outputs["owl-vit"], classes, self._class_embeddings)
            guesses.append(regions.without_nested(doubtful))
        if self.recipe.fills_regions:
            boxes, labels, scores = guesses[0].take(regions.choose_detections(*guesses[0]))
        else:
            found = regions.distinct_detections(guesses)
            boxes, labels, scores = regions.with_backdrop(found, doubtful) if doubtful else found
        if self.recipe.features != "siglip":  # Grass, snow and water are no class of COCO's.
            boxes = np.vstack([WHOLE_IMAGE, boxes])
            labels, scores = np.append(VIEW_LABEL, labels), np.append(1, scores)
        corners = boxes.astype(float) * ([scene.width, scene.height] * 2)
        return scene.replace(boxes=corners.round(2), labels=labels, scores=scores.round(4))

    def _with_features(self, scene: Scene, outputs: Arrays) -> Scene:
        scene = with_views(scene) if self.recipe.features == "siglip" else scene
        features = self._features(outputs, scene.boxes / ([scene.width, scene.height] * 2))
        features = features if self._own else features.astype(np.float16)
        truth = scene.truth and self._with_features(scene.truth, outputs)
        return scene.replace(features=features, feature_source=str(self.recipe), truth=truth)

    def _features(self, outputs: Arrays, boxes: Boxes) -> Features:
        if self._own:
            return _own_features(self._own, Image.fromarray(outputs[0]), boxes)
        if self.recipe.features == "detr":
            return regions.pool_features(outputs[0], boxes)
        if self.recipe.features == "dinov2":
            return regions.pool_tokens(outputs[0], outputs[1], boxes)
        rows, columns, width = outputs[0].shape
        patches, groups = outputs[0].reshape(-1, width), in_groups(boxes, _BOXES_AT_ONCE)
        pooled = [self._siglip_head(patches, regions.cell_shares(some, rows, columns)) for some in groups]
        return np.concatenate(pooled)[: len(boxes)]

    @functools.cached_property
    def _siglip_size(self) -> int:
        return siglip.trained_size(self.checkpoints["siglip"])

    @functools.cached_property
    def _siglip_head(self) -> Callable[..., Features]:
        return cached(siglip.SiglipHead, self.checkpoints["siglip"])

    @functools.cached_property
    def _class_embeddings(self) -> Float[np.ndarray, "classes embedding"]:
        prompts = [f"a photo of a {name}" for name in self._classes["owl-vit"]]
        in_float32 = Checkpoint(HUB_MODELS["owl-vit"], self.checkpoints["owl-vit"].folder)
        return embed_prompts(in_float32, prompts)


def _classes_by_detector(recipe: Recipe, detr_names: Sequence[str]) -> dict[str, list[str]]:
    """What each looks for. One with nothing to find is left out."""
    known = [name for name in detr_names if name != "N/A"]  # The gaps in COCO's ids.
    wanted = recipe.classes or [*(known or split_classes(COCO)), *BEYOND_COCO]
    classes = {
        "detr": [name for name in wanted if name in known],
        "owl-vit": [name for name in wanted if name not in known],
    }
    return {name: classes[name] for name in recipe.detectors if classes[name]}


def _detr_guesses(outputs: Arrays, classes: Sequence[str], names: Sequence[str]) -> Guesses:
    _, probabilities, boxes = outputs
    probabilities = np.where(np.isin(names, classes), probabilities[:, :-1], -1)
    return Guesses(boxes.clip(0, 1), np.array(names)[probabilities.argmax(1)], probabilities.max(1))


def _owl_vit_guesses(outputs: Arrays, classes: Sequence[str], class_embeddings: np.ndarray) -> Guesses:
    """Scores are shifted so that each class's floor becomes `regions.FLOOR`, and compare with DETR's."""
    embeddings, biases, boxes = outputs
    logits = embeddings @ class_embeddings.T + biases
    best, floors = logits.argmax(1), [BEYOND_COCO.get(name, OWL_VIT_FLOOR) for name in classes]
    scores = expit(logits.max(1) - logit(floors)[best] + logit(regions.FLOOR))
    return Guesses(boxes.clip(0, 1), np.array(classes)[best], scores)


def _own_features(function: OwnFeatures, photo: Image.Image, boxes: Boxes) -> Features:
    """The function is never asked about no box, or about one without a pixel of the photograph."""
    size = np.array(photo.size)
    pixels = (boxes if len(boxes) else WHOLE_IMAGE[None]) * np.tile(size, 2)
    starts = pixels[:, :2].clip(0, size - 1)
    features = np.asarray(function(photo, np.hstack([starts, pixels[:, 2:].clip(starts + 1, size)])))
    if features.ndim != 2 or len(features) != len(pixels):
        problem = f"{function.__name__} gave the shape {features.shape} for {len(pixels)} boxes"
        raise UserError(f"{problem}. Return a row of numbers for each box.")
    return features[: len(boxes)]


def embed_prompts(checkpoint: Checkpoint, prompts: list[str]) -> Float[np.ndarray, "prompts embedding"]:
    """Kept on disk, which spares later runs OWL-ViT's text tower."""

    def run() -> dict[str, np.ndarray]:
        tokens = owl_vit.tokenize(checkpoint, prompts)
        return {"names": np.asarray(compiled(owl_vit.OwlVitText(checkpoint))(tokens))}

    return cached_or_made("classes", [checkpoint.digest, prompts], run, NETWORKS_CODE)["names"]
