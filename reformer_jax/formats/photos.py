"""Photographs: files, PIL images and arrays, all read as upright 8-bit RGB."""

import contextlib
import dataclasses
import functools
import io
import logging
import lzma
import os
import re
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageOps

from reformer_jax.errors import UserError
from reformer_jax.runtime.files import local_path, reason

MAX_PIXELS = 250_000_000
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
FORMAT_NAMES = ", ".join(FORMATS)
# These begin as a TIFF does, and Pillow would read only their small preview.
_RAW_SUFFIX = re.compile(r"\.(dng|nef|nrw|cr2|arw|sr2|srw|pef|erf|3fr|iiq)$", re.IGNORECASE)
# Where systems and file servers keep thumbnails, deleted files and snapshots.
HIDDEN = re.compile(
    r"\.(?!\.$).*|__MACOSX|@(eaDir|__thumb|Recycle|Recently-Snapshot)|[#$](recycle(\.bin)?|snapshot)", re.I
)
# Pillow's decoders, its EXIF parser and archives raise all of these on damaged files.
DAMAGE = (
    *(OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, RuntimeError, OverflowError),
    *(struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile),
)

logger = logging.getLogger(__name__)
_limit_lock = threading.Lock()
pillow_heif.register_heif_opener()


@dataclasses.dataclass(frozen=True)
class PhotoFile:
    """The photograph at `path`, or the `member` of the archive there. Two with one `copy_key` are copies."""

    id: str | int
    path: Path
    member: str = ""
    open_member: Callable[[], IO[bytes]] | None = None
    copy_key: object = None

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    def open(self) -> IO[bytes]:
        return self.open_member() if self.open_member else self.path.open("rb")


Stored = str | os.PathLike[str] | PhotoFile
Photo = Stored | Image.Image | np.ndarray


def is_photo(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a file that begins as a photograph does, whatever its name."""
    try:
        if not Path(path).is_file():  # Peeking into a pipe would eat its first bytes.
            return False
        with open(path, "rb") as file:
            return bool(_SIGNATURE.match(file.read(12)))
    except OSError:
        return False


def counts_as_photo(path: Path) -> bool:
    """By its name or its content, so that a damaged one is reported when it is read."""
    return bool(PHOTO_SUFFIX.search(path.name)) or (not _RAW_SUFFIX.search(path.name) and is_photo(path))


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth, but for what is `HIDDEN`."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename} cannot be listed ({error.strerror}). Check its permissions.")

    visited = set()
    for parent, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if os.path.realpath(parent) in visited:  # Links may lead in a circle.
            subfolders.clear()
            continue
        visited.add(os.path.realpath(parent))
        subfolders[:] = sorted(name for name in subfolders if not HIDDEN.fullmatch(name))
        yield from (Path(parent, name) for name in sorted(names) if not HIDDEN.fullmatch(name))


def photos_in(folder: Path) -> list[Path]:
    files = set(files_in(folder))
    if not (photos := sorted(filter(counts_as_photo, files))):
        raise UserError(f"{folder} holds no photographs ({FORMAT_NAMES}). Give a folder that does.")
    if others := sorted(file for file in files - set(photos) if file.suffix not in (".txt", ".caption")):
        logger.info("Passed over %d files that are not photographs, as %s is.", len(others), others[0])
    return photos


def photo_id(photo: Photo, position: int) -> str | int:
    """A file's name, or for a picture in memory its position among the others."""
    return _as_file(photo).id if isinstance(photo, PhotoFile | str | os.PathLike) else position


def read_photo(photo: Photo) -> Image.Image:
    """The picture as a viewer shows it: turned as its EXIF tag says, in sRGB, and transparent parts white.

    An array is height by width, with up to 4 channels last, of 8-bit or 16-bit integers, or of floats
    from 0 to 1.

    Raises:
        UserError: if the picture is damaged, or has more than `MAX_PIXELS` pixels.
    """
    if not isinstance(photo, PhotoFile | str | os.PathLike | Image.Image):
        photo = _from_array(np.asarray(photo))
    with _opened(photo) as image:
        # Large ones take turns, which also bounds the memory.
        is_large = image.width * image.height > MAX_PIXELS / 4
        with _without_pillows_limit() if is_large else contextlib.nullcontext():
            image.load()
            return _upright(_in_rgb(image), image)


def photo_size(photo: Stored, upright: bool = True) -> tuple[int, int]:
    """The width and height that `read_photo` gives, or else those before the EXIF tag turns it."""
    with _opened(photo) as image, contextlib.suppress(*DAMAGE):
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if is_turned and upright != (image.format == "TIFF"):  # Pillow has turned a TIFF's size already.
            return image.height, image.width
    return image.size


def _as_file(photo: Stored) -> PhotoFile:
    return photo if isinstance(photo, PhotoFile) else PhotoFile(Path(photo).name, local_path(photo))


@contextlib.contextmanager
def _opened(photo: Stored | Image.Image) -> Iterator[Image.Image]:
    """Reads only the header. Whatever goes wrong inside the block is worded too."""
    name = "the picture" if isinstance(photo, Image.Image) else str(_as_file(photo))
    if _RAW_SUFFIX.search(name):
        raise UserError(f"{name} is a camera's raw file. Export it as a JPEG or a TIFF.")
    try:
        with contextlib.ExitStack() as stack:
            if not isinstance(photo, Image.Image):
                file = stack.enter_context(_as_file(photo).open())
                with _without_pillows_limit():
                    photo = Image.open(file, formats=list(FORMATS))
            if photo.width * photo.height > MAX_PIXELS:
                raise UserError(f"{name} has more than {MAX_PIXELS // 10**6} million pixels. Scale it down.")
            if photo.width * photo.height == 0:
                raise UserError(f"{name} has no pixels. Give one that has some.")
            yield photo
    except UserError:
        raise
    except Image.UnidentifiedImageError as error:
        remedy = f"Convert it to one of {FORMAT_NAMES}, or unpack it if it is an archive"
        raise UserError(f"{name} is not a readable photograph. {remedy}.") from error
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"{name} cannot be opened ({error.strerror}). Check the path.") from error
    except (*DAMAGE, Image.DecompressionBombError) as error:
        raise UserError(
            f"{name} is damaged or unusual ({reason(error)}). Replace it, or leave it out."
        ) from error


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """`MAX_PIXELS` is the limit here. Pillow's is the whole process's, so it is put back."""
    with _limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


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
    profile = image.info.get("icc_profile")
    if image.mode == "I" and np.asarray(image).max() < 256:
        image = image.convert("L")
    elif image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, which is nearly all white.
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.mode == "F":
        levels = np.asarray(image)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its pixels are floats outside 0 to 1")
        image = _from_array(levels)
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
    transform = _to_srgb(profile, mode) if isinstance(profile, bytes) else None
    colours = transform.apply(image.convert(mode)) if transform else image.convert("RGB")
    if image.mode != "RGBA":
        return colours
    white = Image.new("RGB", image.size, "white")
    white.paste(colours, mask=image)
    return white


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself. Also for a profile that is damaged or of another mode, which viewers ignore."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.indices((16,) * 3, np.uint8).reshape(3, 64, 64).T * 17).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 4 else None


def _upright(image: Image.Image, original: Image.Image) -> Image.Image:
    """Turns `image` as the original's tag says, and drops the tag, so that reading twice turns once."""
    # `exif_transpose` also rewrites the other tags, and fails on damaged ones, so it is shown only this one.
    with contextlib.suppress(*DAMAGE):  # Viewers show a picture with unreadable EXIF as it is stored.
        exif, tag = Image.Exif(), ExifTags.Base.Orientation
        exif[tag] = original.getexif().get(tag, 1)
        image.info = {"exif": exif.tobytes()}
        ImageOps.exif_transpose(image, in_place=True)
    image.info = {}
    return image
