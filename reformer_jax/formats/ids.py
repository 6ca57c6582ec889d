"""Image ids, which every format spells in its own way."""

import re
import unicodedata

PHOTO_SUFFIX = re.compile(r"\.(jpe?g|png|gif|bmp|webp|tiff?|heic|avif)$", re.IGNORECASE)
_NUMBERED = re.compile(r"(?:COCO_(?:train|val|test)[0-9]{4}_)?([0-9]+)", re.IGNORECASE)


def image_key(image_id: str | int) -> str:
    """What ids are compared by: no folder, photograph suffix, COCO prefix or leading zeros.

    >>> image_key("val2014/COCO_val2014_000000391895.jpg") == image_key(391895)
    True
    """
    name = PHOTO_SUFFIX.sub("", _folder_and_name(image_id)[1])
    if numbered := _NUMBERED.fullmatch(name):
        return numbered[1].lstrip("0") or "0"
    return name or str(image_id)


def id_from_text(text: str) -> str | int:
    """An id out of a format without types. A plain number becomes an integer, as COCO's tools expect."""
    text = text.strip()
    whole = re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", text)  # pandas writes 7.0 in a column with gaps.
    return int(whole[1]) if whole else text


def name_different_files(first: str | int, second: str | int) -> bool:
    """Whether two ids with one key still spell two files, as a/1.jpg and b/1.jpg, or 1.jpg and 1.png, do."""
    folders, names = zip(_folder_and_name(first), _folder_and_name(second), strict=True)
    if all(folders) and folders[0] != folders[1]:
        return True
    return all(map(PHOTO_SUFFIX.search, names)) and names[0].lower() != names[1].lower()


def _folder_and_name(image_id: str | int) -> tuple[str, str]:
    # macOS writes accents in file names as two code points, and most editors as one.
    path = unicodedata.normalize("NFC", str(image_id)).strip().replace("\\", "/")
    folder, _, name = path.removeprefix("./").rpartition("/")
    return folder, name
