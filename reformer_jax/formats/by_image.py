"""The simple sources: JSON keyed by image, scene files and photographs, as `Piece`s."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from reformer_jax.formats import json_stream, scene_file, text
from reformer_jax.formats.context import Context
from reformer_jax.formats.piece import Piece, size_in
from reformer_jax.scene import Scene


def read_mapping(path: Path, context: Context) -> Iterator[Piece]:
    """`{ID: {"width": W, "height": H}}` as VRD has it, `{ID: [W, H]}`, or `{ID: [CAPTION, ...]}`."""
    for image_id, value, place in json_stream.items(path, context.report):
        with context.report.guard(place, image_id):
            if isinstance(value, dict):
                yield Piece(image_id, place, size=size_in(value)).checked()
            elif isinstance(value, list) and len(value) == 2 and not isinstance(value[0], str | dict):
                yield Piece(image_id, place, size=tuple(value)).checked()
            else:
                captions = [value] if isinstance(value, str) else value
                captions = [item["caption"] if isinstance(item, dict) else item for item in captions]
                yield Piece(image_id, place, captions=captions).checked()


def read_caption_lines(path: Path, context: Context) -> Iterator[Piece]:
    """JSON Lines of `{"image_id": ID, "caption": CAPTION}`."""
    for number, line in text.filled_lines(path, context.report):
        place = f"{path}, line {number}"
        with context.report.guard(place):
            item = json_stream.parse(line)
            yield Piece(item["image_id"], place, captions=[item["caption"]]).checked()


def read_scene_file(path: Path, context: Context) -> Iterator[Piece]:
    """Features stay in their files until the scene is joined."""
    for place, fields in scene_file.read_fields(path, context.report):
        with context.report.guard(place, fields["id"]):
            yield _piece(fields, place)


def _piece(fields: dict[str, Any], place: str) -> Piece:
    truth = fields.pop("truth", None)
    file = fields.pop("features") if isinstance(fields.get("features"), Path) else None
    scene = Scene(**fields)
    scene_file.check_boxes(scene)
    piece = Piece.of(scene, place)
    piece.truth = truth and _piece(truth, place)
    piece.features_file = file
    if "boxes" in fields or file or truth:
        piece.boxes = scene.boxes
    return piece


def read_scenes(scenes: Iterable[Scene], name: str) -> Iterator[Piece]:
    """Scenes that are already in memory."""
    return (Piece.of(scene, f"{name}, item {index}") for index, scene in enumerate(scenes, 1))


def read_photo_sizes(path: Path, context: Context) -> Iterator[Piece]:
    """Reads only each file's header. Sizes are as stored, which is how region files count their pixels."""
    from PIL import Image

    from reformer_jax.formats.photos import find_photos

    for file in find_photos([path]):
        try:
            with Image.open(file, formats=("JPEG", "PNG", "WEBP", "GIF", "BMP")) as photo:
                size = photo.size
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            context.report.bad(f"{file} is not a readable photograph ({error}). Copy it again.")
        else:
            yield Piece(str(file.relative_to(path)) if file != path else file.name, str(file), size)
