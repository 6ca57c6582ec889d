"""`Explanation`: a prediction, and where the model looked."""

import dataclasses

import numpy as np
from jaxtyping import Float
from PIL import Image

from reformer_jax.scene import Scene


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """What `Model.explain` returns.

    Attributes:
        scene: The prediction.
        word_attention: From each word of its caption to each box, as a mean over decoder layers and heads.
        box_attention: From each box to each box, as a mean over encoder layers and heads.
        photo: The upright photograph, if the input was one.
    """

    scene: Scene
    word_attention: Float[np.ndarray, "words boxes"]
    box_attention: Float[np.ndarray, "boxes boxes"]
    photo: Image.Image | None = None
