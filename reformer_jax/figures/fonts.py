"""How wide text is, and which installed fonts have its letters. A browser finds its own."""

import contextlib
import functools
import logging
import unicodedata

from PIL import ImageFont

FONTS = ("Helvetica", "Arial", "Liberation Sans", "Arimo")  # They share the widths that `text_width` gives.
_BUNDLED = "DejaVu Sans"  # Matplotlib ships it. It has Greek, Cyrillic, Hebrew and Arabic.
_logger = logging.getLogger(__name__)


def text_width(text: str, size: float) -> float:
    """An estimate that needs no installed font, so that a layout is the same on every machine."""
    return size * sum(map(_ems, text))


def shortened(text: str, size: float, width: float) -> str:
    """`text` with its middle left out if it is wider than `width`. The end tells "dog 1" from "dog 2"."""
    if text_width(text, size) <= width:
        return text
    start, end = text[: min(len(text) - 3, int(width))], text[-3:]
    while start and text_width(f"{start}…{end}", size) > width:
        start = start[:-1]
    return f"{start}…{end}"


@functools.cache
def _ems(letter: str) -> float:
    if letter.isascii():  # Pillow's own font is about as wide as Helvetica.
        return ImageFont.load_default(100).getlength(letter) / 100
    if unicodedata.category(letter) in ("Mn", "Me", "Cf"):
        return 0
    if letter == "…" or unicodedata.east_asian_width(letter) in "WF":
        return 1
    return 0.72 if letter.isupper() else 0.58


def families_for(text: str, *, warn: bool = True) -> dict[str, str]:
    """Font families, each with its file, that between them have every letter of `text` if the machine has such."""
    files = _regular_fonts()
    families = [*[name for name in FONTS if name in files][:1], _BUNDLED]
    missing = {ord(letter) for letter in text if letter.isprintable()}
    for name in dict.fromkeys([*families, *files]):
        if missing and (found := missing & _letters(files[name])):
            missing -= found
            families.append(name)
    if missing and warn:
        _logger.warning(
            "No installed font has the letters %r, so a PNG or PDF shows boxes for them. Install one, such as "
            "Noto Sans, and remove Matplotlib's font list (fontlist-*.json); or write HTML.",
            "".join(map(chr, sorted(missing)))[:20],
        )
    return {name: files[name] for name in families}


@functools.cache
def _regular_fonts() -> dict[str, str]:
    """A file for each family, sans-serif ones first. "Last Resort" has a placeholder for every letter."""
    from matplotlib import font_manager  # It is slow to import, and text and pages do without.

    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name))
    regular = [font for font in fonts if font.style == "normal" and font.weight in (400, "normal")]
    return {font.name: font.fname for font in regular if "LastResort" not in font.name.replace(" ", "")}


@functools.cache
def _letters(file: str) -> frozenset[int]:
    from matplotlib import font_manager

    with contextlib.suppress(OSError, RuntimeError):  # Removed since it was listed, or of bitmaps only.
        return frozenset(font_manager.get_font(file).get_charmap())
    return frozenset()
