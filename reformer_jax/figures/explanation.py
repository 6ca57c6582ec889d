"""`Explanation`: a prediction and where the model looked, as text, a PNG or a page."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image

from reformer_jax.errors import UserError
from reformer_jax.figures import page, selection, svg
from reformer_jax.figures.layout import Figure, lay_out
from reformer_jax.runtime import outputs
from reformer_jax.scene import Scene

_PRINTED_RELATIONS = 5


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
            raise UserError(f"{path} has no known format. End its name in .png or .html.")
        title = selection.title(self.scene)
        outputs.write(path, self._repr_png_() if suffix == ".png" else page.as_page([self.section()], title))

    @functools.cached_property
    def figure(self) -> Figure:
        return lay_out(self.scene, self.photo, self.min_confidence)

    def section(self, reference: str | None = None) -> str:
        return page.as_section(self.figure, self.word_attention, self.box_attention, reference)

    def __repr__(self) -> str:
        return as_text(self.scene, min_confidence=self.min_confidence)

    def _repr_html_(self) -> str:
        return page.as_fragment([self.section()])

    def _repr_png_(self) -> bytes:
        return svg.as_png(self.figure)


def as_text(found: Scene, reference: str | None = None, min_confidence: float = 0.0) -> str:
    """The id, the caption, any candidates with their log-probabilities, and the relations to show."""
    boxes, relations = selection.choose(found, min_confidence)
    names = selection.box_names(found, boxes)
    graph = [
        selection.sentence(relation, names, "{} -{}-> {}") for relation in relations[:_PRINTED_RELATIONS]
    ]
    fields = {
        "caption:": [] if found.caption is None else [found.caption or "(empty)"],
        "candidates:": [f"{score:7.2f}  {text or '(empty)'}" for text, score in found.candidates or ()],
        "reference:": [reference] if reference else [],
        "graph:": [] if found.relations is None else graph or ["(no relations)"],
    }
    width = 12 if found.candidates else 11
    lines = [
        f"  {'' if row else name:<{width}}{selection.printable(text)}"
        for name, texts in fields.items()
        for row, text in enumerate(texts)
    ]
    return "\n".join([selection.title(found), *lines])
