"""Scene graphs: Visual Genome, GQA, OpenPSG, VRD and Open Images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import arrays, json_stream, records
from reformer_jax.formats.parsing.groups import Groups
from reformer_jax.formats.parsing.ids import id_from_json, id_from_text, image_key
from reformer_jax.formats.parsing.piece import (
    Context,
    Piece,
    name_of,
    number,
    read_classes,
    relations_in,
    size_in,
)
from reformer_jax.formats.parsing.report import UNNAMED_CLASSES, Report
from reformer_jax.formats.readers import tables

_Object = tuple[str, str, tuple[float, ...]]  # Its id, name and corners.
_Thing = tuple[str, tuple[float, ...]]  # The same without an id.
_Edge = tuple[str, str, str]  # The subject's id, the predicate and the object's id.


class _Entry(NamedTuple):
    """What one file says of one image. Its edges may carry their own copies of their objects."""

    id: str | int
    place: str
    objects: list[_Object]
    edges: list[_Edge] | None
    carried: Sequence[_Object] = ()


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
            yield _graph(piece, [_Entry(image_id, place, objects, edges)], context.report)


def read_visual_genome(paths: Sequence[Path], context: Context) -> Iterator[Piece]:
    """`objects.json`, `relationships.json` and `scene_graphs.json`, all together. Names become lower case.

    Relationships carry their own copies of their objects, some of which `objects.json` lacks.
    """
    report = context.report
    with Groups() as images:
        for path in paths:
            for _, item, place in json_stream.items(path, report):
                with report.guard(place, item.get("image_id") if isinstance(item, dict) else None):
                    entry = _entry(item, place)
                    images.add(image_key(entry.id), entry)
        for key in images:
            entries = images[key]
            image_id, place, *_ = next((entry for entry in entries if entry.edges is not None), entries[0])
            with report.guard(place, image_id):
                yield _graph(Piece(image_id, place), entries, report)


def _entry(item: dict[str, Any], place: str) -> _Entry:
    image_id, objects = id_from_json(item["image_id"]), [_object(thing) for thing in item.get("objects", ())]
    if "relationships" not in item:
        return _Entry(image_id, place, objects, None)
    carried = []

    def end(edge: dict[str, Any], role: str) -> str:
        if role not in edge:
            return str(edge[f"{role}_id"])
        carried.append(thing := _object(edge[role]))
        return thing[0]

    edges = [(end(e, "subject"), _name(e["predicate"]), end(e, "object")) for e in item["relationships"]]
    return _Entry(image_id, place, objects, edges, carried)


def _object(thing: dict[str, Any]) -> _Object:
    x, y = number(thing["x"], "x"), number(thing["y"], "y")
    corners = x, y, x + number(thing["w"], "w"), y + number(thing["h"], "h")
    names = thing["names"] if "names" in thing else thing["name"]
    name = names if isinstance(names, str) else next(iter(names), "")
    return str(thing["object_id"]), _name(name), corners


def _name(name: str) -> str:
    return " ".join(name.lower().split())


def _graph(piece: Piece, entries: list[_Entry], report: Report) -> Piece:
    listed = [entry.objects for entry in entries if entry.objects]
    related = [(entry.edges, entry.carried) for entry in entries if entry.edges is not None]
    if any(other != copies[0] for copies in (listed, related) for other in copies):
        places = " and ".join(entry.place for entry in entries)
        raise UserError(f"it has different entries at {places}. Give the files of one release, each once.")
    edges, carried = related[0] if related else ([], ())
    objects: dict[str, _Object] = {}
    image = f"image {piece.id}"
    for thing in [*(listed[0] if listed else ()), *carried]:
        if objects.setdefault(thing[0], thing)[2] != thing[2]:
            report.note("objects with two boxes, of which the first is kept", f"{thing[0]} in {image}")
    named = [thing for thing in objects.values() if thing[1]]
    report.note("objects without a name left out", image, len(objects) - len(named))
    if absent := [end for edge in edges for end in edge[::2] if end not in objects]:
        raise UserError(f"it has a relation to the object {absent[0]}, which is not there. Add that object.")
    rows = {thing[0]: row for row, thing in enumerate(named)}
    relations = [(rows[s], name, rows[o]) for s, name, o in edges if name and s in rows and o in rows]
    report.note("relations without a predicate or a name left out", image, len(edges) - len(relations))
    piece.boxes, piece.labels = np.array([thing[2] for thing in named]), [thing[1] for thing in named]
    piece.relations = relations if related else None
    return piece.checked()


def read_psg(path: Path, context: Context) -> Iterator[Piece]:
    """`psg.json`, without its masks. The photographs are COCO's, while `image_id` is Visual Genome's."""
    lists = {key: value for key, value, _ in json_stream.items(path, lists=["data"])}
    with Report().guard(str(path)):
        labels = dict(enumerate(lists["thing_classes"] + lists["stuff_classes"]))
        predicates = dict(enumerate(lists["predicate_classes"]))
        test = set(map(image_key, lists.get("test_image_ids", ())))
    for key, item, place in json_stream.items(path, context.report, ["data"]):
        if key != "data":
            continue
        with context.report.guard(place):
            image_id, things = item.get("coco_image_id") or item["file_name"], item["annotations"]
            piece = Piece(id_from_text(str(image_id)), place, size_in(item), file_name=item.get("file_name"))
            piece.split = "test" if image_key(item["image_id"]) in test else "train"
            piece.boxes = np.array([[number(value, "bbox") for value in thing["bbox"]] for thing in things])
            for box, thing in zip(piece.boxes, things, strict=True):
                if number(thing.get("bbox_mode", 0), "bbox_mode") == 1:  # x, y, width, height
                    box[2:] += box[:2]
            piece.labels = [name_of(labels, thing["category_id"], "category") for thing in things]
            piece.relations = relations_in(item["relations"], predicates)
            yield piece.checked()


def read_vrd(path: Path, context: Context) -> Iterator[Piece]:
    """`annotations_SPLIT.json`, whose objects have no ids."""
    labels = read_classes(context.companion(path, "objects.json*"))
    predicates = read_classes(context.companion(path, "predicates.json*"))

    def thing(fields: dict[str, Any]) -> _Thing:
        top, bottom, left, right = (number(value, "bbox") for value in fields["bbox"])
        return name_of(labels, fields["category"], "category"), (left, top, right, bottom)

    for image_id, items, place in json_stream.items(path, context.report):
        with context.report.guard(place, image_id):
            rows: dict[_Thing, int] = {}  # An equal name and box is one object.
            relations = []
            for item in items:
                subject, target = (rows.setdefault(thing(item[e]), len(rows)) for e in ("subject", "object"))
                relations.append((subject, name_of(predicates, item["predicate"], "predicate"), target))
            boxes, names = np.array([box for _, box in rows]), [name for name, _ in rows]
            yield Piece(image_id, place, boxes=boxes, labels=names, relations=relations).checked()


def read_open_images(table: tables.Layout, path: Path, context: Context) -> Iterator[Piece]:
    """Its CSV of relations or of boxes. An equal name and box is one object, and attributes are left out."""
    report, headings = context.report, list(map(records.plain, table.header or ()))
    described = [
        file for file in (*path.parent.iterdir(), *context.files) if file.match("*class*descriptions*")
    ]
    names = {code: name for file in described for code, name in read_classes(file).items()} | context.labels

    def thing(row: dict[str, str], end: str) -> _Thing:
        code, corners = row[f"labelname{end}"], (side + end for side in ("xmin", "ymin", "xmax", "ymax"))
        box = tuple(number(row[corner].replace(",", "."), corner) for corner in corners)
        if code not in names and code.startswith("/"):
            report.note_once(UNNAMED_CLASSES, code)
        return names.get(code, code), arrays.check_fractions(box)

    with Groups() as images:
        for place, cells in tables.rows(table, path, report):
            with report.guard(place):
                row = dict(zip(headings, cells, strict=False))
                predicate = row["relationshiplabel"] if "labelname1" in headings else None
                if is_attribute := (predicate or "").lower() == "is":
                    report.note("attributes left out, such as 'table is wooden'", place)
                ends = [""] if predicate is None else ["1"] if is_attribute else ["1", "2"]
                images.add(cells[table.columns.images[0]], (place, predicate, [thing(row, e) for e in ends]))
        for image_id in images:
            rows: dict[_Thing, int] = {}
            found, relations = images[image_id], []
            for _, predicate, things in found:
                subject, *target = (rows.setdefault(each, len(rows)) for each in things)
                relations += [(subject, predicate, box) for box in target]
            piece = Piece(image_id, found[0][0], boxes=np.array([box for _, box in rows]), relative=True)
            piece.labels = [name for name, _ in rows]
            piece.relations = relations if "labelname1" in headings else None
            with report.guard(piece.place, image_id):
                yield piece.checked()
