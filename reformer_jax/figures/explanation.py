"""`Explanation`: a prediction, and where the model looked."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image

from reformer_jax.errors import UserError
from reformer_jax.figures import files, page
from reformer_jax.figures.layout import Figure, lay_out
from reformer_jax.figures.text import as_text
from reformer_jax.runtime import outputs
from reformer_jax.runtime.files import in_bucket
from reformer_jax.scene import Scene


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What `Model.explain` returns. A notebook shows it as a figure, and `print` as a few lines.

    Attributes:
        scene: The prediction.
        word_attention: From each word of its caption to each box, as a mean over decoder layers and heads.
        box_attention: From each box to each box, as a mean over encoder layers and heads.
        photo: The upright photograph, if the input was one.
        min_confidence: What a relation needs to be shown; half as much if the caption states it.
    """

    scene: Scene
    word_attention: Float[np.ndarray, "words boxes"]
    box_attention: Float[np.ndarray, "boxes boxes"]
    photo: Image.Image | None = None
    min_confidence: float = 0.0

    def save(self, path: epath.PathLike) -> None:
        """Writes the figure as a `.png`, or as a self-contained `.html` page that shows the attention too."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".png", ".html", ".htm"):
            raise UserError(f"{os.fspath(path)} has no known format. End its name in .png or .html.")
        if not in_bucket(path):
            path = Path(path).expanduser()
            files.check_output(path)
        is_png = suffix == ".png"
        outputs.write(
            path, self._repr_png_() if is_png else page.as_page([page.as_section(self)], self.figure.title)
        )

    @functools.cached_property
    def figure(self) -> Figure:
        return lay_out(self.scene, self.photo, self.min_confidence)

    def __repr__(self) -> str:
        return as_text(self.scene, min_confidence=self.min_confidence)

    def _repr_html_(self) -> str:
        return page.as_fragment([page.as_section(self)])

    def _repr_png_(self) -> bytes:
        from reformer_jax.figures.png import as_png  # Matplotlib is slow to import.

        return as_png(self.figure)
