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
from reformer_jax.formats.parsing import text
from reformer_jax.runtime.files import local_path

# The 840B file has a few "words" with spaces, such as ". . .".
_ROW = re.compile(r"(.+?)((?: ++[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE](?:-[0-9]++|\+?[0-2]?[0-9]))?)++)")
_WORD2VEC_HEADER = re.compile(r"[0-9]+ +[0-9]+")


def read_glove(path: str | os.PathLike[str], words: Iterable[str]) -> dict[str, Float[np.ndarray, " width"]]:
    """The vectors of those `words` that the file has. A path may go on into a zip: `glove.6B.zip/NAME.txt`."""
    vectors: dict[str, np.ndarray] = {}
    wanted, width, path = set(words), 0, local_path(path)
    file, member = (path.parent, path.name) if path.parent.is_file() else (path, _largest_member(path))
    for number, line in text.lines(file, member=member):
        line = line.replace("\t", " ").strip(" ")
        unwanted = width and line.partition(" ")[0] not in wanted and line.count(" ") >= width
        if unwanted or not line or (not width and _WORD2VEC_HEADER.fullmatch(line)):
            continue
        row = _ROW.fullmatch(line)
        if not row or len(values := row[2].split()) != (width := width or len(values)):
            problem = f"{line[:40]!r} is not a word and {width or 'its'} finite numbers"
            raise UserError(f"{path}, line {number}: {problem}. Give a whole GloVe text file.")
        if row[1] in wanted:
            vectors.setdefault(row[1], np.array(values, np.float32))
    if not width:
        raise UserError(f"{path} is empty. Download it again.")
    return vectors


def _largest_member(path: Path) -> str | None:
    """Of a zip with several widths, the widest."""
    if not zipfile.is_zipfile(path):
        return None
    with text.reading(path), zipfile.ZipFile(path) as archive:
        name = max(archive.namelist(), key=lambda name: archive.getinfo(name).file_size, default=None)
    logging.getLogger(__name__).info("Reading %s, the largest file in %s.", name, path)
    return name
