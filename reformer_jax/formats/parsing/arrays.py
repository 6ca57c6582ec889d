"""Arrays out of base64, `.npy` and `.npz`, with sizes checked before memory is taken and no pickle run."""

import math
import tokenize
from pathlib import Path
from typing import IO, Any

import numpy as np
import pybase64
from jaxtyping import Shaped
from numpy.lib import format as npy

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import safe_pickle, text
from reformer_jax.formats.parsing.report import MAX_BOXES

MAX_BYTES = 128 * 2**20  # In one image's array, once unpacked.


def check_box_count(count: int) -> int:
    """The count, if an image may have that many boxes."""
    if not 0 <= count <= MAX_BOXES:
        raise UserError(f"it has {count:,} boxes, and the limit is {MAX_BOXES:,}. Keep the best ones.")
    return count


def check_fractions(values: tuple[float, ...]) -> tuple[float, ...]:
    """The values, if they can be fractions of an image. Boxes often stray a little."""
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise UserError(f"{str(values)[:80]} are not fractions. Divide pixels by the image's size.")
    return values


def from_base64(
    cell: str, name: str, dtype: str, rows: int, columns: int | None = None
) -> Shaped[np.ndarray, "rows columns"]:
    """A little-endian array of `rows` rows, as wide as `columns` says or as the data allows."""
    cell = cell.strip()
    if cell.startswith("b'") and cell.endswith("'"):  # Python 3 wrote the bytes with str().
        cell = cell[2:-1]
    try:
        data = pybase64.b64decode(cell, validate=True)
    except ValueError as error:
        raise UserError(f"{name} is cut off or is not base64 ({error}). Download the file again.") from None
    size = np.dtype(dtype).itemsize
    width = columns or len(data) // max(rows * size, 1)
    if len(data) != rows * width * size or (rows and not width):
        problem = f"{name} has {len(data):,} bytes, which does not fit {rows} boxes"
        raise UserError(f"{problem}. The row is cut off, or its count is wrong.")
    return np.frombuffer(data, dtype).reshape(rows, width)


def read_npy(file: IO[bytes], name: str) -> Any:
    """The array in an open `.npy`. A pickled one may hold plain data and arrays only."""
    try:
        version = npy.read_magic(file)
        header = npy.read_array_header_1_0 if version[0] == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = header(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError):
        raise UserError(f"{name} is not a NumPy array. Write it with numpy.save.") from None
    if dtype.hasobject:
        return safe_pickle.loads(file.read(MAX_BYTES), safe_pickle.NUMPY, name)
    size = math.prod(shape) * dtype.itemsize
    if not 0 <= size <= MAX_BYTES:
        problem = f"{name} has the shape {shape}, past the limit of {MAX_BYTES:,} bytes an image"
        raise UserError(f"{problem}. Give each image a file of its own.")
    data = file.read(size)
    if len(data) != size:
        raise UserError(f"{name} is cut off. Write or download it again.")
    return np.frombuffer(bytearray(data), dtype).reshape(shape, order="F" if fortran_order else "C")


def load_npy(path: Path) -> Any:
    with text.reading(path), open(path, "rb") as file:
        return read_npy(file, str(path))
