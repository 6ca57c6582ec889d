"""How image ids are spelled, and which spellings are equal. `identity` has the rule that builds on this."""

import re
import unicodedata
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from reformer_jax.errors import UserError
from reformer_jax.formats.photos import PHOTO_SUFFIX
from reformer_jax.scene import names_a_split, split_name

_NUMBERED = re.compile(r"(?:COCO_(?:train|val|test)[0-9]{4}_)?([0-9]+)", re.IGNORECASE)
# Spreadsheets and pandas save 7 as 7.0. Three zeros may be a thousands group instead.
_FRACTION = re.compile(r"(?<=[0-9])[.,](?:00?|0{4,})$")
_SCIENTIFIC = re.compile(r"[1-9]\.[0-9]+[eE]\+[0-9]{1,2}")


def image_key(image_id: str | int) -> str:
    """What ids are compared by: no folder, photograph suffix, COCO prefix, leading zeros or ".0".

    >>> image_key("val2014/COCO_val2014_000000391895.jpg") == image_key(391895)
    True
    """
    name = PHOTO_SUFFIX.sub("", spelling(image_id).rpartition("/")[2])
    if numbered := _NUMBERED.fullmatch(name):
        return numbered[1].lstrip("0") or "0"
    return name or str(image_id)


def spelling(image_id: str | int) -> str:
    """All of an id, as any system writes it. macOS, for one, has accents as two code points."""
    text = unicodedata.normalize("NFC", str(image_id)).strip().replace("\\", "/").removeprefix("./")
    return whole if (whole := _FRACTION.sub("", text)).isdecimal() else text


def id_from_text(text: str) -> str | int:
    """An id out of a format without types. A plain number becomes an integer, as COCO's tools expect."""
    text = text.strip()
    if _SCIENTIFIC.fullmatch(text):
        if Decimal(text).adjusted() >= len(Decimal(text).as_tuple().digits):
            raise UserError(f"a spreadsheet has rounded the id {text}. Save the original's ids as text.")
        text = f"{Decimal(text).normalize():f}"
    return int(spelling(text)) if re.fullmatch("0|[1-9][0-9]{0,17}", spelling(text)) else text


def id_from_json(value: Any) -> Any:
    """A number with a point becomes the integer that it was. Anything else stays as it is."""
    return id_from_text(str(value)) if isinstance(value, Decimal | float) else value


def name_different_files(first: str | int, second: str | int) -> bool:
    """Whether two ids with one key still spell two files, as a/1.jpg and b/1.jpg, or 1.jpg and 1.png, do."""
    folders, _, names = zip(spelling(first).rpartition("/"), spelling(second).rpartition("/"), strict=True)
    if all(folders) and folders[0] != folders[1]:
        return True
    return all(map(PHOTO_SUFFIX.search, names)) and names[0].lower() != names[1].lower()


def split_of_folders(path: PurePath) -> str | None:
    """The split that one of a file's folders is named after, as valid and train2017 are."""
    names = (folder.lower().rstrip("0123456789") for folder in path.parts[:-1])
    return next(filter(names_a_split, names), None)


def split_in(*names: str) -> str | None:
    """The split that the first such name speaks of, as train2017 and captions_val.json do."""
    words = ({*map(split_name, re.findall("[a-z]+", name.lower()))} for name in names)
    return next((found.pop() for each in words if len(found := each & {"train", "val", "test"}) == 1), None)
