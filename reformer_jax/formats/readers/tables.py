"""Captions and image sizes as rows: CSV, TSV, JSON, Parquet and Flickr's token files. Also lists of images."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import json_stream, records, text
from reformer_jax.formats.parsing.ids import id_from_json, id_from_text, image_key
from reformer_jax.formats.parsing.piece import Context, Piece
from reformer_jax.formats.parsing.report import TITLE_ROWS, Report
from reformer_jax.formats.photos import PHOTO_SUFFIX
from reformer_jax.scene import names_a_split

TOKEN_LINE = re.compile(r"\s*+([^\t\",;]{1,500}?)(?:#[a-z]+)?#[0-9]++(?:[\t ]\s*+(.*))?$")
# A file's name or a word with a digit, blanks, and text with a letter.
_NAME = rf'[^\t",;|]{{1,200}}?{PHOTO_SUFFIX.pattern[:-1]}|(?=\S*[0-9])[\w./\\-]++'
SPACED_LINE = re.compile(rf"\s*+({_NAME})[ \xa0]++(?![,;|])(?=.*[^\W\d])(.*)", re.IGNORECASE)
_LINES_A_ROW = 500


class Layout(NamedTuple):
    """Of a table. Its rows start at the line `start`."""

    delimiter: str
    start: int
    width: int
    columns: records.Columns
    header: Sequence[str] | None = None


def read_tokens(pattern: re.Pattern[str], path: Path, context: Context) -> Iterator[Piece]:
    """Lines of `NAME.jpg#0<tab>A caption .`, or of a name, blanks and a caption."""
    for place, line in text.rows(path, context.report, lambda s: pattern.match(s) or _is_id(s.split()[0])):
        with context.report.guard(place):
            if not (row := pattern.match(line)):
                raise UserError(f"{line[:80]!r} is not a name and a caption, like the others. Mend it.")
            caption = (row.groups()[-1] or "").strip()
            # The original never quotes a caption, though some begin with a quote. A spreadsheet does.
            if re.fullmatch(r'"(?:[^"]|"")*"', caption) and not caption.startswith('" '):
                caption = caption[1:-1].replace('""', '"')
            elif "\t" in caption:
                raise UserError("the line has more than two columns. Remove the others, or add a header.")
            yield Piece(id_from_text(row[1]), place, captions=[caption]).checked()


def find_table(lines: Sequence[tuple[int, str]]) -> Layout | None:
    """The layout that a file's first lines show, by a header or else by a row that starts with an image."""
    for number, line in lines:
        readings = [(delimiter, _cells(line, delimiter) or line.split(delimiter)) for delimiter in "\t,;|"]
        for delimiter, cells in readings:
            columns = records.columns(*cells)
            lists_splits = len(cells) == 2 and "split" in columns.others
            if columns.usable or (columns.images and (lists_splits or has_class_codes(cells))):
                return Layout(delimiter, number + 1, len(cells), columns, cells)
        for delimiter, cells in sorted(readings, key=lambda row: len(row[1][0])):
            while len(cells) > 2 and not cells[-1]:
                cells = cells[:-1]
            if len(cells) == 3 and all(re.fullmatch(r"[0-9.]+", cell) for cell in cells[1:]):
                return Layout(delimiter, number, 3, records.columns("image", "width", "height"))
            if len(cells) == 2 and _is_id(cells[0]) and not _is_id(cells[1]):
                heading = "split" if names_a_split(cells[1]) else "caption"
                return Layout(delimiter, number, 2, records.columns("image", heading))
            if len(cells) > 2 and _is_id(cells[0]):
                return None
    return None


def has_class_codes(header: Sequence[str] | None) -> bool:
    """Whether it is that of Open Images' boxes or relations."""
    names = {records.plain(heading).rstrip("1") for heading in header or ()}
    return names >= {"labelname", "xmin"}


def read_table(table: Layout, path: Path, context: Context) -> Iterator[Piece]:
    image = table.columns.images[0]
    for place, cells in rows(table, path, context.report):
        with context.report.guard(place, cells[image] or None if image < len(cells) else None):
            if len(cells) <= max([image, *table.columns.captions[:1]]) or any(cells[table.width :]):
                raise UserError(
                    f"the row has {len(cells)} cells, not {table.width}. "
                    f"Put a caption that holds {table.delimiter!r} or a line break in double quotes."
                )
            cells += [""] * (table.width - len(cells))
            yield records.from_values(table.columns, cells, place, context.report, typed=False)


def rows(table: Layout, path: Path, report: Report) -> Iterator[tuple[str, list[str]]]:
    """Rows of one or more lines. A quote left open never swallows the rows after it."""

    def goes_on(line: str) -> bool:
        cells = line.split(table.delimiter)
        return len(cells) < table.width or not _is_id(cells[table.columns.images[0]].strip(' "'))

    lines = text.lines(path, report)
    while first := next(lines, None):
        number, line = first
        place = f"{path}, line {number}"
        if not line.strip(f" \t\x1a{table.delimiter}") or (number == table.start - 1 and table.header):
            continue
        if number < table.start:
            report.note(TITLE_ROWS, place)
            continue
        if (cells := _cells(line, table.delimiter)) is None:
            lines, ahead = itertools.tee(lines)
            following = itertools.takewhile(goes_on, (s for _, s in itertools.islice(ahead, _LINES_A_ROW)))
            for taken, row in enumerate(itertools.accumulate(following, "{}\n{}".format, initial=line)):
                if cells := _cells(row, table.delimiter):
                    next(itertools.islice(lines, taken, taken), None)
                    break
            del ahead, following  # Or they would hold on to the rest of the file.
        if cells is None and table.delimiter in ",;":
            report.bad(f'{place}: {line[:80]!r} has a quote that is not closed. In a cell, write " as "".')
            continue
        cells = cells or [cell.strip() for cell in line.split(table.delimiter)]  # Many TSVs know no quoting.
        if any(cells) and cells != table.header:
            yield place, cells


def _cells(row: str, delimiter: str) -> list[str] | None:
    """None if the quotes do not add up."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE))  # A cell may hold a photograph.
    try:
        cells = next(csv.reader([row.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None
    return [cell.strip() for cell in cells]


def _is_id(cell: str) -> bool:
    name = cell.partition("#")[0]
    return bool(PHOTO_SUFFIX.search(name) or re.fullmatch(r"(COCO_\w+_)?[0-9]+(\.0+)?", name))


def read_ids(path: Path, context: Context) -> Iterator[Piece]:
    """A list of images: one a line, Karpathy's `FILE ID` lines, or a JSON list."""
    if text.start(path)[:1] == "[":
        for _, image_id, place in json_stream.items(path, context.report):
            with context.report.guard(place):
                yield Piece(id_from_json(image_id), place).checked()
        return
    for index, (place, line) in enumerate(text.rows(path, context.report)):
        name = line.strip(' \t,;"\x1a')
        if name.startswith("# ") or (index == 0 and records.columns(name).images):
            continue
        words = name.split()
        if len(words) == 2 and image_key(words[0]) == image_key(words[1]):
            name = words[1]
        with context.report.guard(place):
            yield Piece(id_from_text(name or line), place)


def read_list(path: Path, context: Context) -> Iterator[Piece]:
    """A JSON list, alone, under "data", or under each split's name."""
    for key, item, place in json_stream.items(path, context.report, ("data", *records.SPLITS)):
        if key in ("", "data", *records.SPLITS):
            with context.report.guard(place):
                fields = {"split": key} | item if key in records.SPLITS else item
                yield records.from_item(fields, place, context.report)


def read_lines(path: Path, context: Context) -> Iterator[Piece]:
    for place, line in text.rows(path, context.report):
        with context.report.guard(place):
            yield records.from_item(json_stream.parse(line), place, context.report)


def read_mapping(path: Path, context: Context) -> Iterator[Piece]:
    """`{ID: FIELDS}`, `{ID: [W, H]}` or `{ID: [CAPTION, ...]}`."""
    for image_id, value, place in json_stream.items(path, context.report):
        with context.report.guard(place, image_id):
            if isinstance(value, list) and len(value) == 2 and not isinstance(value[0], str | dict):
                value = {"width": value[0], "height": value[1]}
            fields = value if isinstance(value, dict) else {"caption": value}
            yield records.from_item(fields | {"image_id": image_id}, place, context.report)


def read_parquet(path: Path, context: Context) -> Iterator[Piece]:
    """A table as Hugging Face hosts it."""
    for number, row in enumerate(records.named_parquet_rows(path), 1):
        with context.report.guard(place := f"{path}, row {number}"):
            yield records.from_item(row, place, context.report)
