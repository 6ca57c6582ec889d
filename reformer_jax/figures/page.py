"""Figures as HTML that needs nothing else. It is built as a tree, so that no text can become markup."""

import html
import itertools
import json
import re
from collections.abc import Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

import numpy as np
from jaxtyping import Float

from reformer_jax.boxes import is_view, whole_image_box
from reformer_jax.figures import fonts, selection
from reformer_jax.figures.layout import INK, MUTED, PANEL, RULE, Figure
from reformer_jax.figures.svg import add, add_graph, add_picture, no_graph_note
from reformer_jax.scene import Relation

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def as_page(sections: Sequence[str], title: str) -> bytes:
    """A whole document, from the results of `as_section`."""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>{html.escape(title)}</title>\n'
        f"<body style=margin:0>\n{as_fragment(sections or ['<p>There were no images.</p>'])}\n</body>\n</html>\n"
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
    count = int((~is_view(scene)).sum())  # Views come last, and are no things to list.
    relations = list(dict.fromkeys([*(figure.graph.edges if figure.graph else ()), *(scene.relations or ())]))
    caption, phrases = selection.printable(scene.caption or ""), selection.phrases(scene)
    data = {
        "names": figure.names[:count],
        "regions": np.round(figure.picture.regions, 1).tolist(),
        "whole": whole_image_box(scene),
        "words": [selection.printable(word) for word in (scene.caption or "").split()],
        "phrases": [(caption[start:end], boxes) for start, end, boxes in phrases],
        "fromWords": _thousandths(from_words, count),
        "fromBoxes": _thousandths(from_boxes[:count], count),
        "relations": [(r.subject, r.object, selection.sentence(r, figure.names)) for r in relations],
    }
    for_script = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    section = Element("section", {"class": "rj-figure", "data-scene": for_script})
    add(section, "h2", figure.title, class_="rj-title", dir="auto")
    if scene.caption:
        _add_caption(add(section, "p", class_="rj-caption", dir="auto"), scene.caption, figure)
    if reference:
        add(section, "p", f"Reference: {selection.printable(reference)}", class_="rj-reference")
    panels = add(section, "div", class_="rj-panels")
    add_picture(panels, figure)
    add_graph(panels, figure)
    if note := no_graph_note(figure):
        add(panels, "p", note, class_="rj-note")
    status = add(section, "p", class_="rj-status")
    add(status, "span", _hint(figure) if count else "", class_="rj-hint")
    add(status, "span", class_="rj-reading", aria_live="polite")
    if count:
        _add_lists(section, figure, count, relations)
    return tostring(section, encoding="unicode", method="html")


def _add_caption(paragraph: Element, caption: str, figure: Figure) -> None:
    """A span for each stretch of letters in one word and one phrase. A phrase may end within a word."""
    marks: list[dict[str, object]] = [{} for _ in caption]
    for index, word in enumerate(re.finditer(r"\S+", caption)):
        button = {"data_word": index, "tabindex": 0, "role": "button"}
        marks[word.start() : word.end()] = [button] * len(word[0])
    for index, (start, end, boxes) in enumerate(selection.phrases(figure.scene)):
        link = {"data_phrase": index, "style": f"--phrase:{figure.picture.tags[boxes[0]].fill}"}
        marks[start:end] = [mark | link for mark in marks[start:end]]
    letters = selection.printable(caption)
    for mark, run in itertools.groupby(range(len(caption)), marks.__getitem__):
        add(paragraph, "span", "".join(letters[place] for place in run), **mark)


def _add_lists(section: Element, figure: Figure, count: int, relations: Sequence[Relation]) -> None:
    """Every box and relation, including those that the figure leaves out. The script makes them one tab stop."""
    scene, _, names, picture, graph = figure
    counts = f"{len(picture.tags)} of {count} boxes"
    if relations:
        counts += f" and {len(graph.edges) if graph else 0} of {len(relations)} relations"
    details = add(section, "details")
    add(details, "summary", f"{counts} drawn. List all")
    lists = add(details, "div", class_="rj-lists", role="toolbar", aria_label="All boxes and relations")
    left, right = add(lists, "div", tabindex=-1), add(lists, "div", tabindex=-1)
    for box in range(count):
        score = "" if scene.scores is None else f" ({scene.scores[box]:.2f})"
        add(left, "button", names[box] + score, type="button", data_box=box)
    for index, relation in enumerate(relations):
        add(right, "button", selection.sentence(relation, names), type="button", data_relation=index)


def _hint(figure: Figure) -> str:
    if figure.scene.caption_phrases:
        return "Point at a phrase, a box or a relation to see what belongs with it. Click to hold."
    hint = f"Point at {'a word or ' if figure.scene.caption else ''}a box to see where it attends"
    return hint + (", or at a relation to see its boxes." if figure.graph else ".") + " Click to hold."


def _thousandths(attention: Float[np.ndarray, "rows boxes"], count: int) -> list[list[int] | None]:
    """To the first `count` boxes. There are none from a box that the model never saw."""
    return [np.rint(row[:count] * 1000).astype(int).tolist() if row.sum() > 0 else None for row in attention]
