"""Where results go: checks made before the work starts, and names for a folder of pictures."""

import os
import re
from pathlib import Path

from PIL import Image

from reformer_jax.errors import UserError
from reformer_jax.formats.photos import is_photo
from reformer_jax.runtime import outputs

SOFTWARE = "reformer-jax"  # Marks the PNGs written here, which may be replaced.
_LONGEST_NAME = 200  # bytes


def check_output(path: Path, *, folder: bool = False) -> None:
    """Refuses a path that cannot be written, or only by destroying a photograph or a model. Creates nothing."""
    try:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Name another.") from error
    outputs.refuse_precious(path)
    if nearest == path and not folder:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file in it.")
        if is_users_photo(path):
            raise UserError(f"{path} is a photograph, and would be overwritten. Name another output file.")
        if path.is_file() and not path.is_symlink():  # It is replaced, by a file made beside it.
            nearest = path.parent
    elif not nearest.is_dir():
        raise UserError(f"{path} cannot be written: {nearest} is not a folder. Name another.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{path} cannot be written: {nearest} is read-only. Name another.")


def is_users_photo(path: Path) -> bool:
    if not is_photo(path):
        return False
    try:
        with Image.open(path) as image:
            return image.info.get("Software") != SOFTWARE
    except (OSError, ValueError, Image.DecompressionBombError):
        return True


class PictureFolder:
    """Names a PNG after each id, whatever that holds, and never the same one twice."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._taken = folder, set[str]()

    def path_for(self, image_id: str | int) -> Path:
        stem = re.sub(r'[\x00-\x1f\ud800-\udfff/\\:*?"<>|]|^\.', "_", str(image_id))
        stem = stem.encode()[:_LONGEST_NAME].decode(errors="ignore")
        name, copies = f"{stem}.png", 1
        while name.casefold() in self._taken or is_users_photo(self._folder / name):
            copies += 1
            name = f"{stem}-{copies}.png"
        self._taken.add(name.casefold())
        return self._folder / name
