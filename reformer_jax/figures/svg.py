"""A figure as SVG, and that as a PNG. `data-box` and `data-relation` mark what a page lets one point at."""

import base64
import io
import textwrap
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import resvg_py
from PIL import Image, PngImagePlugin

from reformer_jax.figures import fonts, selection
from reformer_jax.figures.layout import BOX_STROKE, INK, MUTED, PANEL, RULE, SHARPNESS, WHITE, Figure, Label
from reformer_jax.runtime.outputs import SOFTWARE

_MARGIN, _GAP, _LEAST_WIDTH = 24, 16, 420
_TITLE_TEXT, _CAPTION_TEXT, _CAPTION_LINE = 14, 26, 34
_HEAD_LENGTH, _HEAD_WIDTH = 11, 9


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """A child element. In attribute names "_" stands for "-", and a last one is dropped, as in `class_`."""
    child = SubElement(parent, tag)
    child.text = text
    for name, value in attributes.items():
        written = f"{round(value, 2):g}" if isinstance(value, float) else str(value)
        child.set(name.rstrip("_").replace("_", "-"), written)
    return child


def add_picture(parent: Element, figure: Figure, photo_format: str = "jpeg", **place: float) -> None:
    width, height, photo, regions, tags = figure.picture
    svg = _panel(parent, width, height, class_="rj-picture", aria_label="Boxes", **place)
    if photo:
        photo.save(file := io.BytesIO(), photo_format, quality=85, compress_level=0)
        address = f"data:image/{photo_format};base64,{base64.b64encode(file.getvalue()).decode()}"
        add(svg, "image", href=address, preserveAspectRatio="none", width=width, height=height)
    else:
        add(svg, "rect", fill=WHITE, stroke=RULE, stroke_width=2, width=width, height=height)
    add(svg, "g", class_="rj-veil")
    for box, tag in tags.items():
        group = add(svg, "g", role="button", aria_label=figure.names[box], data_box=box, tabindex=0)
        rect, tint = regions[box]._asdict(), {"fill": tag.fill, "fill_opacity": 0 if photo else 0.1}
        if photo:  # A halo, for where the photograph has the box's colour.
            add(group, "rect", **rect, fill="none", stroke=WHITE, opacity=0.7, stroke_width=BOX_STROKE + 2)
        add(group, "rect", **rect, **tint, stroke=tag.fill, stroke_width=BOX_STROKE)
    for box, tag in tags.items():
        _add_label(add(svg, "g", class_="rj-tag", data_box=box, aria_hidden="true"), tag)
    add(svg, "g", class_="rj-marks")


def add_graph(parent: Element, figure: Figure, **place: float) -> None:
    if figure.graph is None or figure.scene.relations is None:
        return
    width, height, nodes, edges = figure.graph
    svg = _panel(parent, width, height, class_="rj-graph", aria_label="Scene graph", **place)
    add(svg, "rect", width=width, height=height, rx=8, fill=PANEL)
    for index, (tail, tip, label) in edges.items():
        sentence = selection.sentence(figure.scene.relations[index], figure.names)
        group = add(svg, "g", role="button", aria_label=sentence, data_relation=index, tabindex=0)
        along = (tip - tail) / np.linalg.norm(tip - tail)
        neck, aside = tip - along * _HEAD_LENGTH, along[::-1] * (-1, 1) * _HEAD_WIDTH / 2
        add(
            group, "polyline", points=_points(tail, neck), stroke="transparent", stroke_width=16
        )  # To point at.
        add(group, "polyline", points=_points(tail, neck), stroke=MUTED, stroke_width=1.6)
        add(group, "polygon", points=_points(tip, neck + aside, neck - aside), fill=MUTED)
        _add_label(group, label)
    for box, label in nodes.items():
        _add_label(add(svg, "g", role="button", aria_label=figure.names[box], data_box=box), label)


def as_png(figure: Figure) -> bytes:
    svg = _sheet(figure)
    families = fonts.families_for("".join(svg.itertext()))
    drawn = resvg_py.svg_to_bytes(
        tostring(svg, encoding="unicode"),
        background=WHITE,
        zoom=SHARPNESS,
        image_rendering="optimize_speed",
        skip_system_fonts=True,
        font_files=list(families.values()),
        font_family=next(iter(families)),
    )
    file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("Software", SOFTWARE)
    notes.add_text("Title", selection.title(figure.scene))
    notes.add_text("Description", selection.printable(figure.scene.caption or ""))
    image = Image.open(io.BytesIO(drawn)).convert("RGB")
    image.save(file, "PNG", pnginfo=notes, compress_level=3, dpi=(96 * SHARPNESS,) * 2)
    return file.getvalue()


def _sheet(figure: Figure) -> Element:
    """The title and the caption over the two panels."""
    scene, _, picture, graph = figure
    width = max(picture.width + (_GAP + graph.width if graph else 0), _LEAST_WIDTH)
    height = graph.height if graph else picture.height
    lines = _wrapped(selection.printable(scene.caption or ""), width)
    top = _MARGIN + 32 + _CAPTION_LINE * len(lines)
    size = {"width": width + 2 * _MARGIN, "height": top + height + _MARGIN}
    svg = add(Element("sheet"), "svg", xmlns="http://www.w3.org/2000/svg", **size)
    title = fonts.shortened(selection.title(scene), _TITLE_TEXT, width)
    _add_text(svg, title, _TITLE_TEXT, width, x=_MARGIN, y=_MARGIN + 13, fill=MUTED)
    for row, line in enumerate(lines):
        _add_text(svg, line, _CAPTION_TEXT, width, x=_MARGIN, y=_MARGIN + 48 + _CAPTION_LINE * row, fill=INK)
    if picture.photo:  # Pillow scales it better and sooner than resvg.
        pixels = SHARPNESS * picture.width, SHARPNESS * picture.height
        photo = picture.photo.resize(pixels, Image.Resampling.LANCZOS)
        figure = figure._replace(picture=picture._replace(photo=photo))
    add_picture(svg, figure, "png", x=_MARGIN, y=top + (height - picture.height) // 2)
    add_graph(svg, figure, x=_MARGIN + picture.width + _GAP, y=top)
    return svg


def _wrapped(caption: str, width: float) -> list[str]:
    """Breaks at spaces, and within a word only if it is longer than a line, as Chinese sentences are."""
    for letters in range(int(width) // 8, 1, -1):
        lines = textwrap.wrap(caption, letters)
        if all(fonts.text_width(line, _CAPTION_TEXT) <= width for line in lines):
            break
    return lines


def _panel(parent: Element, width: int, height: int, **attributes: object) -> Element:
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return add(parent, "svg", role="group", **size, **attributes)


def _add_label(parent: Element, label: Label) -> None:
    (x, y), (size, _, _, radius, ink) = label.rect.centre, label.style
    add(parent, "rect", **label.rect._asdict(), rx=radius, fill=label.fill)
    room = label.rect.width - 4
    _add_text(parent, label.text, size, room, x=x, y=y + 0.35 * size, fill=ink, text_anchor="middle")


def _add_text(parent: Element, text: str, size: float, room: float, **attributes: object) -> Element:
    """Held to the width that the layout gave it, whichever font the reader has."""
    fit = {"textLength": min(fonts.text_width(text, size), room), "lengthAdjust": "spacingAndGlyphs"}
    return add(parent, "text", text, font_size=size, **fit, **attributes)


def _points(*points: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
