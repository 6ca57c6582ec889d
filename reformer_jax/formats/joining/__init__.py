"""Joins any number of files by image id into `Scene`s, in constant memory.

The files that hold the input features are streamed, once. Everything else is first set aside on disk.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file
from reformer_jax.formats.joining.assemble import REGION_ROLES, Assembler
from reformer_jax.formats.joining.identity import Entry, Images
from reformer_jax.formats.parsing.groups import Groups
from reformer_jax.formats.parsing.piece import Context, PathLike, Piece
from reformer_jax.formats.parsing.report import BAD_INPUT, Report
from reformer_jax.formats.readers import COCO, SCENE_FILE, InputFile, Inputs, open_sources
from reformer_jax.runtime.streams import progress
from reformer_jax.scene import Scene, split_name

_OF_CAPTIONS = ("captions", "phrases", "linked", "split")


def join(
    inputs: Mapping[str, Sequence[InputFile]],
    context: Context,
    by_file_name: bool = False,
    hold_out: float = 0,
) -> Iterator[tuple[str, Scene]]:
    """Each image's scene, after a place to name in messages about it.

    `inputs` maps roles to sources. The roles are "scenes", "regions", "detections", "graphs", "captions",
    "sizes", and "split NAME" for each split. `hold_out` is the share of the training images that go to "val".
    """
    assembler = Assembler(inputs, context.report)
    main = next((role for role in REGION_ROLES if any(s.format.bulky for s in inputs.get(role, ()))), "")
    rest = [(r, s) for r, listed in inputs.items() for s in listed if not (r == main and s.format.bulky)]
    rest.sort(key=lambda entry: entry[1].format is not COCO)  # They name the classes of detection results.
    report, has_graphs = context.report, False
    with Images(report, by_file_name=by_file_name) as images, Groups() as streamed:
        for role, source in rest:
            for piece in progress(_pieces(role, source, context), f"Reading {source.name[-40:]}", "items"):
                assembler.has_splits |= piece.split is not None
                has_graphs |= role == "graphs" and (piece.relations is not None or piece.phrases is not None)
                images.add(Entry(role, source.name, piece))
        if inputs.get("graphs") and main != "graphs" and not has_graphs and not report.counts[BAD_INPUT]:
            raise _useless(inputs["graphs"][0], "graphs")
        images.settle()
        context.images = len(images.keys)
        if hold_out:
            assembler.hold_out(hold_out, images)
        for key in images.keys if any(role == "detections" for role, _ in rest) else ():
            assembler.observe_detections(images[key])
        for source in (source for source in inputs.get(main, ()) if source.format.bulky):
            for piece in _pieces(main, source, context):
                entry, key = Entry(main, source.name, piece), None
                with report.guard(piece.place):
                    key = images.key(entry)
                if key and _is_first(key, piece, streamed, report):
                    assembler.observe_detections(found := [entry, *images[key]])
                    if scene := assembler.scene(key, found):
                        yield scene
        for key in images.keys:
            if key not in streamed and (scene := assembler.scene(key, images[key])):
                yield scene
    assembler.refuse_missing()


def _pieces(role: str, source: InputFile, context: Context) -> Iterator[Piece]:
    """The source's pieces, cut down to what its role asks of it."""
    useful = source.format.companion
    skipped = context.report.counts[BAD_INPUT]
    for piece in source.pieces(context, role):
        if piece.split and (usual := split_name(piece.split)) != piece.split and role != "sizes":
            context.report.note(f"{piece.split} images put in {usual}", piece.id)
            piece.split = usual
        if role.startswith("split "):
            piece.split = role.removeprefix("split ")
        elif role == "graphs" and piece.truth:
            piece = dataclasses.replace(piece.truth, **{name: getattr(piece, name) for name in _OF_CAPTIONS})
        elif role in ("sizes", "captions"):
            kept = ("size", "photo", "file_name", "alias", *(_OF_CAPTIONS if role == "captions" else ()))
            piece = Piece(piece.id, piece.place, **{name: getattr(piece, name) for name in kept})
        has_graph = piece.relations is not None or (piece.has_regions and not piece.has_features)
        serves = {"captions": piece.captions, "sizes": piece.size, "graphs": has_graph}
        useful = useful or bool(serves.get(role, piece.has_regions or role not in ("regions", "detections")))
        yield piece
    if not useful and context.report.counts[BAD_INPUT] == skipped:
        raise _useless(source, "images" if role.startswith("split ") else role)


def _useless(source: InputFile, wanted: str) -> UserError:
    remedy = "Check the file, and the option that it follows."
    return UserError(f"{source.name} is {source.format.name}, with no {wanted} in it. {remedy}")


def _is_first(key: str, piece: Piece, streamed: Groups, report: Report) -> bool:
    digest = hashlib.sha256(repr((piece.size, piece.labels)).encode())
    for array in (piece.boxes, piece.scores, piece.features):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    for place, earlier in streamed[key]:
        if digest.digest() == earlier:
            report.note("repeated images kept once", f"{piece.id} at {piece.place}")
        else:
            problem = f"image {piece.id!r} was already given, with other regions, at {place}"
            report.bad(f"{piece.place}: {problem}. Keep one of them, or give them different ids.")
        return False
    streamed.add(key, (piece.place, digest.digest()))
    return True


def read_regions(
    paths: Inputs,
    sizes: Inputs = None,
    *,
    labels: PathLike | None = None,
    feature_source: str | None = None,
    by_file_name: bool = False,
) -> Iterator[Scene]:
    """The scenes in scene files and region files, in order. Files that hold parts of one image are joined.

    The arguments are `pack`'s. With `by_file_name`, a file name replaces the id beside it.
    """
    regions, sized, report = open_sources(paths), open_sources(sizes), Report()
    context = Context(report, labels, [source.data for source in (*regions, *sized)])
    for is_scene_file, run in itertools.groupby(regions, lambda source: source.format is SCENE_FILE):
        if is_scene_file:
            scenes = (scene for source in run for scene in scene_file.read_scenes(source.data))
        else:
            scenes = (scene for _, scene in join({"regions": [*run], "sizes": sized}, context, by_file_name))
        yield from (with_feature_source(scene, feature_source) for scene in scenes)
    report.log()


def with_feature_source(scene: Scene, source: str | None) -> Scene:
    """The scene with any features said to come from `source`, if one is named."""
    if source is None:
        return scene
    truth = scene.truth and with_feature_source(scene.truth, source)
    return scene.replace(truth=truth, feature_source=None if scene.features is None else source)
