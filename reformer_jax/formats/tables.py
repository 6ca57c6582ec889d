"""Captions and image sizes as text: CSV, TSV and Flickr's token files. Also the lists that name a split."""

import collections
import csv
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from reformer_jax.errors import UserError
from reformer_jax.formats import json_stream, text
from reformer_jax.formats.context import Context
from reformer_jax.formats.ids import PHOTO_SUFFIX, id_from_text, image_key
from reformer_jax.formats.piece import Piece, size_in
from reformer_jax.formats.report import Report

# Headings without case, blanks or punctuation. Of several, the earliest here counts.
_IMAGE = (
    "imageid cocoid image imagename imagefile imagefilename imagepath filename file filepath path img imgid "
)
_IMAGE += "imgname imgpath photo photoid picture images id name"
_CAPTION = "caption captions sentence comment description text raw reference"
_SIZES = {"width": "width imagew imgw imagewidth w", "height": "height imageh imgh imageheight h"}
_DELIMITERS = "\t,;|"
_TOKEN_LINE = re.compile(r"\s*+([^\t\",;]{1,500}?)#[0-9]++(?:[\t ]\s*+(.*))?$")
_CAPTION_NUMBER = re.compile(r"#[0-9]+$")
_MAX_LINES_A_ROW = 50


@dataclasses.dataclass(frozen=True)
class Table:
    """Which column holds what. The rows start at the line `start`."""

    delimiter: str
    start: int
    width: int
    image: int = 0
    captions: Sequence[int] = ()
    others: dict[str, int] = dataclasses.field(default_factory=dict)
    header: Sequence[str] | None = None


def is_token_line(line: str) -> bool:
    return bool(_TOKEN_LINE.match(line))


def read_tokens(path: Path, context: Context) -> Iterator[Piece]:
    """Lines of `NAME.jpg#0<tab>A caption .`"""
    started = False
    for number, line in text.filled_lines(path, context.report):
        place, row = f"{path}, line {number}", _TOKEN_LINE.match(line)
        started = started or bool(row) or _is_id(line.split()[0])
        if not started:
            context.report.note("title and header rows passed over", place)
            continue
        with context.report.guard(place):
            if not row:
                raise UserError(f"{line[:80]!r} is not a name, #, a number, a tab and a caption. Mend it.")
            caption = (row[2] or "").strip()
            # The original never quotes a caption, though some begin with a quote. A spreadsheet does.
            if re.fullmatch(r'"(?:[^"]|"")*"', caption) and not caption.startswith('" '):
                caption = caption[1:-1].replace('""', '"')
            elif "\t" in caption:
                raise UserError("the line has more than two columns. Remove the others, or add a header.")
            yield Piece(id_from_text(row[1]), place, captions=[caption]).checked()


def find_table(lines: Sequence[tuple[int, str]]) -> Table | None:
    """The layout that a file's first lines show, by a header or else by a row that starts with an image."""
    for number, line in lines:
        rows = [(delimiter, _cells(line, delimiter) or line.split(delimiter)) for delimiter in _DELIMITERS]
        for delimiter, cells in rows:
            if table := _by_header(cells, delimiter, number):
                return table
        for delimiter, cells in sorted(rows, key=lambda row: len(row[1][0])):
            while len(cells) > 2 and not cells[-1]:
                cells = cells[:-1]
            if len(cells) == 3 and all(re.fullmatch(r"[0-9.]+", cell) for cell in cells[1:]):
                return Table(delimiter, number, 3, others={"width": 1, "height": 2})
            if len(cells) == 2 and _is_id(cells[0]) and not _is_id(cells[1]):
                return Table(delimiter, number, 2, captions=[1])
            if len(cells) > 2 and _is_id(cells[0]):
                return None
    return None


def _by_header(cells: list[str], delimiter: str, number: int) -> Table | None:
    names = [_heading(cell) for cell in cells]

    def column(choices: str) -> int | None:
        return next((names.index(name) for name in choices.split() if name in names), None)

    stems = [name.rstrip("0123456789") for name in names]
    kind = next((name for name in _CAPTION.split() if name in stems), None)
    captions = [index for index, stem in enumerate(stems) if stem == kind]
    captions.sort(key=lambda index: (len(names[index]), names[index]))
    others = {
        key: at for key, words in {**_SIZES, "split": "split"}.items() if (at := column(words)) is not None
    }
    image = column(_IMAGE)
    if image is None or not (captions or others.keys() >= _SIZES.keys()):
        return None
    return Table(delimiter, number + 1, len(cells), image, captions, others, cells)


def read_table(table: Table, path: Path, context: Context) -> Iterator[Piece]:
    """A piece for each row."""
    for place, cells in _rows(table, path, context.report):
        if cells == table.header:
            continue
        image = _CAPTION_NUMBER.sub("", cells[table.image]) if table.image < len(cells) else ""
        with context.report.guard(place, image or None):
            if len(cells) <= max([table.image, *table.captions[:1]]) or any(cells[table.width :]):
                raise UserError(
                    f"the row has {len(cells)} cells, not {table.width}. "
                    f"Put a caption that holds {table.delimiter!r} or a line break in double quotes."
                )
            if not image:
                raise UserError("the row names no image. Name it on every row.")
            cells += [""] * (table.width - len(cells))
            others = {name: cells[column] for name, column in table.others.items() if cells[column]}
            captions = [cells[column] for column in table.captions]
            captions = [caption for caption in captions if caption] or captions[:1]
            piece = Piece(id_from_text(image), place, size_in(others), captions=captions)
            piece.split = others.get("split", "").lower().replace("restval", "train") or None
            yield piece.checked()


def _rows(table: Table, path: Path, report: Report) -> Iterator[tuple[str, list[str]]]:
    """Rows of one or more lines. A quote left open never swallows the rows after it."""
    lines = text.lines(path, report)
    pending: collections.deque[tuple[int, str]] = collections.deque()
    while first := pending.popleft() if pending else next(lines, None):
        number, line = first
        place = f"{path}, line {number}"
        if not line.strip(f" \t\x1a{table.delimiter}"):
            continue
        if number < table.start:
            if number < table.start - bool(table.header):
                report.note("title and header rows passed over", place)
            continue
        cells, row = _cells(line, table.delimiter), [first]
        while cells is None and len(row) < _MAX_LINES_A_ROW:
            if not (following := pending.popleft() if pending else next(lines, None)):
                break
            row.append(following)
            parts = following[1].split(table.delimiter)
            if len(parts) >= table.width and _is_id(parts[table.image].strip(' "')):
                break
            cells = _cells("\n".join(line for _, line in row), table.delimiter)
        if cells is None:
            pending.extendleft(reversed(row[1:]))
            if table.delimiter in ",;":
                report.bad(
                    f'{place}: {line[:80]!r} has a quote that is not closed. Write a quote in a cell as "".'
                )
                continue
            cells = [cell.strip() for cell in line.split(table.delimiter)]  # Many TSVs know no quoting.
        if any(cells):
            yield place, cells


def _cells(row: str, delimiter: str) -> list[str] | None:
    """None if the quotes do not add up."""
    try:
        cells = next(csv.reader([row.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    return [cell.strip() for cell in cells]


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _is_id(cell: str) -> bool:
    name = _CAPTION_NUMBER.sub("", cell)
    return bool(PHOTO_SUFFIX.search(name) or re.fullmatch(r"(COCO_\w+_)?[0-9]+", name))


def read_ids(path: Path, context: Context) -> Iterator[Piece]:
    """A list of images: one a line, Karpathy's `FILE ID` lines, or a JSON list."""
    if text.start(path)[:1] == "[":
        for _, image_id, place in json_stream.items(path, context.report):
            with context.report.guard(place):
                yield Piece(image_id, place).checked()
        return
    for index, (number, line) in enumerate(text.filled_lines(path, context.report)):
        name = line.strip(' \t,;"\x1a')
        if name.startswith("# ") or (index == 0 and _heading(name) in _IMAGE.split()):
            continue
        words = name.split()
        if len(words) == 2 and image_key(words[0]) == image_key(words[1]):
            name = words[1]
        yield Piece(id_from_text(name or line), f"{path}, line {number}")
