"""Named fields about one image, wherever they stand: a table's row, an item of a JSON list, a JSON line."""

import ast
import contextlib
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import text
from reformer_jax.formats.parsing.ids import id_from_json, id_from_text
from reformer_jax.formats.parsing.piece import Piece, size_in
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.photos import PHOTO_SUFFIX

SPLITS = ("train", "val", "valid", "validation", "dev", "test")
# Headings without case, blanks or punctuation. Of several, the earliest here counts.
_IMAGE = """imageid cocoid image imagename imagefile imagefilename imagepath filename file filepath path img imgid
    imgname imgpath photo photoid picture images id name"""
_CAPTION = """caption captions sentence comment description text raw reference references sentencesraw sentences
    captionstr txt"""
_PREDICTION = re.compile(
    "(model)?(caption|text)?((?P<sure>pred(ict(ion|ed)?)?|generated|hyp(othesis|otheses)?|(?<=model)(caption|output))"
    "|candidate|generation|output|result)s?(caption|text|sentence)?"
)
_SIZES = {"width": "width imagew imgw imagewidth w", "height": "height imageh imgh imageheight h"}
_OTHERS = {**_SIZES, "split": "split"}
_WORDS = re.compile(r"\w \w")
_FLAGS = ("isrejected", "isprecanned", "rejected", "precanned")
_PRINTED_PICTURE = re.compile(r"""\{['"](bytes|path)|b['"]|<PIL|.{1000}""")
_PRINTED_LIST = re.compile(
    r"""\[\s*((np\.str_\(|['"{]).*)?\]|\{['"].*\}|\(['"].*['"],(\s*['"].*['"])?\)""", re.DOTALL
)
_ARRAY = re.compile(r"array\((\[.*\])(,\s*dtype=.*)?\)", re.DOTALL)
# NumPy prints no commas between strings, which Python would then join into one.
_STRING = re.compile(r"""(?:np\.str_(\())?("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(\s+(?=['"]))?""")


class Columns(NamedTuple):
    """Where each thing stands among a record's values. Of `images`, `ids` hold numbers and `names` files."""

    images: Sequence[int]
    captions: Sequence[int]
    others: Mapping[str, int]
    ids: Sequence[int]
    names: Sequence[int]
    flags: Sequence[int]
    prediction: int | None
    rest: Mapping[int, str]

    @property
    def has_text(self) -> bool:
        return bool(self.captions) or self.prediction is not None

    @property
    def usable(self) -> bool:
        return bool(self.images and (self.has_text or self.others.keys() >= _SIZES.keys()))


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


@functools.lru_cache(maxsize=64)
def columns(*headings: str) -> Columns:
    names = list(map(plain, headings))

    def find(choices: Sequence[str]) -> list[int]:
        return [names.index(name) for name in choices if name in names]

    stems = [name.rstrip("0123456789") for name in names]
    kind = next((name for name in _CAPTION.split() if name in stems), None)
    captions = [at for at, stem in enumerate(stems) if stem == kind]
    captions.sort(key=lambda at: (len(names[at]), names[at]))
    others = {key: found[0] for key, words in _OTHERS.items() if (found := find(words.split()))}
    images = find(_IMAGE.split())
    ids, files = ([at for at in images if re.search(end, names[at])] for end in ("id$", ".name$|file$"))
    # Beside a "caption", a "result" may be anything.
    guesses = {at: match for at, name in enumerate(names) if (match := _PREDICTION.fullmatch(name))}
    predicted = [at for at in guesses if guesses[at]["sure"] or kind in (None, "reference", "references")]
    prediction = predicted[0] if len(predicted) == 1 else None
    rest = {at: heading for at, heading in enumerate(headings) if at not in (*images, *captions)}
    return Columns(images, captions, others, ids, files, find(_FLAGS), prediction, rest)


def from_values(at: Columns, values: Sequence[Any], place: str, report: Report, typed: bool = True) -> Piece:
    """`typed` values come from JSON or Parquet. A table's cells are all text."""
    image, alias = _image_and_alias(at, values, typed)
    if image is None:
        raise UserError("the row names no image. Name it on every row.")
    others = {key: values[column] for key, column in at.others.items() if values[column] not in ("", None)}
    piece = Piece(image, place, size_in(others), alias=alias)
    piece.split = str(others.get("split", "")).lower() or None
    cells = [values[column] for column in at.captions]
    piece.captions = _unflagged([cell for cell in cells if cell] or cells[:1], at, values, place, report)
    piece.vouched = bool(at.flags)
    piece.caption = None if at.prediction is None else _prediction(values[at.prediction], place, report)
    read = None if piece.caption is None else at.prediction
    piece.unread = tuple(
        name for c, name in at.rest.items() if c != read and _WORDS.search(str(values[c]), 0, 200)
    )
    return piece.checked()


def _prediction(cell: Any, place: str, report: Report) -> str | None:
    if cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    with contextlib.suppress(UserError, KeyError):  # It may be a class's number, or anything else.
        match captions_in(cell, place, report):
            case [str(caption)]:
                return caption
    return None


def _image_and_alias(at: Columns, values: Sequence[Any], typed: bool) -> tuple[Any, str | int | None]:
    """A file name is the image, and a number beside it only an alias."""
    images = {column: _image(values[column], typed) for column in at.images}
    images = {column: image for column, image in images.items() if image not in ("", None)}
    name = next((image for image in images.values() if PHOTO_SUFFIX.search(str(image))), None)
    if name is None and any(column in images for column in at.ids):
        name = next((v for c, v in images.items() if c in at.names or re.search(r"/\d+$", str(v))), None)
    alias = next((images[column] for column in at.ids if images.get(column, name) != name), None)
    return name or next(iter(images.values()), None), alias if name and isinstance(alias, str | int) else None


def from_item(item: Mapping[str, Any], place: str, report: Report) -> Piece:
    if not (at := columns(*item)).usable:
        raise KeyError("caption" if at.images else "image_id")
    return from_values(at, list(item.values()), place, report)


def captions_in(value: Any, place: str, report: Report) -> list[Any]:
    """Out of a string, an object, a list of either, or such a list as JSON, Python or NumPy prints it."""
    if isinstance(value, str) and _PRINTED_LIST.fullmatch(value := _unwrapped(value)):
        value = _parse_printed(value)
    if isinstance(value, dict):
        at, values = columns(*value), list(value.values())
        cells = [values[column] for column in at.captions] or [" ".join(value["tokens"])]
        return _unflagged(cells, at, values, place, report)
    if not isinstance(value, list | tuple):
        return [value]
    return [caption for item in value for caption in captions_in(item, place, report)]


def _unwrapped(cell: str) -> str:
    return array[1] if (array := _ARRAY.fullmatch(cell)) else cell


def _parse_printed(cell: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(cell)
    try:
        return ast.literal_eval(_STRING.sub(lambda m: f"{m[1] or ''}{m[2]}{',' if m[3] else ''}", cell))
    except (ValueError, SyntaxError, MemoryError):
        raise UserError(f'{cell[:60]!r} is a broken list. Write it as ["one caption", "another"].') from None


def _unflagged(cells: list[Any], at: Columns, values: Sequence[Any], place: str, report: Report) -> list[Any]:
    """A flag is for all of a record's captions, or is a list with one for each."""
    captions = captions_in(cells, place, report)
    flagged = [False] * len(captions)
    for column in at.flags:
        marks = re.findall(r"[\w.]+", str(values[column]).lower()) or [""]
        marks = marks * len(captions) if len(marks) == 1 else marks
        flagged = [old or new in ("true", "1", "1.0", "yes") for old, new in zip(flagged, marks, strict=True)]
    report.note("captions left out that their file flags as rejected or precanned", place, sum(flagged))
    return [caption for caption, is_flagged in zip(captions, flagged, strict=True) if not is_flagged]


def _image(value: Any, typed: bool) -> Any:
    """Hugging Face keeps a photograph as its bytes and its path, of which either may be missing."""
    if isinstance(value, dict | bytes):
        return value.get("path") if isinstance(value, dict) else None
    if isinstance(value, str) and _PRINTED_PICTURE.match(value):
        return (path := re.search(r"""['"]path['"]: ?['"]([^'"]+)""", value)) and path[1]
    return id_from_json(value) if typed else id_from_text(re.sub(r"(#[a-z]+)?#[0-9]+$", "", value))


def photos_in_parquet(path: Path) -> Iterator[tuple[str | int, bytes]]:
    """The id and the photograph of each row that has one."""
    for row, named in zip(_parquet_rows(path, photos=True), named_parquet_rows(path), strict=True):
        if photo := _photo_in(row):
            yield _image_of(named), photo


def named_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The rows without their photographs. Where names are missing, or fit two photographs, a hash is the name."""
    names = [_image_of(row) for row in _parquet_rows(path, photos=False)]
    hashes: list[str | None] = [None] * len(names)
    if None in names or len(set(names)) < len(names):
        photos = map(_photo_in, _parquet_rows(path, photos=True))
        hashes = [f"photo-{hashlib.sha256(photo).hexdigest()[:16]}" if photo else None for photo in photos]
    pairs = {pair for pair in zip(names, hashes, strict=True) if None not in pair}
    clash = len(dict(pairs)) < len(pairs)
    for row, name, hashed in zip(_parquet_rows(path, photos=False), names, hashes, strict=True):
        if hashed and (clash or name is None):
            row = {key: value for key, value in row.items() if not columns(key).images} | {"image": hashed}
        yield row


def _parquet_rows(path: Path, photos: bool) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    with text.reading(path, pyarrow.ArrowException), pyarrow.parquet.ParquetFile(path) as file:
        wanted = None if photos else [c.path for c in file.schema if not c.path.endswith(".bytes")]
        for batch in file.iter_batches(16 if photos else 256, columns=wanted):
            yield from batch.to_pylist()


def _image_of(row: Mapping[str, Any]) -> Any:
    image, _ = _image_and_alias(columns(*row), list(row.values()), typed=True)
    return image if isinstance(image, str | int) else None


def _photo_in(row: Mapping[str, Any]) -> bytes | None:
    """That of a column named like an image comes first, as others may hold masks."""
    cells = (row[key] for key in sorted(row, key=lambda key: not columns(key).images))
    contents = (cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells)
    return next((content for content in contents if isinstance(content, bytes)), None)
