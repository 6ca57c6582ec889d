"""Visual Genome's `objects.json`, `relationships.json`, `scene_graphs.json`, and GQA's graphs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import json_stream
from reformer_jax.formats.context import Context
from reformer_jax.formats.groups import Groups
from reformer_jax.formats.ids import id_from_json, id_from_text, image_key
from reformer_jax.formats.piece import Piece, number, size_in
from reformer_jax.formats.report import Report

_Object = tuple[str, str, tuple[float, ...]]  # Its id, name and corners.


def read_gqa(path: Path, context: Context) -> Iterator[Piece]:
    """Images and their objects are keyed by id, and an object lists the relations that it is the subject of."""
    for image_id, item, place in json_stream.items(path, context.report):
        with context.report.guard(place, image_id):
            things = item["objects"].items()
            objects = [_object(thing | {"object_id": key}) for key, thing in things]
            edges = [
                (key, _name(e["name"]), str(e["object"]))
                for key, thing in things
                for e in thing.get("relations", ())
            ]
            piece = Piece(id_from_text(image_id), place, size_in(item))
            yield _graph(piece, [(image_id, place, objects, edges)], context.report)


def read_graphs(paths: Sequence[Path], context: Context) -> Iterator[Piece]:
    """A graph for each image, out of all the files together. Names and predicates become lower case.

    Relationships carry their own copies of their objects, some of which `objects.json` lacks.
    """
    report = context.report
    with Groups() as images:
        for path in paths:
            for _, item, place in json_stream.items(path, report):
                with report.guard(place, item.get("image_id") if isinstance(item, dict) else None):
                    image_id = id_from_json(item["image_id"])
                    images.add(image_key(image_id), (image_id, place, *_entry(item)))
        for key in images:
            entries = images[key]
            image_id, place, *_ = next((entry for entry in entries if entry[3] is not None), entries[0])
            with report.guard(place, image_id):
                yield _graph(Piece(image_id, place), entries, report)


def _entry(item: dict[str, Any]) -> tuple[list[_Object], list[Any] | None]:
    objects = [_object(thing) for thing in item.get("objects", ())]
    if "relationships" not in item:
        return objects, None
    edges = []
    for edge in item["relationships"]:
        ends = [
            _object(edge[end]) if end in edge else str(edge[f"{end}_id"]) for end in ("subject", "object")
        ]
        edges.append((ends[0], _name(edge["predicate"]), ends[1]))
    return objects, edges


def _object(thing: dict[str, Any]) -> _Object:
    x, y, width, height = (number(thing[name], name) for name in "xywh")
    names = thing["names"] if "names" in thing else thing["name"]
    name = names if isinstance(names, str) else next(iter(names), "")
    return str(thing["object_id"]), _name(name), (x, y, x + width, y + height)


def _name(name: str) -> str:
    return " ".join(name.lower().split())


def _graph(piece: Piece, entries: list[Any], report: Report) -> Piece:
    listed = [objects for _, _, objects, _ in entries if objects]
    edge_lists = [edges for *_, edges in entries if edges is not None]
    if any(other != lists[0] for lists in (listed, edge_lists) for other in lists):
        places = " and ".join(entry[1] for entry in entries)
        raise UserError(f"it has different entries at {places}. Give the files of one release, each once.")
    edges = edge_lists[0] if edge_lists else []
    carried = [end for edge in edges for end in edge[::2] if isinstance(end, tuple)]
    objects: dict[Any, _Object] = {}
    for thing in [*(listed[0] if listed else ()), *carried]:
        if objects.setdefault(thing[0], thing)[2] != thing[2]:
            report.note(
                "objects with two boxes, of which the first is kept", f"{thing[0]} in image {piece.id}"
            )
    named = [thing for thing in objects.values() if thing[1]]
    report.note("objects without a name left out", f"image {piece.id}", len(objects) - len(named))
    rows, relations = {thing[0]: row for row, thing in enumerate(named)}, []
    for subject, predicate, target in edges:
        ends = [end[0] if isinstance(end, tuple) else end for end in (subject, target)]
        if absent := [end for end in ends if end not in objects]:
            raise UserError(
                f"it has a relation to the object {absent[0]}, which is not there. Add that object."
            )
        if predicate and all(end in rows for end in ends):
            relations.append((rows[ends[0]], predicate, rows[ends[1]]))
    report.note(
        "relations without a predicate or a name left out", f"image {piece.id}", len(edges) - len(relations)
    )
    piece.boxes, piece.labels = np.array([thing[2] for thing in named]), [thing[1] for thing in named]
    piece.relations = relations if edge_lists else None
    return piece.checked()
