"""The layout that the PNG and the page share: a caption over a picture and its scene graph."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from reformer_jax.figures import selection, shapes
from reformer_jax.figures.arrangement import Problem, arrange
from reformer_jax.figures.shapes import Box, Edge, Graph, Label, Node, Picture, Rect, point
from reformer_jax.scene import Relation, Scene

SHARPNESS = 2  # Image pixels to a CSS pixel.
_PICTURE_ROOM = 600, 450
_SHORTEST_SIDE = 24
_GRAPH_WIDTH, _LEAST_GRAPH_HEIGHT, _GRAPH_MARGIN = 540, 400, 26
_TAG_TEXT, _NODE_TEXT, _EDGE_TEXT = 14, 17, 16
_WIDEST_TEXT = 130
_HEAD_LENGTH, _HEAD_WIDTH, _ARROW_GAP = 11, 9, 4


@dataclasses.dataclass(frozen=True)
class Figure:
    """`graph` is None when the scene has no relation to draw. `names` has a name for every box."""

    title: str
    words: list[str]
    names: list[str]
    picture: Picture
    graph: Graph | None


def lay_out(scene: Scene, photo: Image.Image | None, min_confidence: float = 0.0) -> Figure:
    boxes, relations = selection.choose(scene, min_confidence)
    names = selection.box_names(scene, boxes)
    colours = dict(zip(boxes, shapes.COLOURS, strict=False))
    picture = _picture(scene, photo, colours, names)
    graph = None
    while relations and not (graph := _graph(scene, picture, relations, colours, names)):
        relations = relations[:-1]
    words = [selection.printable(word) for word in (scene.caption or "").split()]
    return Figure(selection.title(scene), words, names, picture, graph)


def _picture(
    scene: Scene, photo: Image.Image | None, colours: dict[int, str], names: Sequence[str]
) -> Picture:
    size = np.array([scene.width, scene.height], float)
    width, height = (
        np.maximum(size * (_PICTURE_ROOM / size).min(), _SHORTEST_SIDE).round().astype(int).tolist()
    )
    # Outlines stay inside the picture, where all of their stroke shows.
    inset = shapes.BOX_STROKE / 2
    corners = scene.boxes.reshape(-1, 2, 2) / size * (width, height)
    corners = corners.clip(inset, (width - inset, height - inset))
    regions = [Rect(*point(start), *point(np.maximum(stop - start, 1))) for start, stop in corners]
    boxes: list[Box] = []
    for box in sorted(colours, key=lambda box: regions[box].width * regions[box].height):
        tag = _label(
            names[box], _TAG_TEXT, 5, 20, colours[box], shapes.WHITE, 3, min(_WIDEST_TEXT, width - 10)
        )
        tag = tag._replace(rect=_tag_place(tag.rect, regions[box], boxes, width, height))
        boxes.insert(0, Box(box, regions[box], tag))  # Small boxes are drawn last, on top.
    if photo is not None and photo.width > SHARPNESS * width:
        photo = photo.resize(
            (SHARPNESS * width, SHARPNESS * height), Image.Resampling.LANCZOS, reducing_gap=3
        )
    return Picture(width, height, photo and photo.convert("RGB"), boxes, regions)


def _tag_place(tag: Rect, box: Rect, smaller: Sequence[Box], width: int, height: int) -> Rect:
    """The corner of `box` where its tag hides the least of other tags, and then of small boxes."""
    left, right = box.x - shapes.BOX_STROKE / 2, box.x + box.width + shapes.BOX_STROKE / 2 - tag.width
    bottom = box.y + box.height
    tops = box.y - tag.height, box.y, bottom, bottom - tag.height, box.y + tag.height, bottom - 2 * tag.height
    places = [
        tag._replace(x=min(max(x, 0), width - tag.width), y=min(max(y, 0), height - tag.height))
        for y in tops
        for x in (left, right)
    ]

    def harm(place: Rect) -> float:
        on_tags = sum(place.overlap(other.tag.rect) for other in smaller)
        shares = [
            place.overlap(rect) / (rect.width * rect.height) for rect in (box, *(b.rect for b in smaller))
        ]
        return on_tags + sum(share for share in shares if share > 0.15)

    return min(places, key=harm)


def _graph(
    scene: Scene, picture: Picture, relations: list[Relation], colours: dict[int, str], names: Sequence[str]
) -> Graph | None:
    boxes = selection.nodes(relations)
    size = np.array([_GRAPH_WIDTH, max(picture.height, _LEAST_GRAPH_HEIGHT)])
    nodes = [_label(names[box], _NODE_TEXT, 13, 34, colours[box], shapes.WHITE, 17) for box in boxes]
    predicates = [
        _label(selection.printable(relation.predicate), _EDGE_TEXT, 5, 22, shapes.PANEL, shapes.INK, 6)
        for relation in relations
    ]
    problem = Problem(
        room=size - 2.0 * _GRAPH_MARGIN,
        node_sizes=np.array([node.rect[2:] for node in nodes]),
        anchors=np.array([picture.regions[box].centre for box in boxes]) / (picture.width, picture.height),
        ends=np.array([(boxes.index(r.subject), boxes.index(r.object)) for r in relations]),
        label_sizes=np.array([predicate.rect[2:] for predicate in predicates]),
    )
    if (centres := arrange(problem)) is None:
        return None
    nodes = [_centred(node, centre + size / 2) for node, centre in zip(nodes, centres, strict=True)]
    edges = [
        _edge(list(scene.relations or ()).index(relation), nodes[start].rect, nodes[stop].rect, predicate)
        for relation, (start, stop), predicate in zip(relations, problem.ends, predicates, strict=True)
    ]
    return Graph(int(size[0]), int(size[1]), list(map(Node, boxes, nodes)), edges)


def _edge(relation: int, subject: Rect, target: Rect, label: Label) -> Edge:
    start, stop = np.array(subject.centre), np.array(target.centre)
    along = (stop - start) / np.linalg.norm(stop - start)
    aside = np.array([-along[1], along[0]]) * _HEAD_WIDTH / 2
    tail, tip = start + along * _way_out(subject, along), stop - along * _way_out(target, along)
    neck = tip - along * _HEAD_LENGTH
    head = point(tip), point(neck + aside), point(neck - aside)
    return Edge(relation, (point(tail), point(neck)), head, _centred(label, (start + stop) / 2))


def _way_out(node: Rect, along: Float[np.ndarray, " 2"]) -> float:
    """How far it is from the centre of a node, whose ends are half circles, to just outside it."""
    x, y = np.abs(along)
    radius, straight = node.height / 2 + _ARROW_GAP, (node.width - node.height) / 2
    if radius * x <= straight * y:
        return radius / y
    return straight * x + np.sqrt(radius**2 - (straight * y) ** 2)


def _label(
    text: str,
    size: float,
    padding: float,
    height: float,
    fill: str,
    ink: str,
    radius: float,
    widest: float = _WIDEST_TEXT,
) -> Label:
    text = shapes.shortened(text, size, widest)
    width = max(min(shapes.text_width(text, size), widest) + 2 * padding, height)
    return Label(text, Rect(0, 0, width, height), size, fill, ink, radius)


def _centred(label: Label, centre: Float[np.ndarray, " 2"]) -> Label:
    x, y = point(centre - np.array(label.rect[2:]) / 2)
    return label._replace(rect=label.rect._replace(x=x, y=y))
