"""How a photograph becomes the network's input, and the `feature_source` string that records it."""

import dataclasses
import math
import re
from typing import Literal

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from reformer_jax.errors import UserError

Features = Literal["detr", "dinov2"]

DEFAULT_SIZE = 320
# Models depend on this version's features. Any change to resizing, regions or pooling needs a new one.
_VERSION = 1
_SOURCE = re.compile(
    r"detr-resnet-50/v([0-9]{1,9})/size=([0-9]{1,9})/weights=([0-9a-f]{8})(?:/dinov2=([0-9a-f]{8}))?"
)
_DETR_CELL, _DINOV2_CELL = 32, 14
_DINOV2_SCALE = 3 / 4  # Its cells are finer, and it was trained on smaller pictures.
_ASPECTS = (1, 3 / 2, 2 / 3, 9 / 4, 4 / 9)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """DETR's inputs have about `size` squared pixels. A digest begins the SHA-256 of a file of weights.

    With `dinov2_digest`, DETR gives only the boxes, and DINOv2 their features.
    """

    size: int = DEFAULT_SIZE
    digest: str = "830f5e2e"
    dinov2_digest: str | None = None

    def __post_init__(self) -> None:
        if not 64 <= self.size <= 1536:
            raise UserError(f"the detector cannot work at size {self.size}. Give one from 64 to 1536.")

    def __str__(self) -> str:
        dinov2 = f"/dinov2={self.dinov2_digest}" if self.dinov2_digest else ""
        return f"detr-resnet-50/v{_VERSION}/size={self.size}/weights={self.digest}{dinov2}"

    @property
    def features(self) -> Features:
        return "dinov2" if self.dinov2_digest else "detr"

    @classmethod
    def parse(cls, feature_source: str | None) -> "Recipe":
        match = _SOURCE.fullmatch(feature_source or "")
        if not match:
            origin = repr(feature_source) if feature_source else "an unnamed extractor"
            raise UserError(
                f"features from {origin} cannot be made from photographs here, and the built-in detector's "
                "mean something else. Give regions from that extractor, or use a model that was trained on "
                "the output of `reformer-jax extract`."
            )
        if int(match[1]) != _VERSION:
            raise UserError(
                f"features from {feature_source!r} follow recipe v{match[1]}, and this release knows "
                f"v{_VERSION}. Upgrade reformer-jax."
            )
        return cls(int(match[2]), match[3], match[4])

    def input_size(self, width: int, height: int, network: Features = "detr") -> tuple[int, int]:
        """The width and height of the bucket whose shape is nearest to the photograph's."""
        root = math.sqrt(min(_ASPECTS, key=lambda aspect: abs(math.log(aspect * height / width))))
        size, cell = (
            (self.size, _DETR_CELL) if network == "detr" else (self.size * _DINOV2_SCALE, _DINOV2_CELL)
        )
        return round(size * root / cell) * cell, round(size / root / cell) * cell

    def pixels(self, image: Image.Image, network: Features) -> UInt8[np.ndarray, "height width 3"]:
        """Stretches `image` to its bucket. With no padding, nothing depends on the rest of a batch."""
        return np.asarray(image.resize(self.input_size(*image.size, network), Image.Resampling.BICUBIC))


DEFAULT_SOURCE = str(Recipe())


def extract_command(feature_source: str | None) -> str | None:
    """The command that makes features of that name, if there is one."""
    try:
        recipe = Recipe.parse(feature_source)
    except UserError:
        return None
    size = "" if recipe.size == DEFAULT_SIZE else f" --size {recipe.size}"
    return f"reformer-jax extract --features {recipe.features}{size}"
