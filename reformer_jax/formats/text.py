"""Streams the text of a file, however it was compressed, encoded or given line ends."""

import codecs
import contextlib
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from reformer_jax.errors import UserError
from reformer_jax.formats import limits
from reformer_jax.formats.report import Report

ZIP_MAGIC = b"PK\x03\x04"
_CHUNK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|head|body|\?xml|!--|meta|script|title)", re.IGNORECASE)
# Western text has accents among plain letters. Whole words of them are another script's code page.
_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff][\xa1-\xff]{3}|[\x81-\x83].[\x81-\x83].[\x81-\x83]")
UNREADABLE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError, RuntimeError)


def unreadable(path: Path, error: Exception) -> UserError:
    """The message for a file that cannot be opened or unpacked."""
    if isinstance(error, FileNotFoundError):
        return UserError(f"{path} does not exist. Check the path.")
    if isinstance(error, IsADirectoryError | PermissionError | NotADirectoryError):
        return UserError(f"{path} cannot be read: {error.strerror}. Name a file that you may read.")
    return UserError(f"{path} is damaged or cut off ({error}). Download or copy it again.")


def zip_members(archive: zipfile.ZipFile) -> list[str]:
    """The files in a zip, without the ones that macOS adds."""
    return [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)]


def chunks(path: Path, report: Report | None = None, member: str | None = None) -> Iterator[str]:
    """The text in parts, with "\\n" for every line end. `member` picks a file in a zip."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        with _open(path, member) as file:
            for index, text in enumerate(_decode(path, file.read, report)):
                if index == 0:
                    _refuse_impostor(path, text)
                yield newlines.decode(text)
    except UNREADABLE as error:
        raise unreadable(path, error) from None
    yield newlines.decode("", final=True)


def start(path: Path) -> str:
    """The first part of the text, from its first character that is not blank."""
    return next((chunk for chunk in chunks(path) if chunk.strip()), "").lstrip()


def lines(path: Path, report: Report | None = None, member: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, and without its end."""
    number, length = 1, 0
    begun: list[str] = []
    for chunk in chunks(path, report, member):
        *whole, rest = split(chunk, "\n")
        if length + len(whole[0] if whole else rest) > limits.MAX_LINE:
            raise UserError(
                f"{path}, line {number} is longer than the limit of {limits.MAX_LINE:,} characters. "
                "Check that this is the right file, and that it has its line ends."
            )
        for line in whole:
            yield number, "".join([*begun, line]) if begun else line
            number, length, begun = number + 1, 0, []
        begun.append(rest)
        length += len(rest)
    if length:
        yield number, "".join(begun)


def split(text: str, separator: str) -> list[str]:
    """`text.split(separator)` for one character, many times faster where the parts are long."""
    parts, begin = [], 0
    while (end := text.find(separator, begin)) >= 0:
        parts.append(text[begin:end])
        begin = end + 1
    return [*parts, text[begin:]]


def filled_lines(path: Path, report: Report | None = None) -> Iterator[tuple[int, str]]:
    """The lines that hold more than blanks and a spreadsheet's empty cells."""
    return ((number, line) for number, line in lines(path, report) if not re.fullmatch(r'[\s,;"\x1a]*', line))


@contextlib.contextmanager
def _open(path: Path, member: str | None) -> Iterator[IO[bytes] | gzip.GzipFile]:
    with open(path, "rb") as file:
        magic = file.peek(4)[:4]
        if magic[:2] == b"\x1f\x8b":
            with gzip.open(file) as unpacked:
                yield unpacked
        elif magic == ZIP_MAGIC:
            with (
                zipfile.ZipFile(file) as archive,
                archive.open(member or _only_member(path, archive)) as inner,
            ):
                yield inner
        else:
            yield file


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = zip_members(archive)
    if "[Content_Types].xml" in names:
        raise UserError(f"{path} is an Office document. Save it as CSV (UTF-8).")
    if len(names) != 1:
        raise UserError(f"{path} holds {len(names)} files ({', '.join(names[:5])}). Unzip it, and name them.")
    return names[0]


def _decode(path: Path, read: Callable[[int], bytes], report: Report | None) -> Iterator[str]:
    data = read(_CHUNK)
    encoding = _encoding(data)
    decoder: Any = codecs.getincrementaldecoder(encoding)()
    line, only_ascii = 1, True
    while True:
        try:
            if encoding == "cp1252" and not data.isascii() and (other := _OTHER_SCRIPT.search(data)):
                raise UnicodeDecodeError(encoding, data, other.start(), other.end(), "another script")
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            at = line + before.count(b"\n")
            if encoding != "utf-8" or not (only_ascii and before.isascii()):
                raise UserError(
                    f"{path}, line {at} is not text in UTF-8, UTF-16 or Windows-1252, or mixes them. "
                    "Check that this is the right file, and save it as UTF-8."
                ) from None
            # All so far was ASCII, which reads the same in both.
            data, encoding = error.object, "cp1252"
            decoder = codecs.getincrementaldecoder(encoding)()
            if report:
                report.note("files read as Windows-1252, since they are not UTF-8", f"{path}, line {at}")
            continue
        yield text
        if not data:
            return
        line += text.count("\n")
        only_ascii &= text.isascii()
        data = read(_CHUNK)


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if re.match(rb"(?:[^\0]\0){2}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", start) else "utf-8"


def _refuse_impostor(path: Path, start: str) -> None:
    if _WEB_PAGE.match(start):
        raise UserError(
            f"{path}, line 1: this is a web page or XML, not data. A download that hit a quota or a login "
            "leaves one. Open it in a browser to see why, and download the file again."
        )
    if start.startswith("version https://git-lfs"):
        raise UserError(f"{path}, line 1: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if "\0" in start[:1024]:
        raise UserError(f"{path} is binary, in no format that is read here. If it is an archive, unpack it.")
