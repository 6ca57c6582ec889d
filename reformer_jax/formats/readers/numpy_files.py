"""A NumPy file for each image: `cocobu_att`, `cocobu_box`, bottom-up-attention.pytorch and X-modaler."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import arrays, text
from reformer_jax.formats.parsing.ids import id_from_text
from reformer_jax.formats.parsing.piece import Context, Piece, size_in
from reformer_jax.formats.readers.region_tsv import BOTTOM_UP

SUFFIXES = (".npz", ".npy")
_FEATURE_KEYS = ("feat", "z", "x", "features")
_KEYS = (*_FEATURE_KEYS, "bbox", "boxes", "num_bbox", "image_w", "image_h", "cls_prob", "info")


def read(path: Path, context: Context) -> Iterator[Piece]:
    """A file, or those in a folder. The file's name is the image's id."""
    for file in files_in(path) if path.is_dir() else [path]:
        piece = Piece(id_from_text(file.stem), str(file))
        with context.report.guard(piece.place, piece.id):
            with text.reading(file), open(file, "rb") as opened:
                if opened.peek(4)[:4] == text.ZIP_MAGIC:
                    _add_archive(piece, opened, path, context)
                else:
                    _add_array(piece, arrays.read_npy(opened, "the file"))
            yield piece.checked()


def files_in(folder: Path) -> Iterator[Path]:
    names = sorted(file.name for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
    return (folder / name for name in names if not name.startswith("."))


def add_class_probabilities(piece: Piece, probabilities: np.ndarray, path: Path, context: Context) -> None:
    """Labels each box with its likeliest class. Column 0 is the background."""
    piece.labels = context.class_names(path, probabilities[:, 1:].argmax(axis=1).tolist())
    piece.scores = probabilities[:, 1:].max(axis=1)


def _add_array(piece: Piece, array: Any) -> None:
    if array.ndim != 2 and array.shape != (0,):
        remedy = "If this is cocobu_fc, leave it out: give cocobu_att and cocobu_box."
        raise UserError(f"it has the shape {array.shape}, not a row for each box. {remedy}")
    if array.size and array.shape[1] != 4:
        piece.features, piece.feature_source = array, BOTTOM_UP
    else:
        piece.boxes, piece.relative = array, bool(array.size == 0 or array.max() <= 1)


def _add_archive(piece: Piece, file: Any, path: Path, context: Context) -> None:
    found: dict[str, Any] = {}
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        for name in set(names).intersection(_KEYS):
            with archive.open(f"{name}.npy") as member:
                found[name] = arrays.read_npy(member, name)
    if not (key := next((key for key in _FEATURE_KEYS if key in found), None)):
        raise UserError(f"it holds {', '.join(names[:8])}. Name the features {' or '.join(_FEATURE_KEYS)}.")
    piece.features, piece.feature_source = found[key], "bottom-up-pytorch" if key == "x" else BOTTOM_UP
    piece.boxes = found.get("bbox", found.get("boxes"))
    counts = {name: found[name].item() for name in ("image_w", "image_h", "num_bbox") if name in found}
    piece.size = size_in(counts, "image_w", "image_h")
    if counts.get("num_bbox", len(found[key])) != len(found[key]):
        raise UserError(f"num_bbox is {counts['num_bbox']} for {len(found[key])} features. Extract it again.")
    if "cls_prob" in found:
        add_class_probabilities(piece, found["cls_prob"], path, context)
    elif "info" in found and "objects_id" in (info := found["info"].item()):
        piece.labels = context.class_names(path, np.asarray(info["objects_id"]).tolist())
        piece.scores = info.get("objects_conf")
