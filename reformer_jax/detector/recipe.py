"""How a photograph becomes the network's input, and the `feature_source` string that records it."""

import dataclasses
import math
import re

import numpy as np
from jaxtyping import UInt8
from PIL import Image

from reformer_jax.errors import UserError

DEFAULT_SIZE = 320
# Models depend on this version's features. Any change to resizing, regions or pooling needs a new one.
_VERSION = 1
_SOURCE = re.compile(r"detr-resnet-50/v([0-9]{1,9})/size=([0-9]{1,9})/weights=([0-9a-f]{8})")
_STRIDE = 32
_ASPECTS = (1, 3 / 2, 2 / 3, 9 / 4, 4 / 9)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Inputs have about `size` squared pixels. `digest` begins the SHA-256 of the weights' file."""

    size: int = DEFAULT_SIZE
    digest: str = "830f5e2e"

    def __post_init__(self) -> None:
        if not 64 <= self.size <= 1536:
            raise UserError(f"the detector cannot work at size {self.size}. Give one from 64 to 1536.")

    def __str__(self) -> str:
        return f"detr-resnet-50/v{_VERSION}/size={self.size}/weights={self.digest}"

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
        return cls(int(match[2]), match[3])

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height of the bucket whose shape is nearest to the photograph's."""
        root = math.sqrt(min(_ASPECTS, key=lambda aspect: abs(math.log(aspect * height / width))))
        return round(self.size * root / _STRIDE) * _STRIDE, round(self.size / root / _STRIDE) * _STRIDE

    def pixels(self, image: Image.Image) -> UInt8[np.ndarray, "height width 3"]:
        """Stretches `image` to its bucket. With no padding, nothing depends on the rest of a batch."""
        return np.asarray(image.resize(self.input_size(*image.size), Image.Resampling.BICUBIC))


DEFAULT_SOURCE = str(Recipe())
