"""What a figure is made of. Lengths are CSS pixels, from a panel's top left corner."""

import dataclasses
import functools
import unicodedata
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageFont

INK, MUTED, RULE, PANEL, WHITE = "#1b2330", "#5b6575", "#d5dae1", "#f5f7fa", "#ffffff"
# White text on each has a contrast of at least 4.5 to 1.
COLOURS = ("#1f6fd6", "#c9480b", "#0b8457", "#b5338a", "#6e4bd1", "#8f6b00", "#0b7c96", "#3d4656")
# These share their widths, which `text_width` estimates.
FONTS = ("Helvetica", "Arial", "Liberation Sans", "Arimo")
BOX_STROKE, ARROW_STROKE, HALO_OPACITY, TINT_OPACITY = 2.5, 1.6, 0.7, 0.1

Point = tuple[float, float]


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def centre(self) -> Point:
        return self.x + self.width / 2, self.y + self.height / 2

    def overlap(self, other: "Rect") -> float:
        across = min(self.x + self.width, other.x + other.width) - max(self.x, other.x)
        down = min(self.y + self.height, other.y + other.height) - max(self.y, other.y)
        return max(across, 0) * max(down, 0)


class Label(NamedTuple):
    """One line of text, centred on a rounded patch."""

    text: str
    rect: Rect
    size: float
    fill: str
    ink: str
    radius: float

    @property
    def room(self) -> float:
        """Text in a wider font than expected is shrunk to this width."""
        return self.rect.width - 4


class Box(NamedTuple):
    box: int
    rect: Rect
    tag: Label


class Node(NamedTuple):
    box: int
    label: Label


class Edge(NamedTuple):
    relation: int  # Its place in the scene's relations.
    line: tuple[Point, Point]
    head: tuple[Point, Point, Point]
    label: Label


@dataclasses.dataclass(frozen=True)
class Picture:
    """The photograph or a blank, with the chosen boxes. `regions` places every box of the scene."""

    width: int
    height: int
    photo: Image.Image | None
    boxes: list[Box]
    regions: list[Rect]


@dataclasses.dataclass(frozen=True)
class Graph:
    width: int
    height: int
    nodes: list[Node]
    edges: list[Edge]


def point(xy: Float[np.ndarray, " 2"]) -> Point:
    return float(xy[0]), float(xy[1])


def text_width(text: str, size: float) -> float:
    """An estimate that needs no installed font, so that a layout is the same on every machine."""
    return size * sum(map(_ems, text))


def shortened(text: str, size: float, width: float) -> str:
    """`text` with its middle left out if it is wider than `width`. The end tells "dog 1" from "dog 2"."""
    if text_width(text, size) <= width:
        return text
    start, end = text[: min(len(text) - 3, int(width))], text[-3:]
    while start and text_width(f"{start}…{end}", size) > width:
        start = start[:-1]
    return f"{start}…{end}"


@functools.cache
def _ems(letter: str) -> float:
    if letter.isascii():
        return _ruler().getlength(letter) / 100
    if unicodedata.category(letter) in ("Mn", "Me", "Cf"):
        return 0
    if letter == "…" or unicodedata.east_asian_width(letter) in "WF":
        return 1
    return 0.72 if letter.isupper() else 0.58


@functools.cache
def _ruler() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font, which is about as wide as Helvetica."""
    return ImageFont.load_default(100)
