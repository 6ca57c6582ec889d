"""A figure as a PNG."""

import io
import warnings
from typing import Any

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib import patches
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D
from PIL import Image, PngImagePlugin

from reformer_jax.figures import shapes
from reformer_jax.figures.files import SOFTWARE
from reformer_jax.figures.fonts import families_for
from reformer_jax.figures.layout import SHARPNESS, Figure
from reformer_jax.figures.shapes import Graph, Label, Picture, Rect

_MARGIN, _GAP, _LEAST_WIDTH = 24, 16, 420
_TITLE_TEXT, _CAPTION_TEXT, _CAPTION_LINE = 14, 26, 34


def as_png(figure: Figure) -> bytes:
    # The user's own Matplotlib settings must not restyle the figure, nor send its text through TeX.
    with matplotlib.style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `families_for` has said so, with the remedy.
        image = _draw(figure)
    file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("Software", SOFTWARE)
    notes.add_text("Title", figure.title)
    notes.add_text("Description", " ".join(figure.words))
    image.save(file, "PNG", pnginfo=notes, compress_level=3, dpi=(96 * SHARPNESS,) * 2)
    return file.getvalue()


class _Canvas:
    """Draws in CSS pixels from `origin`, each thing over those before it."""

    def __init__(self, width: float, height: float, families: list[str]) -> None:
        # At 72 to the inch, a point is a CSS pixel.
        self._figure = matplotlib.figure.Figure((width / 72, height / 72), dpi=72 * SHARPNESS)
        self._height, self._families = height, families
        self.origin: shapes.Point = 0, 0

    def add(self, artist: Any) -> None:
        x, y = self.origin
        artist.set_transform(Affine2D().translate(x, y - self._height).scale(SHARPNESS, -SHARPNESS))
        artist.set_zorder(len(self._figure.artists) + 1)
        self._figure.add_artist(artist)

    def photo(self, picture: Picture, photo: Image.Image) -> None:
        x, y = self.origin
        size = SHARPNESS * picture.width, SHARPNESS * picture.height
        left, bottom = SHARPNESS * x, SHARPNESS * (self._height - y - picture.height)
        self._figure.figimage(
            np.asarray(photo.resize(size, Image.Resampling.LANCZOS)), int(left), int(bottom)
        )

    def rect(self, rect: Rect, radius: float = 0, **style: Any) -> None:
        shape = patches.BoxStyle.Round(pad=0, rounding_size=radius)
        style = {"fc": "none", "ec": "none", **style}
        self.add(patches.FancyBboxPatch(rect[:2], *rect[2:], shape, **style))

    def text(self, text: str, x: float, middle: float, size: float, ink: str, align: str = "left") -> None:
        font = FontProperties(family=self._families, size=size)
        baseline = middle + 0.35 * size
        self.add(Text(x, baseline, text, color=ink, ha=align, fontproperties=font, parse_math=False))

    def label(self, label: Label) -> None:
        self.rect(label.rect, label.radius, fc=label.fill)
        size = label.size * min(1, label.room / max(_width(label.text, label.size, self._families), 1))
        self.text(label.text, *label.rect.centre, size, label.ink, "center")

    def image(self) -> Image.Image:
        canvas = FigureCanvasAgg(self._figure)
        pixels, size = canvas.print_to_buffer()
        return Image.frombytes("RGBA", size, pixels).convert("RGB")


def _draw(figure: Figure) -> Image.Image:
    picture, graph = figure.picture, figure.graph
    labels = [box.tag for box in picture.boxes]
    if graph:
        labels += [node.label for node in graph.nodes] + [edge.label for edge in graph.edges]
    families = families_for("".join([figure.title, *figure.words, *(label.text for label in labels)]))
    width = max(picture.width + (_GAP + graph.width if graph else 0), _LEAST_WIDTH)
    height = max(picture.height, graph.height if graph else 0)
    lines = _wrapped(" ".join(figure.words), width, families)
    top = _MARGIN + 22 + _CAPTION_LINE * len(lines) + 10

    canvas = _Canvas(width + 2 * _MARGIN, top + height + _MARGIN, families)
    title = shapes.shortened(figure.title, _TITLE_TEXT, 0.85 * width)
    if (excess := _width(title, _TITLE_TEXT, families) / width) > 1:  # This font is wider than the estimate.
        title = shapes.shortened(title, _TITLE_TEXT, 0.8 * width / excess)
    canvas.text(title, _MARGIN, _MARGIN + 8, _TITLE_TEXT, shapes.MUTED)
    for row, line in enumerate(lines):
        canvas.text(line, _MARGIN, _MARGIN + 22 + _CAPTION_LINE * (row + 0.5), _CAPTION_TEXT, shapes.INK)
    canvas.origin = _MARGIN, top + (height - picture.height) // 2
    _draw_picture(canvas, picture)
    if graph:
        canvas.origin = _MARGIN + picture.width + _GAP, top
        _draw_graph(canvas, graph)
    return canvas.image()


def _draw_picture(canvas: _Canvas, picture: Picture) -> None:
    if picture.photo:
        canvas.photo(picture, picture.photo)
    else:
        canvas.rect(Rect(0, 0, picture.width, picture.height), ec=shapes.RULE, lw=1)
    for box in picture.boxes:
        if picture.photo:
            canvas.rect(box.rect, ec=(shapes.WHITE, shapes.HALO_OPACITY), lw=shapes.BOX_STROKE + 2)
        tint = 0 if picture.photo else shapes.TINT_OPACITY
        canvas.rect(box.rect, ec=box.tag.fill, fc=(box.tag.fill, tint), lw=shapes.BOX_STROKE)
    for box in picture.boxes:
        canvas.label(box.tag)


def _draw_graph(canvas: _Canvas, graph: Graph) -> None:
    canvas.rect(Rect(0, 0, graph.width, graph.height), 8, fc=shapes.PANEL)
    for edge in graph.edges:
        canvas.add(patches.Polygon(edge.line, closed=False, ec=shapes.MUTED, lw=shapes.ARROW_STROKE))
        canvas.add(patches.Polygon(edge.head, fc=shapes.MUTED))
        canvas.label(edge.label)
    for node in graph.nodes:
        canvas.label(node.label)


def _wrapped(caption: str, width: float, families: list[str]) -> list[str]:
    """Breaks at spaces, and within a word only if it is longer than a line, as Chinese sentences are."""
    lines = []
    while caption:
        end = len(caption)
        while end > 1 and (excess := _width(caption[:end], _CAPTION_TEXT, families) / width) > 1:
            end = max(int(end / excess), 1)
        if end < len(caption) and " " in caption[: end + 1]:
            end = caption.rindex(" ", 0, end + 1) + 1
        lines.append(caption[:end].strip())
        caption = caption[end:].lstrip()
    return lines


def _width(text: str, size: float, families: list[str]) -> float:
    font = FontProperties(family=families, size=size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
