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
from reformer_jax.scene import Phrase, Scene


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """What `Model.explain` returns. A notebook shows it as a figure, and `print` as a few lines.

    Attributes:
        scene: The prediction.
        word_attention: From each word of `scene.caption.split()` to each box, as a mean over decoder layers and heads.
        box_attention: From each box to each box, as a mean over encoder layers and heads.
        photo: The upright photograph, if the input was one.
    """

    scene: Scene
    word_attention: Float[np.ndarray, "words boxes"]
    box_attention: Float[np.ndarray, "boxes boxes"]
    photo: Image.Image | None = None

    @property
    def phrases(self) -> list[Phrase]:
        """(start, end, boxes) for each phrase `scene.caption[start:end]` that names boxes of `scene`."""
        return list(self.scene.caption_phrases or ())

    def save(self, path: epath.PathLike) -> None:
        """Writes the figure as a `.png`, or as a self-contained `.html` page that shows the attention too."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".png", ".html", ".htm"):
            raise UserError(f"{path} has no known format. End its name in .png or .html.")
        content = (
            self._repr_png_() if suffix == ".png" else page.as_page([self._section()], self.figure.title)
        )
        outputs.write(path, content)

    @functools.cached_property
    def figure(self) -> Figure:
        return lay_out(self.scene, self.photo)

    def _section(self) -> str:
        return page.as_section(self.figure, self.word_attention, self.box_attention)

    def __repr__(self) -> str:
        return as_text(self.scene)

    def _repr_html_(self) -> str:
        return page.as_fragment([self._section()])

    def _repr_png_(self) -> bytes:
        return svg.as_png(self.figure)


def as_text(found: Scene, reference: str | None = None) -> str:
    """The id, the caption with its phrases' boxes, any candidates with their log-probabilities, and the graph."""
    shown, relations = selection.choose(found)
    names, caption = selection.box_names(found, shown), found.caption
    graph = [selection.sentence(relation, names, "{} -{}-> {}") for relation in relations]
    fields = {
        "caption:": [] if caption is None else [caption or "(empty)"],
        "phrases:": [
            f'"{(caption or "")[start:end]}" = {", ".join(names[box] for box in boxes)}'
            for start, end, boxes in selection.phrases(found)
        ],
        "candidates:": [f"{score:7.2f}  {text or '(empty)'}" for text, score in found.candidates or ()],
        "reference:": [reference] if reference else [],
        "graph:": [] if found.relations is None else graph or [f"(none: {selection.why_no_graph(found)})"],
    }
    width = 12 if found.candidates else 11
    lines = [
        f"  {'' if row else name:<{width}}{selection.printable(text)}"
        for name, texts in fields.items()
        for row, text in enumerate(texts)
    ]
    title = selection.printable(found.id) if isinstance(found.id, str) else selection.title(found)
    return "\n".join([title, *lines])
