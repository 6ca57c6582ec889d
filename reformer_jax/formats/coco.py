"""COCO's captions, instances and results, and Karpathy's split files, which share their outer shape."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import json_stream
from reformer_jax.formats.context import Context
from reformer_jax.formats.groups import Groups
from reformer_jax.formats.ids import image_key
from reformer_jax.formats.piece import Piece, number, size_in

LISTS = ("images", "annotations", "categories")


def read(path: Path, context: Context, *, annotations: bool = True) -> Iterator[Piece]:
    """A piece for each image entry and each caption, then one for each image's boxes."""
    report, categories, captioned = context.report, {}, False
    with Groups() as boxes:
        for key, item, place in json_stream.items(path, report, LISTS):
            if key not in (*LISTS, "") or (key == "annotations" and not annotations):
                continue
            with report.guard(place, _id_in(key, item)):
                if key == "categories":
                    categories[int(item["id"])] = item["name"]
                elif key == "images":
                    yield _image(item, place, context)
                    boxes.add(image_key(_id_in(key, item)), (_id_in(key, item), place, None))
                elif "caption" in item:
                    captioned = True
                    yield Piece(item["image_id"], place, captions=_captions(item)).checked()
                else:
                    boxes.add(image_key(item["image_id"]), (item["image_id"], place, _box(item)))
        context.categories.update(categories)
        for key in boxes if annotations else ():
            entries = boxes[key]
            found = [box for *_, box in entries if box]
            # An instances file vouches for images without a box. A captions file says nothing of boxes.
            if found or (categories and not captioned):
                image_id, place, _ = next((entry for entry in entries if entry[2]), entries[0])
                with report.guard(place, image_id):
                    yield _regions(Piece(image_id, place), found, categories, path, context)


def _id_in(key: str, item: Any) -> Any:
    names = ("cocoid", "id", "filename", "file_name") if key == "images" else ("image_id",)
    return next((item[name] for name in names if name in item), None) if isinstance(item, dict) else None


def _image(item: dict[str, Any], place: str, context: Context) -> Piece:
    piece = Piece(_id_in("images", item), place, size=size_in(item), split=item.get("split"))
    if file_name := item.get("file_name", item.get("filename")):
        piece.file_name = str(file_name)
    piece.captions = [s["raw"] if "raw" in s else " ".join(s["tokens"]) for s in item.get("sentences", ())]
    if piece.split == "restval":
        context.report.note("restval images put in train", piece.id)
        piece.split = "train"
    return piece.checked()


def _captions(item: dict[str, Any]) -> list[str]:
    return item["caption"] if isinstance(item["caption"], list) else [item["caption"]]


def _box(item: dict[str, Any]) -> tuple[Any, ...]:
    if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
        raise UserError(f"its bbox is {str(item['bbox'])[:80]}. Give x, y, width, height.")
    x, y, width, height = (number(value, "bbox") for value in item["bbox"])
    if not (width >= 0 and height >= 0 and np.isfinite(x + y + width + height)):
        raise UserError(f"its bbox is {item['bbox']}. Give x, y, and a width and height of 0 or more.")
    category = number(item["category_id"], "category_id")
    if not category.is_integer():
        raise UserError(f"its category_id is {category}. Give a whole number.")
    score = number(item["score"], "score") if "score" in item else None
    return (x, y, x + width, y + height), int(category), score


def _regions(
    piece: Piece, found: list[Any], categories: dict[int, str], path: Path, context: Context
) -> Piece:
    corners, classes, scores = zip(*found, strict=True) if found else ((), (), ())
    piece.boxes = np.array(corners)
    if unknown := categories and set(classes) - categories.keys():
        raise UserError(f"it has the category_id {min(unknown)}, which the categories lack. Add it there.")
    piece.labels = (
        [categories[c] for c in classes] if categories else context.class_names(path, classes, coco=True)
    )
    if any(score is not None for score in scores):
        if None in scores:
            raise UserError("only some of its boxes have a score. Give each one, or none.")
        piece.scores = np.array(scores)
    return piece.checked()
