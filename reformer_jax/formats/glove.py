"""GloVe word vectors as text: plain, gzipped or zipped."""

import logging
import os
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats import text

logger = logging.getLogger(__name__)

_WORD2VEC_HEADER = re.compile(r"[0-9]+\s+[0-9]+\s*")


def read_glove(path: str | os.PathLike[str], words: Iterable[str]) -> dict[str, Float[np.ndarray, " width"]]:
    """The vectors of those `words` that the file has.

    Of a zip with several widths the widest is read, unless the path goes on into it, as in
    `glove.6B.zip/glove.6B.100d.txt`.
    """
    vectors: dict[str, np.ndarray] = {}
    wanted, width = set(words), 0
    file, member = _locate(Path(path))
    for number, line in text.lines(file, member=member):
        if not line.strip() or (not width and _WORD2VEC_HEADER.fullmatch(line)):
            continue
        line = line.replace("\t", " ").strip(" ")
        width = width or _width(line, f"{path}, line {number}")
        word = line.partition(" ")[0]
        if word not in wanted and line.count(" ") >= width:
            continue
        cells = [cell for cell in line.split(" ") if cell]
        if len(cells) > width + 1 and _trailing_numbers(cells) == width:
            continue  # The 840B file has a few "words" with spaces, such as ". . .".
        if len(cells) != width + 1 or _trailing_numbers(cells) != width:
            raise UserError(
                f"{path}, line {number}: {word[:40]!r} does not have {width}  finite numbers. "
                "The file is cut off or damaged: download it again."
            )
        vectors.setdefault(word, np.array(cells[1:], np.float32))
    if not width:
        raise UserError(f"{path} is empty. Download it again.")
    return vectors


def _width(line: str, place: str) -> int:
    if width := _trailing_numbers([cell for cell in line.split(" ") if cell]):
        return width
    raise UserError(f"{place}: {line[:60]!r} is not a word and its numbers. Give a GloVe text file.")


def _trailing_numbers(cells: list[str]) -> int:
    for count, cell in enumerate(reversed(cells[1:])):
        try:
            if not abs(float(cell)) < 1e38:
                return count
        except ValueError:
            return count
    return len(cells) - 1


def _locate(path: Path) -> tuple[Path, str | None]:
    file, member = (path.parent, path.name) if path.parent.is_file() else (path, None)
    try:
        if not zipfile.is_zipfile(file):
            return path, None
        with zipfile.ZipFile(file) as archive:
            names = sorted(text.zip_members(archive), key=lambda name: archive.getinfo(name).file_size)
    except text.UNREADABLE as error:
        raise text.unreadable(file, error) from None
    if not names or (member and member not in names):
        raise UserError(f"{file} holds {', '.join(names) or 'nothing'}. Name a text file of vectors in it.")
    if not member and len(names) > 1:
        logger.info("Reading %s, the largest file in %s.", names[-1], file)
    return file, member or names[-1]
