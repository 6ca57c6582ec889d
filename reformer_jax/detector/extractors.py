"""The pretrained networks in their two jobs: finding boxes, and describing them. Boxes here are fractions."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from reformer_jax.detector import regions
from reformer_jax.detector.classes import BEYOND_COCO, OWL_VIT_FLOOR
from reformer_jax.detector.network import Network, Outputs, compiled
from reformer_jax.detector.networks import owl_vit
from reformer_jax.detector.networks.detr import Detr
from reformer_jax.detector.networks.dinov2 import Dinov2
from reformer_jax.detector.networks.siglip import Siglip, SiglipHead, trained_size
from reformer_jax.detector.networks.weights import Checkpoint
from reformer_jax.detector.regions import Boxes, Features, Guesses
from reformer_jax.feature_source import Recipe
from reformer_jax.runtime.caches import cached_arrays

_PROMPT = "a photo of a {}"
_BOXES_AT_ONCE = 32


class Extractor:
    """One network, and what is made of its outputs."""

    name: ClassVar[str]
    _build: ClassVar[Any]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, module = checkpoint, self._build(checkpoint)
        self.network = Network(module)
        self.class_names: tuple[str, ...] = getattr(module, "class_names", ())
        self.digest = checkpoint.digest

    def input_size(self, recipe: Recipe, width: int, height: int) -> tuple[int, int]:
        return recipe.input_size(width, height, self.name)

    def guesses(self, outputs: Outputs, classes: Sequence[str]) -> Guesses:
        """Every box, with the likeliest of `classes`."""
        raise NotImplementedError

    def features(self, outputs: Outputs, boxes: Boxes) -> Features:
        raise NotImplementedError


class DetrExtractor(Extractor):
    name, _build = "detr", Detr

    def guesses(self, outputs: Outputs, classes: Sequence[str]) -> Guesses:
        _, probabilities, boxes = outputs
        names = np.array(self.class_names)
        probabilities = np.where(np.isin(names, classes), probabilities[:, :-1], -1)
        return Guesses(boxes.clip(0, 1), names[probabilities.argmax(1)], probabilities.max(1))

    def features(self, outputs: Outputs, boxes: Boxes) -> Features:
        return regions.pool_features(outputs[0], boxes)


class Dinov2Extractor(Extractor):
    name, _build = "dinov2", Dinov2

    def features(self, outputs: Outputs, boxes: Boxes) -> Features:
        return regions.pool_tokens(outputs[0], outputs[1], boxes)


class SiglipExtractor(Extractor):
    name, _build = "siglip", Siglip

    def input_size(self, recipe: Recipe, width: int, height: int) -> tuple[int, int]:
        return (self._size,) * 2

    def features(self, outputs: Outputs, boxes: Boxes) -> Features:
        rows, columns, width = outputs[0].shape
        # One shape compiles, however many boxes there are.
        padded = np.resize(boxes, (-(-len(boxes) // _BOXES_AT_ONCE), _BOXES_AT_ONCE, 4))
        patches = outputs[0].reshape(-1, width)
        pooled = [self._head(patches, regions.cell_shares(some, rows, columns)) for some in padded]
        return np.concatenate(pooled)[: len(boxes)]

    @functools.cached_property
    def _size(self) -> int:
        return trained_size(self.checkpoint)

    @functools.cached_property
    def _head(self) -> Any:
        return compiled(SiglipHead(self.checkpoint))


class OwlVitExtractor(Extractor):
    name, _build = "owl-vit", owl_vit.OwlVit

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.embeddings = functools.cache(self._embed)

    def guesses(self, outputs: Outputs, classes: Sequence[str]) -> Guesses:
        """Scores are shifted so that each class's floor becomes `regions.FLOOR`, and compare with DETR's."""
        embeddings, biases, boxes = outputs
        logits = embeddings @ self.embeddings(tuple(classes)).T + biases
        best, floors = logits.argmax(1), [BEYOND_COCO.get(name, OWL_VIT_FLOOR) for name in classes]
        scores = expit(logits.max(1) - logit(floors)[best] + logit(regions.FLOOR))
        found = Guesses(boxes.clip(0, 1), np.array(classes)[best], scores)
        return regions.without_nested(found)

    def _embed(self, classes: tuple[str, ...]) -> Float[np.ndarray, "classes embedding"]:
        """Kept on disk, which spares later runs the text tower."""
        prompts = [_PROMPT.format(name) for name in classes]

        def run() -> dict[str, np.ndarray]:
            tokens = owl_vit.tokenize(self.checkpoint, prompts)
            return {"names": np.asarray(compiled(owl_vit.OwlVitText(self.checkpoint))(tokens))}

        return cached_arrays("classes", [self.digest, prompts], run)["names"]


EXTRACTORS = {kind.name: kind for kind in (DetrExtractor, Dinov2Extractor, SiglipExtractor, OwlVitExtractor)}
