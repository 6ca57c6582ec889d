"""Photographs: files, PIL images and arrays, all read as upright 8-bit RGB."""

import contextlib
import logging
import os
import re
import struct
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from reformer_jax.errors import UserError

Photo = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 120_000_000
_CAPTION_SUFFIXES = (".txt", ".caption")
# By Pillow's name for each format: patterns for its files' suffixes, and for their first bytes.
FORMATS = {
    "JPEG": ("jpe?g|jfif", rb"\xff\xd8\xff"),
    "PNG": ("png", rb"\x89PNG\r\n\x1a\n"),
    "WEBP": ("webp", rb"RIFF....WEBP"),
    "TIFF": ("tiff?", rb"II[*+]\0|MM\0[*+]"),
    "GIF": ("gif", rb"GIF8[79]a"),
    "BMP": ("bmp", rb"BM....\0\0\0\0"),
    "AVIF": ("avif", rb"....ftypavi[fs]"),
    "HEIF": ("hei[cf]", rb"....ftyp(?:hei[cxms]|hev[cx]|m[is]f1)"),
}
PHOTO_SUFFIX = re.compile(rf"\.({'|'.join(suffixes for suffixes, _ in FORMATS.values())})$", re.IGNORECASE)
_SIGNATURE = re.compile(b"|".join(start for _, start in FORMATS.values()), re.DOTALL)
_FORMAT_NAMES = ", ".join(FORMATS)
# Pillow's decoders and its EXIF parser raise all of these on damaged files.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, IndexError, struct.error)

logger = logging.getLogger(__name__)
_warnings_lock = threading.Lock()
pillow_heif.register_heif_opener()


def is_photo(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a file that begins as a photograph does, whatever its name."""
    try:
        if not Path(path).is_file():  # Peeking into a pipe would eat its first bytes.
            return False
        with open(path, "rb") as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return False


def find_photos(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The files named, and the photographs at any depth in the folders named, each once.

    A folder's photographs are sorted by path. A file counts if its name or its content says so, so that
    a damaged one is reported when it is read. Hidden files and folders are passed over.
    """
    found: dict[str, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a photograph, or a folder of them.")
        for photo in photos_in(path) if path.is_dir() else [path]:
            found.setdefault(os.path.abspath(photo), photo)
    return list(found.values())


def names_photos(path: Path) -> bool:
    """Whether `path` is a photograph, even a damaged one, or a folder with some."""
    return bool(photos_in(path) if path.is_dir() else PHOTO_SUFFIX.search(path.name) or is_photo(path))


def photo_id(photo: Photo, position: int) -> str | int:
    """A file's name, or for a picture in memory its position among the others."""
    return Path(photo).name if isinstance(photo, str | os.PathLike) else position


def read_photo(photo: Photo) -> Image.Image:
    """The picture as a viewer shows it: turned as its EXIF tag says, in RGB, and transparent parts white.

    An array is height by width, with up to 4 channels last, of 8-bit or 16-bit integers, or of floats
    from 0 to 1.

    Raises:
        UserError: if the picture is damaged, or has more than `MAX_PIXELS` pixels.
    """
    if not isinstance(photo, str | os.PathLike | Image.Image):
        photo = _from_array(np.asarray(photo))
    name = "the picture" if isinstance(photo, Image.Image) else os.fspath(photo)
    too_large = f"{name} has more than {MAX_PIXELS // 10**6} million pixels. Scale it down first."
    try:
        with contextlib.ExitStack() as stack:
            image = photo if isinstance(photo, Image.Image) else stack.enter_context(_open(photo))
            if image.width * image.height > MAX_PIXELS:
                raise UserError(too_large)
            if image.width * image.height == 0:
                raise UserError(f"{name} has no pixels. Give one that has some.")
            image.load()
            return _upright(_in_rgb(image), image)
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except Image.UnidentifiedImageError as error:
        raise UserError(
            f"{name} is not a readable photograph. Convert it to one of {_FORMAT_NAMES}."
        ) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"{name} cannot be opened ({error.strerror}). Check the path.") from error
    except _DAMAGE as error:
        raise UserError(f"{name} is damaged ({error}). Replace it, or leave it out.") from error


def photo_size(path: Path, upright: bool = True) -> tuple[int, int]:
    """The width and height, from the file's header alone."""
    try:
        with _open(path) as photo:
            is_turned = upright and photo.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return photo.size[::-1] if is_turned else photo.size
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable photograph ({error}). Copy it again.") from error


def files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.")

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(parent) in visited:  # Links may lead in a circle.
            subfolders.clear()
            continue
        visited.add(os.path.realpath(parent))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def photos_in(folder: Path) -> list[Path]:
    files = list(files_in(folder))
    photos = sorted(file for file in files if PHOTO_SUFFIX.search(file.name) or is_photo(file))
    if not photos:
        raise UserError(f"{folder} holds no photographs ({_FORMAT_NAMES}). Give a folder that does.")
    if others := sorted(file for file in set(files) - set(photos) if file.suffix not in _CAPTION_SUFFIXES):
        logger.info("Passed over %d files that are not photographs, as %s is.", len(others), others[0])
    return photos


def _open(path: str | os.PathLike[str]) -> Image.Image:
    # Pillow warns from 89 million pixels on, and `MAX_PIXELS` is the limit here.
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(path, formats=list(FORMATS))


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise UserError(f"an array of shape {array.shape} is no picture. Give height, width, then channels.")
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        array = array >> 8
    elif array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255)
    elif not (array.dtype.kind in "iu" and array.min() >= 0 and array.max() <= 255):
        remedy = "Give integers from 0 to 255, or floats from 0 to 1."
        raise UserError(f"this array of {array.dtype} is no picture. {remedy}")
    return Image.fromarray(array.astype(np.uint8))


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "I" and np.asarray(image).max() < 256:
        image = image.convert("L")
    elif image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, which is nearly all white.
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.mode == "F":
        image = _from_array(np.asarray(image))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    """Turns `image` as the original's tag says, and drops the tag, so that reading twice turns once."""
    # `exif_transpose` also rewrites the other tags, and fails on damaged ones, so it is shown only this one.
    with contextlib.suppress(*_DAMAGE):  # Viewers show a picture with unreadable EXIF as it is stored.
        exif, tag = Image.Exif(), ExifTags.Base.Orientation
        exif[tag] = original.getexif().get(tag, 1)
        image.info = {"exif": exif.tobytes()}
        ImageOps.exif_transpose(image, in_place=True)
    image.info = {}
    return image
