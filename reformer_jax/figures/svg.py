"""A figure as SVG, and that as a PNG. `data-box` and `data-relation` mark what a page lets one point at."""

import base64
import io
import itertools
import textwrap
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import resvg_py
from PIL import Image, ImageFont, PngImagePlugin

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


def add_picture(parent: Element, figure: Figure, with_photo: bool = True, **place: float) -> None:
    width, height, photo, regions, tags = figure.picture
    svg = _panel(parent, width, height, class_="rj-picture", aria_label="Boxes", **place)
    if photo and with_photo:
        photo.save(file := io.BytesIO(), "JPEG", quality=85)
        address = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        add(svg, "image", href=address, preserveAspectRatio="none", width=width, height=height)
    elif not photo:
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
    if figure.graph is None:
        return
    width, height, nodes, edges = figure.graph
    svg = _panel(parent, width, height, class_="rj-graph", aria_label="Scene graph", **place)
    add(svg, "rect", width=width, height=height, rx=8, fill=PANEL)
    for index, (relation, (tail, tip, label)) in enumerate(edges.items()):
        sentence = selection.sentence(relation, figure.names)
        group = add(svg, "g", role="button", aria_label=sentence, data_relation=index, tabindex=0)
        along = (tip - tail) / np.linalg.norm(tip - tail)
        neck, aside = tip - along * _HEAD_LENGTH, along[::-1] * (-1, 1) * _HEAD_WIDTH / 2
        shaft = _points(tail, neck)
        add(group, "polyline", points=shaft, stroke="transparent", stroke_width=16)  # To point at.
        add(group, "polyline", points=shaft, stroke=MUTED, stroke_width=1.6)
        add(group, "polygon", points=_points(tip, neck + aside, neck - aside), fill=MUTED)
        _add_label(group, label)
    for box, label in nodes.items():
        _add_label(add(svg, "g", role="button", aria_label=figure.names[box], data_box=box), label)


def no_graph_note(figure: Figure) -> str:
    return "" if figure.graph else f"No graph: {selection.why_no_graph(figure.scene)}."


def as_png(figure: Figure) -> bytes:
    (svg, corner), picture = _sheet(figure), figure.picture
    families = fonts.families_for("".join(svg.itertext()))
    drawn = resvg_py.svg_to_bytes(
        tostring(svg, encoding="unicode"),
        zoom=SHARPNESS,
        skip_system_fonts=True,
        font_files=list(families.values()),
        font_family=next(iter(families)),
    )
    drawing = Image.open(io.BytesIO(drawn))
    image = Image.new("RGB", drawing.size, WHITE)
    if picture.photo:  # Through resvg it would take several times as long.
        size = SHARPNESS * picture.width, SHARPNESS * picture.height
        image.paste(picture.photo.resize(size, Image.Resampling.LANCZOS), corner)
    image.paste(drawing, mask=drawing)
    file, notes = io.BytesIO(), PngImagePlugin.PngInfo()
    notes.add_text("Software", SOFTWARE)
    notes.add_text("Title", figure.title)
    notes.add_text("Description", selection.printable(figure.scene.caption or ""))
    image.save(file, "PNG", pnginfo=notes, compress_level=3, dpi=(96 * SHARPNESS,) * 2)
    return file.getvalue()


def _sheet(figure: Figure) -> tuple[Element, tuple[int, int]]:
    """The title and the caption over the two panels, and the pixel where the photograph goes under them."""
    scene, title, _, picture, graph = figure
    width = max(picture.width + (_GAP + graph.width if graph else 0), _LEAST_WIDTH)
    height = graph.height if graph else picture.height
    caption = selection.printable(scene.caption or "")
    lines = _wrapped(caption, width)
    top = _MARGIN + 32 + _CAPTION_LINE * len(lines)
    note = no_graph_note(figure)
    size = {"width": width + 2 * _MARGIN, "height": top + height + (_CAPTION_LINE if note else 0) + _MARGIN}
    svg = add(Element("sheet"), "svg", xmlns="http://www.w3.org/2000/svg", **size)
    title = fonts.shortened(title, _TITLE_TEXT, width)
    _add_text(svg, title, _TITLE_TEXT, width, x=_MARGIN, y=_MARGIN + 13, fill=MUTED)
    inks, end = [INK] * len(caption), 0
    for first, last, boxes in selection.phrases(scene):
        inks[first:last] = [picture.tags[boxes[0]].fill] * (last - first)
    for row, line in enumerate(lines):
        start = caption.index(line, end)
        end, y = start + len(line), _MARGIN + 48 + _CAPTION_LINE * row
        text = add(svg, "text", x=_MARGIN, y=y, font_size=_CAPTION_TEXT)
        for ink, run in itertools.groupby(range(start, end), inks.__getitem__):
            add(text, "tspan", "".join(caption[letter] for letter in run), fill=ink)
    if note:
        _add_text(svg, note, _TITLE_TEXT, width, x=_MARGIN, y=top + height + 26, fill=MUTED)
    photo_top = top + (height - picture.height) // 2
    add_picture(svg, figure, with_photo=False, x=_MARGIN, y=photo_top)
    add_graph(svg, figure, x=_MARGIN + picture.width + _GAP, y=top)
    return svg, (SHARPNESS * _MARGIN, SHARPNESS * photo_top)


def _wrapped(caption: str, width: float) -> list[str]:
    """Breaks at spaces, and within a word only if it is longer than a line, as Chinese sentences are."""
    rulers = [
        ImageFont.truetype(file, _CAPTION_TEXT) for file in fonts.families_for(caption, warn=False).values()
    ]
    for letters in range(int(width) // 8, 1, -1):
        lines = textwrap.wrap(caption, letters)
        if all(ruler.getlength(line) <= width for line in lines for ruler in rulers):
            break
    return lines


def _panel(parent: Element, width: int, height: int, **attributes: object) -> Element:
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    return add(parent, "svg", role="group", **size, **attributes)


def _add_label(parent: Element, label: Label) -> None:
    (x, y), size, room = label.rect.centre, label.style.size, label.rect.width - 4
    add(parent, "rect", **label.rect._asdict(), rx=label.style.radius, fill=label.fill)
    _add_text(
        parent, label.text, size, room, x=x, y=y + 0.35 * size, fill=label.style.ink, text_anchor="middle"
    )


def _add_text(parent: Element, text: str, size: float, room: float, **attributes: object) -> None:
    """Held to the width that the layout gave it, whichever font the reader has."""
    fit = {"textLength": min(fonts.text_width(text, size), room), "lengthAdjust": "spacingAndGlyphs"}
    add(parent, "text", text, font_size=size, **fit, **attributes)


def _points(*points: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
