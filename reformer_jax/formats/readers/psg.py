"""OpenPSG's `psg.json`. The boxes are read, and the masks are not."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reformer_jax.formats.parsing import json_stream
from reformer_jax.formats.parsing.ids import id_from_text, image_key
from reformer_jax.formats.parsing.piece import Context, Piece, integer, name_of, number, relations_in, size_in
from reformer_jax.formats.parsing.report import Report


def read(path: Path, context: Context) -> Iterator[Piece]:
    """The photographs are COCO's, while `image_id` is Visual Genome's. The names come after the graphs."""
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
                if integer(thing.get("bbox_mode", 0), "bbox_mode") == 1:  # x, y, width, height
                    box[2:] += box[:2]
            piece.labels = [name_of(labels, thing["category_id"], "category") for thing in things]
            piece.relations = relations_in(item["relations"], predicates)
            yield piece.checked()
