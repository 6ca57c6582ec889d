"""Streams the text of a file, however it was compressed, encoded or given line ends."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import yaml
from charset_normalizer import from_bytes

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.report import TITLE_ROWS, Report

ZIP_MAGIC = b"PK\x03\x04"
MAX_LINE = 64 * 2**20  # Characters, also of a JSON item. A TSV row of 100 x 2048 features has 1.1 million.
_CHUNK = 2**14
_WEB_PAGE = re.compile(r"\s*<(!doctype|html|head|body|\?xml|!--|meta|script|title)", re.IGNORECASE)
# Nearly any bytes pass for Windows-1252. These are whole words of another code page, or UTF-8's accents.
_GARBLED = re.compile(rb"[\xc0-\xff][\xa1-\xff]{3}|(?:[\x81-\x83].){3}|[a-z]\xc3[\xa0-\xbf]")
# Only in UTF-16 and UTF-32 do NULs stand between letters. UTF-8's mark or 8 plain bytes rule those out.
_WIDE = re.compile(rb"\xff\xfe|\xfe\xff|(?!\xef\xbb\xbf|[ -~]{8}).*?\0[^\0]\0", re.DOTALL)
_BINARY = re.compile(r"[\x01-\x08]|\A.*\0{8}")  # The padding is a tar file's, for one.


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], *damage: type[Exception]) -> Iterator[None]:
    """Words the failures of opening and unpacking a file. `damage` is what else its library raises."""
    damage += (OSError, EOFError, zlib.error, zipfile.BadZipFile, RuntimeError)
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except (IsADirectoryError, PermissionError, NotADirectoryError) as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Name a file that you may read.") from None
    except damage as error:
        raise UserError(f"{path} is damaged or cut off ({error}). Download or copy it again.") from None


def parts(path: Path, report: Report | None = None, member: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number and a closing "\\n", long ones in several parts. `member` is a file in a zip."""
    number = 1
    try:
        with reading(path), open(path, "rb") as packed, _unpacked(packed, member) as file:
            for chunk in _decoded(path, file, report):
                if "\0" in chunk:
                    number += chunk.count("\n", 0, chunk.index("\0"))
                    remedy = "Remove it, or download the file again."
                    raise UserError(f"{path}, line {number} holds a NUL character (a zero byte). {remedy}")
                begin = 0
                while end := chunk.find("\n", begin) + 1:
                    yield number, chunk[begin:end]
                    number, begin = number + 1, end
                yield number, chunk[begin:]
    except UnicodeDecodeError as error:
        number += error.object[: error.start].count(b"\n")
        problem = "is not text in UTF-8, UTF-16 or Windows-1252, or mixes them"
        raise UserError(f"{path}, line {number} {problem}. Check the file, and save it as UTF-8.") from None


def lines(path: Path, report: Report | None = None, member: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, and without its end."""
    begun, length = [], 0
    for number, part in parts(path, report, member):
        begun.append(part)
        if (length := length + len(part)) > MAX_LINE:
            raise too_long(f"{path}, line {number}")
        if part.endswith("\n"):
            yield number, "".join(begun)[:-1]
            begun, length = [], 0
    if length:
        yield number, "".join(begun)


def whole(path: Path, report: Report | None = None) -> str:
    """All of a small file."""
    with reading(path):
        if path.stat().st_size > MAX_LINE:
            raise too_long(str(path))
    return "\n".join(line for _, line in lines(path, report))


def read_yaml(path: Path) -> Any:
    """Every value stays text, as a class may be named `no`."""
    try:
        return yaml.load(whole(path), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not YAML ({' '.join(str(error).split())}). Mend it.") from None


def too_long(place: str) -> UserError:
    return UserError(f"{place} is longer than the limit of {MAX_LINE:,} characters. Is this the right file?")


def filled_lines(path: Path, report: Report | None = None) -> Iterator[tuple[int, str]]:
    """The lines that hold more than blanks and a spreadsheet's empty cells."""
    return ((number, line) for number, line in lines(path, report) if not re.fullmatch(r'[\s,;"\x1a]*', line))


def rows(path: Path, report: Report, is_row: Callable[[str], object] = bool) -> Iterator[tuple[str, str]]:
    """Each filled line after its place. Those above the first that `is_row` are a title or a header."""
    started = False
    for number, line in filled_lines(path, report):
        if started := started or bool(is_row(line)):
            yield f"{path}, line {number}", line
        else:
            report.note(TITLE_ROWS, f"{path}, line {number}")


def start(path: Path) -> str:
    """The start of the first line that is not blank. Refuses what a failed download leaves."""
    first = next((part for _, part in parts(path) if part.strip()), "").strip()
    if _WEB_PAGE.match(first):
        raise UserError(
            f"{path}, line 1: this is a web page or XML, not data. A download that hit a quota or a login "
            "leaves one. Open it in a browser to see why, and download the file again."
        )
    if first.startswith("version https://git-lfs"):
        raise UserError(f"{path}, line 1: this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return first


def _decoded(path: Path, file: IO[bytes] | gzip.GzipFile, report: Report | None) -> Iterator[str]:
    """The text in blocks, with "\\n" for any line end."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder: Any = None
    for block, data in enumerate(iter(lambda: file.read(_CHUNK), b"")):
        # ASCII reads the same in all of them, so the first block with anything else decides.
        while not decoder and data[-1] > 127 and (rest_of_letter := file.read(4)):
            data += rest_of_letter
        if not decoder and (not data.isascii() or (block == 0 and b"\0" in data)):
            decoder = codecs.getincrementaldecoder(encoding := _encoding(path, data, block == 0, report))()
        if decoder and encoding == "cp1252" and (garbled := _GARBLED.search(data)):
            raise UnicodeDecodeError(encoding, data, *garbled.span(), "garbled")
        yield newlines.decode(decoder.decode(data) if decoder else data.decode())
    yield newlines.decode(decoder.decode(b"", final=True) if decoder else "", final=True)


def _encoding(path: Path, sample: bytes, is_start: bool, report: Report | None) -> str:
    is_wide = is_start and b"\0" in sample and _WIDE.match(sample)
    allowed = ["utf_16", *(("utf_16_le", "utf_16_be", "utf_32") if is_wide else ("utf_8", "cp1252"))]
    # Base64 and JSON look like noise, so noise rules nothing out.
    matches = from_bytes(sample, cp_isolation=allowed, threshold=100, preemptive_behaviour=False)
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if b"\0" in sample and (match is None or _BINARY.search(str(match))):
        raise UserError(f"{path} is binary, in no format that is read here. If it is an archive, unpack it.")
    if match and match.encoding == "cp1252" and report:
        report.note("files read as Windows-1252, since they are not UTF-8", path)
    return "utf_8_sig" if match is None or match.encoding == "utf_8" else match.encoding


def _unpacked(file: io.BufferedReader, member: str | None) -> IO[bytes] | gzip.GzipFile:
    if (magic := file.peek(4)[:4]) != ZIP_MAGIC:
        return gzip.open(file) if magic[:2] == b"\x1f\x8b" else file
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)]
    if "[Content_Types].xml" in names:
        raise UserError(f"{file.name} is an Office document. Save it as CSV (UTF-8).")
    if member not in names and (member or len(names) != 1):
        raise UserError(f"{file.name} holds {', '.join(names[:5]) or 'nothing'}. Unzip it, and name a file.")
    return archive.open(member or names[0])
