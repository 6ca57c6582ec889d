"""Installed fonts for PNG and PDF. A browser finds its own."""

import functools
import logging

from matplotlib import font_manager

from reformer_jax.figures.shapes import FONTS

_logger = logging.getLogger(__name__)
_BUNDLED = "DejaVu Sans"  # Matplotlib ships it. It has Greek, Cyrillic, Hebrew and Arabic.


def families_for(text: str) -> list[str]:
    """Font families that between them have every letter of `text`, if the machine has such."""
    files = _regular_fonts()
    families = [*[name for name in FONTS if name in files][:1], _BUNDLED]
    missing = {ord(letter) for letter in text if letter.isprintable()}
    for name in dict.fromkeys([*families, *files]):
        if not missing:
            break
        if found := missing & _letters(files[name]):
            missing -= found
            families.append(name)
    if missing:
        _logger.warning(
            "No installed font has the letters %r, so a PNG or PDF shows boxes for them. Install one, such as "
            "Noto Sans, and remove Matplotlib's font list (fontlist-*.json); or write HTML.",
            "".join(map(chr, sorted(missing)))[:20],
        )
    return list(dict.fromkeys(families))


@functools.cache
def _regular_fonts() -> dict[str, str]:
    """A file for each family, sans-serif ones first. "Last Resort" has a placeholder for every letter."""
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name))
    return {
        font.name: font.fname
        for font in fonts
        if font.style == "normal"
        and font.weight in (400, "normal")
        and "LastResort" not in font.name.replace(" ", "")
    }


@functools.cache
def _letters(file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(file).get_charmap())
    except (OSError, RuntimeError):  # Removed since it was listed, or of bitmaps only.
        return frozenset()
