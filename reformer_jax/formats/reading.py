"""Regions and captions out of any format, for commands that need no packed data set."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file
from reformer_jax.formats.context import Context
from reformer_jax.formats.join import join
from reformer_jax.formats.report import Report
from reformer_jax.formats.sources import SCENE_FILE, Inputs, PathLike, files_of, open_sources
from reformer_jax.scene import Scene


def read_regions(
    paths: Inputs,
    sizes: Inputs = None,
    *,
    labels: PathLike | None = None,
    feature_source: str | None = None,
    skip_bad: bool = False,
    by_file_name: bool = False,
) -> Iterator[Scene]:
    """The scenes in scene files and region files, in order. Files that hold parts of one image are joined.

    The arguments are `pack`'s. With `by_file_name`, a file name replaces the id beside it.
    """
    regions, sized, report = open_sources(paths), open_sources(sizes), Report(skip_bad)
    context = Context(report, Path(labels) if labels else None, files_of([*regions, *sized]))
    for is_scene_file, run in itertools.groupby(regions, lambda source: source.format is SCENE_FILE):
        if is_scene_file:
            scenes = (scene for source in run for scene in scene_file.scenes_in(source.data, report))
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


def read_captions(path: PathLike) -> Iterator[tuple[str | int, str]]:
    """Each caption in a file of any caption format, after its image's id as that file spells it."""
    (source,), report = open_sources(path), Report()
    captions = ((piece.id, caption) for piece in source.pieces(Context(report)) for caption in piece.captions)
    if (first := next(captions, None)) is None:
        raise UserError(f"{path} is {source.format.name}, with no captions in it. Name a file of captions.")
    yield from itertools.chain([first], captions)
    report.log()
