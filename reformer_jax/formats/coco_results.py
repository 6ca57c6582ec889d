"""The results file that the COCO evaluation server and pycocoevalcap read."""

import json
import os
from collections.abc import Iterable

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.runtime import outputs
from reformer_jax.scene import Scene


def coco_id(image_id: str | int) -> int:
    """The integer in 42, "42", "000000000042.jpg" or "COCO_val2014_000000000042.jpg"."""
    key = image_key(image_id)
    if not (key.isascii() and key.isdecimal()):
        raise UserError(
            f"image {image_id!r} has no COCO id, and COCO results need integer ids. "
            "Name the image by its number, or write a scene file with --out."
        )
    return int(key)


def write_coco_results(scenes: Iterable[Scene], path: str | os.PathLike[str]) -> None:
    """Writes one predicted caption an image. Nothing is written unless every scene can be."""
    given_ids: dict[int, str | int] = {}
    rows = []
    for scene in scenes:
        number = coco_id(scene.id)
        if scene.caption is None:
            raise UserError(f"image {scene.id!r} has no predicted caption. Use a model trained on captions.")
        if number in given_ids:
            raise UserError(
                f"images {given_ids[number]!r} and {scene.id!r} both have the COCO id {number}. "
                "The server takes one result an image: remove one of them."
            )
        given_ids[number] = scene.id
        rows.append({"image_id": number, "caption": scene.caption})
    outputs.write(path, (json.dumps(rows) + "\n").encode())
