"""The two HDF5 layouts: Meshed-Memory's detections, and VG150's graphs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import arrays, json_stream, text
from reformer_jax.formats.parsing.ids import id_from_text
from reformer_jax.formats.parsing.piece import Context, Piece, size_in
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers.numpy_files import add_class_probabilities
from reformer_jax.formats.readers.region_tsv import BOTTOM_UP

_CORRUPT_IMAGES = (1592, 1722, 4616, 4617)  # In image_data.json, but without a row in VG-SGG.h5.
_SCALE = 1024


def is_vg150(path: Path) -> bool:
    with _open(path) as file:
        return "img_to_first_box" in file


def read_meshed_memory(path: Path, context: Context) -> Iterator[Piece]:
    """`ID_features`, `ID_boxes` and `ID_cls_prob` for each image. It holds no image sizes."""
    with _open(path) as file:
        for name in file:
            stem, _, kind = str(name).replace("_cls_prob", "_boxes").rpartition("_")
            if kind not in ("features", "boxes"):
                context.report.note("HDF5 entries ignored", f"{path}, {name}")
            elif kind == "boxes" and f"{stem}_features" not in file:
                context.report.bad(f"{path}, {name}: {stem}_features is missing. Download the file again.")
            if kind != "features":
                continue
            piece = Piece(id_from_text(stem), f"{path}, {name}", feature_source=BOTTOM_UP)
            with context.report.guard(piece.place, piece.id):
                piece.features = _array(file, name)
                if f"{stem}_boxes" in file:
                    piece.boxes = _array(file, f"{stem}_boxes")
                if f"{stem}_cls_prob" in file:
                    add_class_probabilities(piece, _array(file, f"{stem}_cls_prob"), path, context)
                yield piece.checked()


def read_vg150(path: Path, context: Context) -> Iterator[Piece]:
    """`VG-SGG.h5`, with the names in `VG-SGG-dicts.json` and the ids and sizes in `image_data.json`."""
    dicts, image_data = (context.companion(path, name) for name in ("*dicts*.json*", "*image_data*.json*"))
    names = {key: value for key, value, _ in json_stream.items(dicts)}
    with _open(path) as file, Report().guard(f"{path} with {dicts} and {image_data}"):
        labels, predicates = names["idx_to_label"], names["idx_to_predicate"]
        columns = ("split", "img_to_first_box", "img_to_last_box", "img_to_first_rel", "img_to_last_rel")
        rows = list(zip(*(_array(file, name).tolist() for name in columns), strict=True))
        tables = [_array(file, name) for name in (f"boxes_{_SCALE}", "labels", "relationships", "predicates")]
        images = [
            (item["image_id"], size_in(item), item.get("file_name"))
            for _, item, _ in json_stream.items(image_data)
        ]
        if len(images) != len(rows):
            images = [image for image in images if image[0] not in _CORRUPT_IMAGES]
        if len(images) != len(rows):
            remedy = "They are matched by position, so give the image_data.json that it was made from."
            raise UserError(f"it has {len(rows):,} images, and the image data {len(images):,}. {remedy}")
    for index, ((image_id, size, file_name), (split, *spans)) in enumerate(zip(images, rows, strict=True)):
        piece = Piece(image_id, f"{path}, row {index}", size, file_name=file_name)
        with context.report.guard(piece.place, image_id):
            piece.split = {0: "train", 1: "val", 2: "test"}[split]
            boxes, classes = (_span(table, *spans[:2]) for table in tables[:2])
            pairs, kinds = (_span(table, *spans[2:]) for table in tables[2:])
            piece.boxes = _corners(boxes, size or (0, 0))
            piece.labels = [labels[str(label)] for label in classes.ravel().tolist()]
            piece.relations = [
                (subject - spans[0], predicates[str(kind)], target - spans[0])
                for (subject, target), kind in zip(pairs.tolist(), kinds.ravel().tolist(), strict=True)
            ]
            yield piece.checked()


def _span(table: np.ndarray, first: int, last: int) -> np.ndarray:
    if first < 0:
        return table[:0]
    if not first <= last + 1 <= len(table):
        raise UserError(f"it points at rows {first} to {last} of {len(table)}. Download the file again.")
    arrays.check_box_count(last + 1 - first)
    return table[first : last + 1]


def _corners(centred: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    """Truncates and clips as the benchmark's loader does, since published recalls rest on those boxes."""
    start = np.trunc(centred[:, :2] - centred[:, 2:] / 2)
    corners = np.concatenate([start, start + centred[:, 2:]], axis=1) * max(size) / _SCALE
    return np.clip(corners, 0, np.tile(size, 2) - 1)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[h5py.File]:
    with text.reading(path, KeyError, UnicodeDecodeError), h5py.File(path, "r", locking=False) as file:
        yield file


def _array(file: h5py.File, name: str) -> Any:
    try:
        link = file.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink) or file[name].external or file[name].is_virtual:
            raise UserError(f"{name} points into another file. Name that file itself.")
        if file[name].nbytes > arrays.MAX_BYTES:
            raise UserError(f"{name} is past the limit of {arrays.MAX_BYTES:,} bytes. Check the file.")
        return file[name][()]
    except OSError as error:
        raise UserError(f"{name} is damaged ({error}). Download the file again.") from None
