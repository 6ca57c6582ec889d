"""Joins any number of files by image id into `Scene`s, in constant memory.

The files that hold the input features are streamed, once. Everything else is first set aside on disk.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.assemble import REGION_ROLES, Assembler, Entry
from reformer_jax.formats.context import Context
from reformer_jax.formats.groups import Groups
from reformer_jax.formats.ids import PHOTO_SUFFIX, image_key
from reformer_jax.formats.piece import Piece
from reformer_jax.formats.report import BAD_INPUT, Report, progress
from reformer_jax.formats.sources import Source
from reformer_jax.scene import Scene


def join(inputs: Mapping[str, Sequence[Source]], context: Context) -> Iterator[tuple[str, Scene]]:
    """Each image's scene, after a place to name in messages about it.

    `inputs` maps roles to sources. The roles are "scenes", "regions", "detections", "graphs", "captions",
    "sizes", and "split NAME" for each split.
    """
    assembler = Assembler(inputs, context.report)
    main = next((role for role in REGION_ROLES if any(s.format.bulky for s in inputs.get(role, ()))), "")
    rest = [(r, s) for r, listed in inputs.items() for s in listed if not (r == main and s.format.bulky)]
    # COCO files go first: they tie file names to ids, and name the classes of detection results.
    rest.sort(key=lambda entry: not entry[1].format.has_file_names)
    with Groups() as aside, Groups() as names, Groups() as streamed:
        for role, source in rest:
            for piece in progress(_pieces(role, source, context), f"Reading {source.name[-40:]}", "items"):
                assembler.has_splits |= piece.split is not None
                key = _declare(piece, names) if source.format.has_file_names else _key(piece, names)
                aside.add(key, (role, source.name, piece))

        context.images = len(aside)

        def entries(key: str) -> list[Entry]:
            return [Entry(*entry) for entry in aside[key]]

        for key in aside if any(role == "detections" for role, _ in rest) else ():
            assembler.observe_detections(entries(key))
        for source in (source for source in inputs.get(main, ()) if source.format.bulky):
            for piece in _pieces(main, source, context):
                if _is_first(key := _key(piece, names), piece, streamed, context.report):
                    found = [Entry(main, source.name, piece), *entries(key)]
                    assembler.observe_detections(found)
                    if scene := assembler.scene(found):
                        yield scene
        for key in aside:
            if key not in streamed and (scene := assembler.scene(entries(key))):
                yield scene
    assembler.refuse_missing()


def _pieces(role: str, source: Source, context: Context) -> Iterator[Piece]:
    """The source's pieces, cut down to what its role asks of it."""
    useful = source.format.companion
    skipped = context.report.counts[BAD_INPUT]
    for piece in source.pieces(context):
        if role.startswith("split "):
            piece.split = role.removeprefix("split ")
        elif role == "graphs" and piece.truth:
            piece = dataclasses.replace(piece.truth, captions=piece.captions, split=piece.split)
        elif role in ("sizes", "captions"):
            kept = ("size", "file_name", *(("captions", "split") if role == "captions" else ()))
            piece = Piece(piece.id, piece.place, **{name: getattr(piece, name) for name in kept})
        serves = {"captions": piece.captions, "sizes": piece.size, "graphs": piece.relations is not None}
        useful = useful or bool(serves.get(role, piece.has_regions or role not in ("regions", "detections")))
        yield piece
    if not useful and context.report.counts[BAD_INPUT] == skipped:
        wanted = "images" if role.startswith("split ") else role
        raise UserError(
            f"{source.name} is {source.format.name}, with no {wanted} in it. "
            "Check the file, and the option that it follows."
        )


def _declare(piece: Piece, names: Groups) -> str:
    """A COCO file may call the photograph cat.jpg image 7. Other files may then use either name."""
    key = image_key(piece.id)
    if piece.file_name:
        names.add(f"id {key}", None)
        if image_key(piece.file_name) != key:
            names.add(f"file {image_key(piece.file_name)}", key)
    return key


def _key(piece: Piece, names: Groups) -> str:
    key = image_key(piece.id)
    owners = set(names[f"file {key}"])
    if len(owners) == 1 and (PHOTO_SUFFIX.search(str(piece.id)) or f"id {key}" not in names):
        return owners.pop()
    return key


def _is_first(key: str, piece: Piece, streamed: Groups, report: Report) -> bool:
    digest = hashlib.sha256(repr((piece.size, piece.labels)).encode())
    for array in (piece.boxes, piece.scores, piece.features):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    for place, earlier in streamed[key]:
        if digest.digest() == earlier:
            report.note("repeated images kept once", f"{piece.id} at {piece.place}")
        else:
            report.bad(
                f"{piece.place}: image {piece.id!r} was already given, with other regions, at {place}. "
                "Keep one of them, or give them different ids."
            )
        return False
    streamed.add(key, (piece.place, digest.digest()))
    return True
