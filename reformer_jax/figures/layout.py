"""Where a figure's boxes, nodes and arrows go. Lengths are CSS pixels, from a panel's top left corner."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from reformer_jax.figures import fonts, selection
from reformer_jax.figures.arrangement import Problem, arrange
from reformer_jax.scene import Relation, Scene

INK, MUTED, RULE, PANEL, WHITE = "#1b2330", "#5b6575", "#d5dae1", "#f5f7fa", "#ffffff"
# White text on each has a contrast of at least 4.5 to 1.
COLOURS = (
    "#1f6fd6",
    "#c9480b",
    "#0b8457",
    "#b5338a",
    "#6e4bd1",
    "#8f6b00",
    "#0b7c96",
    "#c0262d",
    "#557400",
    "#3d4656",
)
SHARPNESS = 2  # Image pixels to a CSS pixel.
BOX_STROKE = 2.5
_PICTURE_ROOM, _SHORTEST_SIDE = (600, 450), 24
_GRAPH_ROOM, _GRAPH_MARGIN = (520, 400), 16
# A crowded graph gets a larger panel. First a taller one, since a wider one has smaller text on a phone.
_GROWTH = (1, 1), (1, 1.3), (1, 1.7), (1.3, 1.7), (1.7, 2.2), (2.2, 3)
_WIDEST_TEXT, _ARROW_GAP = 130, 4


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float

    @property
    def centre(self) -> Float[np.ndarray, " 2"]:
        return np.array([self.x + self.width / 2, self.y + self.height / 2])

    def overlap(self, other: "Rect") -> float:
        across = min(self.x + self.width, other.x + other.width) - max(self.x, other.x)
        down = min(self.y + self.height, other.y + other.height) - max(self.y, other.y)
        return max(across, 0) * max(down, 0)


class Style(NamedTuple):
    size: float
    padding: float
    height: float
    radius: float
    ink: str = WHITE


_TAG = Style(size=14, padding=5, height=20, radius=3)
_NODE = Style(size=17, padding=13, height=34, radius=17)
_PREDICATE = Style(size=17, padding=5, height=23, radius=6, ink=INK)


class Label(NamedTuple):
    """One line of text, centred on a rounded patch."""

    text: str
    rect: Rect
    style: Style
    fill: str

    def at(self, centre: Float[np.ndarray, " 2"]) -> "Label":
        x, y = centre - np.array(self.rect[2:]) / 2
        return self._replace(rect=self.rect._replace(x=x, y=y))


class Edge(NamedTuple):
    tail: Float[np.ndarray, " 2"]
    tip: Float[np.ndarray, " 2"]
    label: Label


class PhotoPanel(NamedTuple):
    """The photograph or a blank. `regions` places every box, and `tags` has those to draw, largest first."""

    width: int
    height: int
    photo: Image.Image | None
    regions: list[Rect]
    tags: dict[int, Label]


class GraphPanel(NamedTuple):
    """Nodes are keyed by their box."""

    width: int
    height: int
    nodes: dict[int, Label]
    edges: dict[Relation, Edge]


class Figure(NamedTuple):
    """`graph` is None when the scene has no relation to draw. `names` has a name for every box."""

    scene: Scene
    title: str
    names: list[str]
    picture: PhotoPanel
    graph: GraphPanel | None


def lay_out(scene: Scene, photo: Image.Image | None) -> Figure:
    """The boxes of one phrase share a colour."""
    boxes, relations = selection.choose(scene)
    names, palette, colours = selection.box_names(scene, boxes), itertools.cycle(COLOURS), dict[int, str]()
    for group in [*(phrase.boxes for phrase in selection.phrases(scene)), *([box] for box in boxes)]:
        if uncoloured := [box for box in group if box in boxes and box not in colours]:
            colours |= dict.fromkeys(uncoloured, colours.get(group[0]) or next(palette))
    picture = _picture(scene, photo, colours, names)
    graph = _graph(picture, relations, names) if relations else None
    return Figure(scene, selection.title(scene), names, picture, graph)


def _picture(
    scene: Scene, photo: Image.Image | None, colours: dict[int, str], names: list[str]
) -> PhotoPanel:
    size = np.array([scene.width, scene.height], float)
    panel = np.maximum(size * (_PICTURE_ROOM / size).min(), _SHORTEST_SIDE).round().astype(int)
    width, height = panel.tolist()
    # Outlines stay inside the picture, where all of their stroke shows.
    corners = (scene.boxes.reshape(-1, 2, 2) / size * panel).clip(BOX_STROKE / 2, panel - BOX_STROKE / 2)
    regions = [Rect(*start, *np.maximum(stop - start, 1)) for start, stop in corners]
    if photo is not None and photo.width > SHARPNESS * width:
        photo = photo.resize((SHARPNESS * panel).tolist(), Image.Resampling.LANCZOS, reducing_gap=3)
    picture = PhotoPanel(width, height, photo and photo.convert("RGB"), regions, tags={})
    for box in sorted(colours, key=lambda box: regions[box].width * regions[box].height):
        tag = _label(names[box], _TAG, fill=colours[box], widest=min(_WIDEST_TEXT, width - 10))
        picture.tags[box] = tag._replace(rect=_tag_place(tag.rect, regions[box], picture))
    return picture._replace(tags=dict(reversed(picture.tags.items())))


def _tag_place(tag: Rect, box: Rect, picture: PhotoPanel) -> Rect:
    """The corner of `box` where its tag hides the least of the tags so far, and then of their boxes."""
    left, right = box.x - BOX_STROKE / 2, box.x + box.width + BOX_STROKE / 2 - tag.width
    bottom = box.y + box.height
    tops = box.y - tag.height, box.y, bottom, bottom - tag.height, box.y + tag.height, bottom - 2 * tag.height
    last_x, last_y = picture.width - tag.width, picture.height - tag.height
    places = [
        tag._replace(x=min(max(x, 0), last_x), y=min(max(y, 0), last_y)) for y in tops for x in (left, right)
    ]
    boxes = [box, *(picture.regions[other] for other in picture.tags)]

    def harm(place: Rect) -> float:
        on_tags = sum(place.overlap(other.rect) for other in picture.tags.values())
        shares = [place.overlap(rect) / (rect.width * rect.height) for rect in boxes]
        return on_tags + sum(share for share in shares if share > 0.15)

    return min(places, key=harm)


def _graph(picture: PhotoPanel, relations: Sequence[Relation], names: Sequence[str]) -> GraphPanel:
    boxes = selection.nodes(relations)
    labels = [_label(names[box], _NODE, fill=picture.tags[box].fill) for box in boxes]
    predicates = [_label(selection.printable(r.predicate), _PREDICATE, fill=PANEL) for r in relations]
    for growth in _GROWTH:
        size = np.maximum(np.multiply(_GRAPH_ROOM, growth), (0, picture.height)).round()
        problem = Problem(
            room=size - 2 * _GRAPH_MARGIN,
            node_sizes=np.array([label.rect[2:] for label in labels]),
            anchors=np.array([picture.regions[box].centre for box in boxes])
            / (picture.width, picture.height),
            ends=np.array([(boxes.index(r.subject), boxes.index(r.object)) for r in relations]),
            label_sizes=np.array([label.rect[2:] for label in predicates]),
        )
        centres, is_clear = arrange(problem)
        if is_clear:
            break
    nodes = {box: label.at(xy + size / 2) for box, label, xy in zip(boxes, labels, centres, strict=True)}
    edges = {
        relation: _edge(nodes[relation.subject].rect, nodes[relation.object].rect, label)
        for relation, label in zip(relations, predicates, strict=True)
    }
    return GraphPanel(int(size[0]), int(size[1]), nodes, edges)


def _edge(subject: Rect, target: Rect, label: Label) -> Edge:
    start, stop = subject.centre, target.centre
    along = (stop - start) / np.linalg.norm(stop - start)
    tail, tip = start + along * _way_out(subject, along), stop - along * _way_out(target, along)
    return Edge(tail, tip, label.at((start + stop) / 2))


def _way_out(node: Rect, along: Float[np.ndarray, " 2"]) -> float:
    """How far it is from the centre of a node, whose ends are half circles, to just outside it."""
    x, y = np.abs(along)
    radius, straight = node.height / 2 + _ARROW_GAP, (node.width - node.height) / 2
    if radius * x <= straight * y:
        return radius / y
    return straight * x + np.sqrt(radius**2 - (straight * y) ** 2)


def _label(text: str, style: Style, fill: str, widest: float = _WIDEST_TEXT) -> Label:
    text = fonts.shortened(text, style.size, widest)
    width = min(fonts.text_width(text, style.size), widest) + 2 * style.padding
    return Label(text, Rect(0, 0, max(width, style.height), style.height), style, fill)
