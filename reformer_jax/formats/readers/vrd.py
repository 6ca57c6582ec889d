"""Visual Relationship Detection: `annotations_SPLIT.json`, with `objects.json` and `predicates.json`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.formats.parsing import json_stream
from reformer_jax.formats.parsing.piece import Context, Piece, name_of, number, read_names


def read(path: Path, context: Context) -> Iterator[Piece]:
    """Objects have no ids here: an equal class and box is one object."""
    labels = read_names(context.companion(path, "objects.json*"))
    predicates = read_names(context.companion(path, "predicates.json*"))
    for image_id, triples, place in json_stream.items(path, context.report):
        with context.report.guard(place, image_id):
            rows: dict[tuple[Any, ...], int] = {}
            relations = []
            for triple in triples:
                subject, target = (
                    rows.setdefault(_object(triple[e]), len(rows)) for e in ("subject", "object")
                )
                relations.append((subject, name_of(predicates, triple["predicate"], "predicate"), target))
            names = [name_of(labels, category, "category") for category, *_ in rows]
            boxes = np.array([corners for _, *corners in rows])
            yield Piece(image_id, place, boxes=boxes, labels=names, relations=relations).checked()


def _object(thing: dict[str, Any]) -> tuple[Any, ...]:
    top, bottom, left, right = (number(value, "bbox") for value in thing["bbox"])
    return thing["category"], left, top, right, bottom
