"""COCO's captions, instances and results, and what shares their shape: Karpathy's splits, and graphs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import json_stream, records
from reformer_jax.formats.parsing.groups import Groups
from reformer_jax.formats.parsing.ids import id_from_json, id_from_text, image_key
from reformer_jax.formats.parsing.piece import Context, Piece, integer, name_of, number, relations_in, size_in

LISTS = ("images", "annotations", "categories", "rel_annotations", "rel_categories")


def read(path: Path, context: Context, *, annotations: bool = True) -> Iterator[Piece]:
    """A piece for each image entry and each caption, then one for each image's boxes and relations."""
    report, captioned = context.report, False
    names: dict[str, dict[int, str]] = {"categories": {}, "rel_categories": {}}
    with Groups() as images:
        for key, item, place in json_stream.items(path, report, LISTS):
            if key not in (*LISTS, "") or (key.endswith("annotations") and not annotations):
                continue
            image_id = _id_in(key, item)
            with report.guard(place, image_id):
                if key in names:
                    names[key][int(item["id"])] = item["name"]
                elif key == "images":
                    yield (piece := _image(item, place, context))
                    images.add(image_key(piece.id), (piece.id, place, None, None))
                elif ("bbox" not in item and records.columns(*item).captions) or "caption" in item:
                    captioned = True
                    yield records.from_item(item, place, report)
                else:
                    parts = (None, item) if key == "rel_annotations" else (_box(item), None)
                    images.add(image_key(item["image_id"]), (id_from_json(image_id), place, *parts))
        context.categories.update(categories := names["categories"])
        for key in images if annotations else ():
            entries = images[key]
            boxes, edges = ([entry[column] for entry in entries if entry[column]] for column in (2, 3))
            # An instances file vouches for images without a box. A captions file says nothing of boxes.
            if boxes or edges or (categories and not captioned):
                image_id, place, *_ = next((entry for entry in entries if entry[2]), entries[0])
                with report.guard(place, image_id):
                    piece = Piece(image_id, place)
                    if edges or names["rel_categories"]:
                        piece.relations = [_relation(edge, boxes, names["rel_categories"]) for edge in edges]
                    yield _regions(piece, boxes, categories, path, context)


def read_reltr(path: Path, context: Context) -> Iterator[Piece]:
    """RelTR's `rel.json`: splits and relations, which count the boxes of COCO files named beside it."""
    listed = {key: value for key, value, _ in json_stream.items(path, lists=records.SPLITS)}
    for split, image, place in json_stream.items(path, context.report, records.SPLITS):
        if split in records.SPLITS:
            with context.report.guard(place):
                names = dict(enumerate(listed["rel_categories"]))
                relations = relations_in(image[1], names)
                yield Piece(id_from_text(image[0]), place, relations=relations, split=split)


def _id_in(key: str, item: Any) -> Any:
    names = ("cocoid", "id", "filename", "file_name") if key == "images" else ("image_id",)
    return next((item[name] for name in names if name in item), None) if isinstance(item, dict) else None


def _image(item: dict[str, Any], place: str, context: Context) -> Piece:
    piece = Piece(id_from_json(_id_in("images", item)), place, size=size_in(item), split=item.get("split"))
    file_name = item.get("file_name") or item.get("filename") or item.get("file_path")
    if file_name and file_name != piece.id:
        piece.file_name = str(file_name)
    elif file_name and isinstance(item.get("imgid"), int):
        piece.alias = item["imgid"]
    piece.captions = records.captions_in(item.get("sentences", []), place, context.report)
    return piece.checked()


def _relation(edge: dict[str, Any], boxes: list[Any], predicates: dict[int, str]) -> tuple[int, str, int]:
    ids = [box[-1] for box in boxes]
    for end in (ends := (edge["subject_id"], edge["object_id"])):
        if ids.count(end) != 1:
            raise UserError(f"a relation names the id {end}, which {ids.count(end)} boxes have. Mend it.")
    return ids.index(ends[0]), name_of(predicates, edge["predicate_id"], "predicate"), ids.index(ends[1])


def _box(item: dict[str, Any]) -> tuple[Any, ...]:
    if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
        raise UserError(f"its bbox is {str(item['bbox'])[:80]}. Give x, y, width, height.")
    x, y, width, height = (number(value, "bbox") for value in item["bbox"])
    if not (width >= 0 and height >= 0 and np.isfinite(x + y + width + height)):
        raise UserError(f"its bbox is {[x, y, width, height]}. Give a width and height of 0 or more.")
    score = number(item["score"], "score") if "score" in item else None
    return (x, y, x + width, y + height), integer(item["category_id"], "category_id"), score, item.get("id")


def _regions(piece: Piece, found: list[Any], names: dict[int, str], path: Path, context: Context) -> Piece:
    corners, classes, scores, _ = zip(*found, strict=True) if found else ((),) * 4
    piece.boxes = np.array(corners)
    named = [name_of(names, category, "category_id") for category in classes if names]
    piece.labels = named if names else context.class_names(path, classes, coco=True)
    if any(score is not None for score in scores):
        if None in scores:
            raise UserError("only some of its boxes have a score. Give each one, or none.")
        piece.scores = np.array(scores)
    return piece.checked()
