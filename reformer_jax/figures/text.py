"""A prediction in a few lines, for a terminal."""

from reformer_jax.figures import selection
from reformer_jax.scene import Scene

_RELATIONS = 5


def as_text(found: Scene, reference: str | None = None, min_confidence: float = 0.0) -> str:
    """The id, the caption, any candidates with their log-probabilities, and the relations to show."""
    boxes, relations = selection.choose(found, min_confidence)
    names = selection.box_names(found, boxes)
    graph = [selection.sentence(relation, names, "{} -{}-> {}") for relation in relations[:_RELATIONS]]
    fields = {
        "caption:": [] if found.caption is None else [found.caption or "(empty)"],
        "candidates:": [f"{score:7.2f}  {text or '(empty)'}" for text, score in found.candidates or ()],
        "reference:": [reference] if reference else [],
        "graph:": [] if found.relations is None else graph or ["(no relations)"],
    }
    width = 12 if found.candidates else 11
    lines = [
        f"  {'' if row else name:<{width}}{selection.printable(text)}"
        for name, texts in fields.items()
        for row, text in enumerate(texts)
    ]
    return "\n".join([selection.title(found), *lines])
