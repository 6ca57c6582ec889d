"""Regions and captions out of any format, for commands that need no packed data set."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file, sources
from reformer_jax.formats.context import Context
from reformer_jax.formats.join import join
from reformer_jax.formats.report import Report
from reformer_jax.formats.sources import Inputs, PathLike
from reformer_jax.scene import Scene


def read_regions(
    paths: Inputs,
    sizes: Inputs = None,
    *,
    labels: PathLike | None = None,
    feature_source: str | None = None,
    skip_bad: bool = False,
) -> Iterator[Scene]:
    """The scenes in scene files and region files, in order. Files that hold parts of one image are joined.

    Args:
        paths: Files and folders, each recognised by its content.
        sizes: Files with the image sizes, for formats that lack them.
        labels: A file that names the class numbers.
        feature_source: The extractor's name, in place of the one that the format implies.
        skip_bad: Whether to warn of bad input and go on.
    """
    regions, sized = sources.paths_in(paths), sources.paths_in(sizes)
    context = Context(Report(skip_bad), Path(labels) if labels else None, [*regions, *sized])
    for is_scene_file, run in itertools.groupby(
        sources.open_sources(regions), lambda source: source.format is sources.SCENE_FILE
    ):
        if not is_scene_file:
            inputs = {"regions": list(run), "sizes": sources.open_sizes(sized)}
            yield from (with_feature_source(scene, feature_source) for _, scene in join(inputs, context))
            continue
        for source in run:
            for place, fields in scene_file.read_fields(source.data, context.report):
                with context.report.guard(place, fields["id"]):
                    yield with_feature_source(scene_file.scene_from_fields(fields), feature_source)
    context.report.log()


def with_feature_source(scene: Scene, source: str | None) -> Scene:
    """The scene with any features said to come from `source`, if one is named."""
    if source is None:
        return scene
    truth = scene.truth and with_feature_source(scene.truth, source)
    return scene.replace(truth=truth, feature_source=None if scene.features is None else source)


def read_captions(path: PathLike) -> Iterator[tuple[str | int, str]]:
    """Each caption in a file of any caption format, after its image's id as that file spells it."""
    (source,) = sources.open_sources([Path(path)])
    context, found = Context(Report(), files=[Path(path)]), False
    for piece in source.pieces(context):
        for caption in piece.captions:
            found = True
            yield piece.id, caption
    if not found:
        raise UserError(f"{path} is {source.format.name}, with no captions in it. Name a file of captions.")
    context.report.counts.pop("restval images put in train", None)
    context.report.log()
