"""Figures as HTML that needs nothing else. It is built as a tree, so that no text can become markup."""

import html
import json
from collections.abc import Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

import numpy as np
from jaxtyping import Float

from reformer_jax.boxes import whole_image_box
from reformer_jax.figures import fonts, selection
from reformer_jax.figures.layout import INK, MUTED, PANEL, RULE, Figure
from reformer_jax.figures.svg import add, add_graph, add_picture

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def as_page(sections: Sequence[str], title: str) -> bytes:
    """A whole document, from the results of `as_section`."""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>{html.escape(title)}</title>\n'
        f"<body>\n{as_fragment(sections or ['<p>There were no images.</p>'])}\n</body>\n</html>\n"
    ).encode()


def as_fragment(sections: Sequence[str]) -> str:
    """For a page of someone else's, such as a notebook, whose style and scripts it leaves alone."""
    style, script = (
        (resources.files(__package__) / name).read_text("utf-8") for name in ("page.css", "page.js")
    )
    theme = f"--ink:{INK};--muted:{MUTED};--rule:{RULE};--panel:{PANEL};font-family:{','.join(fonts.FONTS)}"
    opening = f'<style>{style}</style>\n<div class="rj" style="{theme},sans-serif">'
    return "\n".join([opening, *sections, f"</div>\n<script>{script}</script>"])


def as_section(
    figure: Figure,
    from_words: Float[np.ndarray, "words boxes"],
    from_boxes: Float[np.ndarray, "boxes boxes"],
    reference: str | None = None,
) -> str:
    scene = figure.scene
    relations = [(r.subject, r.object, selection.sentence(r, figure.names)) for r in scene.relations or ()]
    data = {
        "names": figure.names,
        "regions": np.round(figure.picture.regions, 1).tolist(),
        "whole": whole_image_box(scene),
        "fromWords": _thousandths(from_words),
        "fromBoxes": _thousandths(from_boxes),
        "relations": relations,
    }
    for_script = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    section = Element("section", {"class": "rj-figure", "data-scene": for_script})
    add(section, "h2", selection.title(scene), class_="rj-title", dir="auto")
    if scene.caption:
        caption = add(section, "p", class_="rj-caption", dir="auto")
        for index, word in enumerate(scene.caption.split()):
            add(
                caption, "span", selection.printable(word), data_word=index, tabindex=0, role="button"
            ).tail = " "
    if reference:
        add(section, "p", f"Reference: {selection.printable(reference)}", class_="rj-reference")
    panels = add(section, "div", class_="rj-panels")
    add_picture(panels, figure)
    add_graph(panels, figure)
    status = add(section, "p", class_="rj-status")
    add(status, "span", _hint(figure), class_="rj-hint")
    add(status, "span", class_="rj-reading", aria_live="polite")
    if len(scene.boxes):
        _add_lists(section, figure)
    return tostring(section, encoding="unicode", method="html")


def _add_lists(section: Element, figure: Figure) -> None:
    """Every box and relation, including those that the figure leaves out."""
    scene, names, picture, graph = figure
    counts = f"{len(picture.tags)} of {len(scene.boxes)} boxes"
    if scene.relations:
        counts += f" and {len(graph.edges) if graph else 0} of {len(scene.relations)} relations"
    details = add(section, "details")
    add(details, "summary", f"{counts} drawn. List all")
    lists = add(details, "div", class_="rj-lists")
    boxes, relations = add(lists, "div"), add(lists, "div")
    for box, name in enumerate(names):
        score = "" if scene.scores is None else f" ({scene.scores[box]:.2f})"
        add(boxes, "button", name + score, type="button", data_box=box)
    for index, relation in enumerate(scene.relations or ()):
        add(relations, "button", selection.sentence(relation, names), type="button", data_relation=index)


def _hint(figure: Figure) -> str:
    if not len(figure.scene.boxes):
        return "This image has no boxes."
    hint = f"Point at {'a word or ' if figure.scene.caption else ''}a box to see where it attends"
    return hint + (", or at a relation to see its boxes." if figure.graph else ".") + " Click to hold."


def _thousandths(attention: Float[np.ndarray, "rows boxes"]) -> list[list[int]]:
    """A row is empty for a box that the model never saw."""
    return [np.rint(row * 1000).astype(int).tolist() if row.sum() > 0 else [] for row in attention]
