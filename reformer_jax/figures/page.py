"""Figures as HTML that needs nothing else. It is built as a tree, so that no text can become markup."""

import functools
import html
import json
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, tostring

import numpy as np

from reformer_jax.boxes import whole_image_box
from reformer_jax.figures import selection, shapes
from reformer_jax.figures.layout import Figure
from reformer_jax.figures.svg import add, add_graph, add_picture
from reformer_jax.scene import Scene

if TYPE_CHECKING:
    from reformer_jax.figures.explanation import Explanation

THEME = (
    f"--ink:{shapes.INK};--muted:{shapes.MUTED};--rule:{shapes.RULE};--panel:{shapes.PANEL};"
    f"font-family:{','.join(shapes.FONTS)},sans-serif"
)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def as_page(sections: Sequence[str], title: str) -> bytes:
    """A whole document, from the results of `as_section`."""
    return as_document(as_fragment(sections or ["<p>There were no images.</p>"]), title)


def as_document(body: str, title: str) -> bytes:
    """It may load nothing else."""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>{html.escape(selection.printable(title))}</title>\n'
        f"<body>\n{body}\n</body>\n</html>\n"
    ).encode()


def as_fragment(sections: Sequence[str]) -> str:
    """For a page of someone else's, such as a notebook, whose style and scripts it leaves alone."""
    opening = f'<div class="rj" style="{THEME}">'
    style, script = f"<style>{asset('page.css')}</style>", f"<script>{asset('page.js')}</script>"
    return "\n".join([style, opening, *sections, "</div>", script])


def as_section(explanation: "Explanation", reference: str | None = None) -> str:
    scene, figure = explanation.scene, explanation.figure
    relations = [selection.sentence(relation, figure.names) for relation in scene.relations or ()]
    section = Element("section", {"class": "rj-figure", "data-scene": _data(explanation, relations)})
    add(section, "h2", figure.title, class_="rj-title", dir="auto")
    if figure.words:
        caption = add(section, "p", class_="rj-caption", dir="auto")
        for index, word in enumerate(figure.words):
            add(caption, "span", word, data_word=index, tabindex=0, role="button").tail = " "
    if reference:
        add(section, "p", f"Reference: {selection.printable(reference)}", class_="rj-reference")
    panels = add(section, "div", class_="rj-panels")
    add_picture(panels, figure.picture, figure.names)
    if figure.graph:
        add_graph(panels, figure.graph, figure.names, relations)
    status = add(section, "p", class_="rj-status")
    add(status, "span", _hint(scene, figure), class_="rj-hint")
    add(status, "span", class_="rj-reading", aria_live="polite")
    if len(scene.boxes):
        _add_lists(section, scene, figure, relations)
    return tostring(section, encoding="unicode", method="html")


def _add_lists(section: Element, scene: Scene, figure: Figure, relations: Sequence[str]) -> None:
    """Every box and relation, including those that the figure leaves out."""
    counts = [f"{len(figure.picture.boxes)} of {len(scene.boxes)} boxes"]
    if relations:
        counts.append(f"{len(figure.graph.edges) if figure.graph else 0} of {len(relations)} relations")
    details = add(section, "details")
    add(details, "summary", f"{' and '.join(counts)} drawn. List all")
    lists = add(details, "div", class_="rj-lists")
    boxes = add(lists, "div")
    for box, name in enumerate(figure.names):
        score = "" if scene.scores is None else f" ({scene.scores[box]:.2f})"
        add(boxes, "button", name + score, type="button", data_box=box)
    if relations:
        rows = add(lists, "div")
        for index, sentence in enumerate(relations):
            add(rows, "button", sentence, type="button", data_relation=index)


def _hint(scene: Scene, figure: Figure) -> str:
    if not len(scene.boxes):
        return "This image has no boxes."
    hint = f"Point at {'a word or ' if figure.words else ''}a box to see where it attends"
    return hint + (", or at a relation to see its boxes." if figure.graph else ".") + " Click to hold."


def _data(explanation: "Explanation", relations: Sequence[str]) -> str:
    """What the script needs. Attention is in thousandths, and empty from a box that the model never saw."""
    scene, figure = explanation.scene, explanation.figure

    def thousandths(attention: np.ndarray) -> list[list[int]]:
        return [np.rint(row * 1000).astype(int).tolist() if row.sum() > 0 else [] for row in attention]

    data = {
        "names": figure.names,
        "regions": np.round(figure.picture.regions, 1).tolist(),
        "whole": whole_image_box(scene),
        "fromWords": thousandths(explanation.word_attention),
        "fromBoxes": thousandths(explanation.box_attention),
        "relations": [
            [relation.subject, relation.object, sentence]
            for relation, sentence in zip(scene.relations or (), relations, strict=True)
        ],
    }
    return json.dumps(data, ensure_ascii=False, separators=(",", ":"))


@functools.cache
def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
