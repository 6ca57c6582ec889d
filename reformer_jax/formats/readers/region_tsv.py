"""Region features as rows of base64: bottom-up with 6 columns, LXMERT's 10, and Oscar's and VinVL's."""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.feature_source import BOTTOM_UP
from reformer_jax.formats.parsing import arrays, json_stream, text
from reformer_jax.formats.parsing.ids import id_from_text
from reformer_jax.formats.parsing.piece import Context, Piece, integer, number, size_in

OSCAR = "oscar-vinvl"

_ID = r"\s*+[^\t]{1,500}?"
_NUMBER = r' *+"?[0-9.]++"? *+'
_BASE64 = r""" *+"?(?:b')?[A-Za-z0-9+/]{10}"""
BOTTOM_UP_ROW = re.compile(rf"{_ID}([\t,;]){_NUMBER}\1{_NUMBER}\1(?:(?:{_NUMBER}\1)?{_BASE64}|\1*0\1\1$)")
OSCAR_ROW = re.compile(rf'{_ID}\t(?:"?\{{\s*"|"?\[\s*[{{\]]|[0-9]+\t[A-Za-z0-9+/]{{32}})')
_BOX_COLUMNS = 6  # Oscar's features end in x1/W, y1/H, x2/W, y2/H, w/W, h/H.


def read_bottom_up(path: Path, context: Context) -> Iterator[Piece]:
    """Both layouts. Width and height swap places between them."""
    pieces = ((piece, np.shape(piece.features)[1]) for piece in _bottom_up_rows(path, context))  # type: ignore[arg-type]
    # A row cut at an unlucky place still decodes, to narrower features. The first few rows show it up.
    first = list(itertools.islice(pieces, 5))
    usual = max((width for _, width in first), default=0)
    for piece, width in itertools.chain(first, pieces):
        with context.report.guard(piece.place, piece.id):
            if piece.box_count and width != (usual := usual or width):
                cause = "The row is cut off, or comes from another extractor."
                raise UserError(f"its features are {width} wide, and other rows' {usual}. {cause}")
            yield piece


def _bottom_up_rows(path: Path, context: Context) -> Iterator[Piece]:
    delimiter, columns = "", 0
    for place, line in text.rows(path, context.report, partial(_starts_like, BOTTOM_UP_ROW)):
        if not delimiter and (row := BOTTOM_UP_ROW.match(line)):
            delimiter = row[1]
        cells = [cell.strip().strip('"') for cell in line.split(delimiter or "\t")]
        with context.report.guard(place, id_from_text(cells[0])):
            # A row of 10 that is cut after 6 has base64 where the short layout has its count.
            layout = 6 if len(cells) > 3 and re.fullmatch("[0-9.]+", cells[3]) else 10
            if len(cells) < layout or any(cells[layout:]) or layout != (columns or layout):
                cause = "It is cut off, or runs into the next. Download the file again."
                raise UserError(f"the row has {len(cells)} columns, not {columns or '6 or 10'}. {cause}")
            width, height = cells[1:3] if layout == 6 else cells[2:0:-1]
            boxes, corners, features = cells[layout - 3 : layout]
            piece, count = Piece(id_from_text(cells[0]), place, feature_source=BOTTOM_UP), _count(boxes)
            piece.size = number(width, "width"), number(height, "height")
            piece.boxes = arrays.from_base64(corners, "boxes", "<f4", count, 4)
            piece.features = arrays.from_base64(features, "features", "<f4", count)
            if layout == 10:
                classes = arrays.from_base64(cells[3], "objects_id", "<i8", count, 1)
                piece.labels = context.class_names(path, classes[:, 0].tolist())
                piece.scores = arrays.from_base64(cells[4], "objects_conf", "<f4", count, 1)[:, 0]
            columns = layout
            yield piece.checked()


def read_oscar(path: Path, context: Context) -> Iterator[Piece]:
    """Feature files, label files, image sizes, and the scene graph benchmark's `predictions.tsv`."""
    for place, line in text.rows(path, context.report, partial(_starts_like, OSCAR_ROW)):
        image_id, _, rest = line.strip().partition("\t")
        piece = Piece(id_from_text(image_id.strip('"')), place)
        with context.report.guard(place, piece.id):
            if rest[:1].isdigit():
                _add_features(piece, *rest.partition("\t")[::2])
            else:
                value = json_stream.parse(rest[1:-1].replace('""', '"') if rest[:1] == '"' else rest)
                if isinstance(value, dict) and "features" in value:
                    _add_features(piece, value["num_boxes"], value["features"])
                elif isinstance(value, list) and len(value) == 1 and "height" in value[0]:
                    piece.size = size_in(value[0])
                elif isinstance(value, list):
                    _add_objects(piece, value)
                else:
                    piece.size = size_in(value, "image_w", "image_h")
                    _add_objects(piece, value["objects"])
                    if value.get("relations"):
                        context.report.note_once("files whose detector's own relations are ignored", path)
            yield piece.checked()


def _add_features(piece: Piece, boxes: Any, cell: str) -> None:
    count = _count(boxes)
    values = arrays.from_base64(cell, "features", "<f4", count)
    corners = values[:, -_BOX_COLUMNS:-2] if count else np.zeros((0, 4))
    if count and (values.shape[1] <= _BOX_COLUMNS or np.abs(corners - 0.5).max() > 0.75):
        raise UserError("its features do not end in a box as fractions of the image. The row is cut off.")
    piece.boxes, piece.relative = corners, True
    piece.features, piece.feature_source = values[:, :-_BOX_COLUMNS], OSCAR


def _add_objects(piece: Piece, objects: list[dict[str, Any]]) -> None:
    def column(name: str) -> Any:
        return [item[name] for item in objects] if not objects or name in objects[0] else None

    arrays.check_box_count(len(objects))
    piece.labels = [item["class"] for item in objects]
    piece.boxes, piece.scores = column("rect"), column("conf")
    if cells := column("feature"):
        piece.features = np.concatenate([arrays.from_base64(cell, "feature", "<f4", 1) for cell in cells])
        piece.feature_source = OSCAR


def _count(cell: Any) -> int:
    return arrays.check_box_count(integer(cell, "num_boxes"))


def _starts_like(row: re.Pattern[str], line: str) -> bool:
    """Even a broken row is no title or header."""
    return len(line) > 500 or bool(row.match(line) or re.match(r"\S*[0-9]\t", line))
