"""Finds the photographs in files, folders, archives and Parquet tables, and gives each an id of its own."""

import contextlib
import dataclasses
import functools
import io
import mmap
import os
import re
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from reformer_jax.errors import UserError
from reformer_jax.formats import photos
from reformer_jax.formats.parsing.records import photos_in_parquet
from reformer_jax.formats.photos import PhotoFile
from reformer_jax.runtime import files

_ARCHIVE = re.compile(r"\.(zip|parquet|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
_unpacking = threading.Lock()


def find_photos(paths: Iterable[str | os.PathLike[str] | PhotoFile]) -> list[PhotoFile]:
    """Each once. Ids are file names, unless two are equal: then all have as many folders as tell them apart."""
    found: dict[object, PhotoFile] = {}
    for path in paths:
        for photo in [path] if isinstance(path, PhotoFile) else _found_in(files.local_path(path)):
            # The shards of a table may repeat a photograph, once for each of its captions.
            found.setdefault(photo.copy_key or os.path.abspath(str(photo)), photo)
    named = list(found.values())
    if len({photo.id for photo in named}) == len(named):
        return named
    places = [Path(os.path.abspath(str(photo))).parts for photo in named]
    common, depth = len(os.path.commonprefix(places)), 2  # noqa: RUF071 (they are tuples)
    while len({place[-depth:] for place in places}) < len(set(places)):
        depth += 1
    ids = ("/".join(place[common:][-depth:]) for place in places)
    return [dataclasses.replace(photo, id=name) for photo, name in zip(named, ids, strict=True)]


def holds_several(path: Path) -> bool:
    return path.is_dir() or bool(_ARCHIVE.search(path.name))


def names_photos(path: Path) -> bool:
    """Whether `path` is a folder, a photograph, even a damaged one, or an archive with some."""
    if path.is_file() and _ARCHIVE.search(path.name):
        return any(_members(path))
    return path.is_dir() or bool(photos.PHOTO_SUFFIX.search(path.name)) or photos.is_photo(path)


def _found_in(path: Path) -> list[PhotoFile]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a photograph, or a folder of them.")
    if not holds_several(path):
        return [PhotoFile(path.name, path)]
    archives = [path]
    if path.is_dir():
        # Archives that lie beside photographs are mostly those that they came from.
        if any(map(photos.counts_as_photo, photos.files_in(path))):
            return [PhotoFile(file.name, file) for file in photos.photos_in(path)]
        archives = sorted(file for file in photos.files_in(path) if _ARCHIVE.search(file.name))
    if not (found := [photo for archive in archives for photo in _members(archive)]):
        raise UserError(f"{path} holds no photographs ({photos.FORMAT_NAMES}). Give something that does.")
    return found


def _members(path: Path) -> Iterator[PhotoFile]:
    if path.suffix.lower() == ".zip":
        with _reading(path):
            try:  # macOS writes UTF-8 without saying so.
                archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
            except UnicodeDecodeError:
                archive = zipfile.ZipFile(path)
        for member in filter(_is_photo_name, archive.namelist()):
            yield _member(path, member, functools.partial(archive.open, member))
        return
    for index, (name, content) in enumerate(_stream(path)):
        opener = functools.partial(_open_unpacked, path, path.stat().st_mtime_ns, index)
        if path.suffix.lower() == ".parquet":  # Its ids are those that its captions get.
            yield PhotoFile(name, path, str(name), opener, copy_key=(name, zlib.crc32(content)))
        else:
            yield _member(path, str(name), opener)


def _member(path: Path, name: str, opener: Callable[[], IO[bytes]]) -> PhotoFile:
    name = name.replace("\\", "/")
    return PhotoFile(name.rpartition("/")[2], path, name, opener)


def _is_photo_name(name: str) -> bool:
    parts = Path(name.replace("\\", "/")).parts
    return bool(photos.PHOTO_SUFFIX.search(name)) and not any(map(photos.HIDDEN.fullmatch, parts))


def _stream(path: Path) -> Iterator[tuple[str | int, bytes]]:
    if path.suffix.lower() == ".parquet":
        yield from photos_in_parquet(path)
        return
    with _reading(path), tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and _is_photo_name(member.name) and (file := archive.extractfile(member)):
                yield member.name, file.read()


def _open_unpacked(path: Path, version: int, index: int) -> IO[bytes]:
    with _unpacking:
        content, ends = _unpacked(path.absolute(), version)
    return io.BytesIO(content[ends[index] : ends[index + 1]])


@functools.lru_cache(maxsize=4)
def _unpacked(path: Path, version: int) -> tuple[mmap.mmap, list[int]]:
    """These can only be read from the start, so their photographs go into a temporary file."""
    with files.writing(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
        ends = [file.write(b"\0")]  # An empty file cannot be mapped.
        for _, content in _stream(path):
            ends.append(ends[-1] + file.write(content))
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), ends


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*photos.DAMAGE, tarfile.TarError) as error:
        problem = f"{path} cannot be read as an archive ({files.reason(error)})"
        raise UserError(f"{problem}. Download it again, or unpack it.") from error
