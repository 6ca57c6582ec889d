"""A figure's two panels as SVG. `data-box` and `data-relation` mark what can be pointed at."""

import base64
import io
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement

from PIL import Image

from reformer_jax.figures import shapes
from reformer_jax.figures.shapes import Graph, Label, Picture, Point, Rect


def add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    """A child element. In attribute names "_" stands for "-", and a last one is dropped, as in `class_`."""
    values = {
        name.rstrip("_").replace("_", "-"): f"{round(value, 2):g}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    child = SubElement(parent, tag, values)
    child.text = text
    return child


def add_picture(parent: Element, picture: Picture, names: Sequence[str]) -> None:
    svg = _panel(parent, picture, "rj-picture", "Boxes")
    size = {"width": picture.width, "height": picture.height}
    if picture.photo:
        add(svg, "image", None, href=_data_url(picture.photo), preserveAspectRatio="none", **size)
    else:
        add(svg, "rect", None, fill=shapes.WHITE, stroke=shapes.RULE, stroke_width=2, **size)
    add(svg, "g", class_="rj-veil")
    tint = 0 if picture.photo else shapes.TINT_OPACITY
    for box in picture.boxes:
        group, colour = _target(svg, names[box.box], data_box=box.box, tabindex=0), box.tag.fill
        if picture.photo:
            halo = {"stroke_opacity": shapes.HALO_OPACITY, "stroke_width": shapes.BOX_STROKE + 2}
            _rect(group, box.rect, fill="none", stroke=shapes.WHITE, **halo)
        _rect(group, box.rect, fill=colour, fill_opacity=tint, stroke=colour, stroke_width=shapes.BOX_STROKE)
    for box in picture.boxes:
        _label(add(svg, "g", class_="rj-tag", data_box=box.box, aria_hidden="true"), box.tag)
    add(svg, "g", class_="rj-marks")


def add_graph(parent: Element, graph: Graph, names: Sequence[str], relations: Sequence[str]) -> None:
    svg = _panel(parent, graph, "rj-graph", "Scene graph")
    _rect(svg, Rect(0, 0, graph.width, graph.height), rx=8, fill=shapes.PANEL)
    for edge in graph.edges:
        group = _target(svg, relations[edge.relation], data_relation=edge.relation, tabindex=0)
        line = _points(edge.line)
        add(group, "polyline", points=line, stroke="transparent", stroke_width=16)  # Easier to point at.
        add(group, "polyline", points=line, stroke=shapes.MUTED, stroke_width=shapes.ARROW_STROKE)
        add(group, "polygon", points=_points(edge.head), fill=shapes.MUTED)
        _label(group, edge.label)
    for node in graph.nodes:
        _label(_target(svg, names[node.box], data_box=node.box), node.label)


def _panel(parent: Element, panel: Picture | Graph, kind: str, name: str) -> Element:
    size = {"viewBox": f"0 0 {panel.width} {panel.height}", "style": f"--width:{panel.width}"}
    return add(parent, "svg", None, class_=kind, role="group", aria_label=name, **size)


def _target(parent: Element, name: str, **attributes: object) -> Element:
    return add(parent, "g", None, role="button", aria_label=name, **attributes)


def _rect(parent: Element, rect: Rect, **style: object) -> None:
    add(parent, "rect", None, **rect._asdict(), **style)


def _label(parent: Element, label: Label) -> None:
    x, y = label.rect.centre
    _rect(parent, label.rect, rx=label.radius, fill=label.fill)
    style = {"font_size": label.size, "fill": label.ink, "data_room": label.room}
    add(parent, "text", label.text, x=x, y=y + 0.35 * label.size, **style)


def _points(points: Sequence[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _data_url(photo: Image.Image) -> str:
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
