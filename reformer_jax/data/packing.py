"""`pack`: the files that users hold, joined by image id into a data set."""

import itertools
import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from etils import epath

from reformer_jax.data import caption_graphs, writing
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.layout import MAX_CAPTIONS
from reformer_jax.errors import UserError
from reformer_jax.formats import readers
from reformer_jax.formats.joining import join, with_feature_source
from reformer_jax.formats.parsing.piece import Context, PathLike, Piece
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers import InputFile, Inputs
from reformer_jax.runtime.files import local_path
from reformer_jax.runtime.streams import progress
from reformer_jax.scene import Phrase, Scene, name_key, split_name

logger = logging.getLogger(__name__)

Splits = Mapping[str, PathLike | Iterable[PathLike | int]]


def pack(
    out: epath.PathLike,
    scenes: Inputs = None,
    *,
    regions: Inputs = None,
    captions: Inputs = None,
    graphs: Inputs = None,
    detections: Inputs = None,
    sizes: Inputs = None,
    splits: Splits | None = None,
    labels: PathLike | None = None,
    feature_source: str | None = None,
    hold_out: float = 0,
    parse_graphs: bool = False,
    skip_bad: bool = False,
    report: Report | None = None,
) -> Dataset:
    """Joins files by image id, and writes them to the folder `out` as a data set.

    Each input is a path, several paths, or an iterable of `Scene`s. Formats are recognised by content.
    The arguments are the options of `reformer-jax pack`, which docs/data.md explains.

    Args:
        splits: For each split a file that lists its images, or the ids themselves. If nothing names a split,
            every image goes to "train".
        report: Notes that a recipe has made so far, to be saved with the data set. It overrides `skip_bad`.
    """
    if not 0 <= hold_out < 1:
        raise UserError(f"{hold_out} of the images cannot be held out. Give a share below 1, such as 0.1.")
    report = report or new_report(skip_bad)
    given = {"scenes": scenes, "regions": regions, "captions": captions, "graphs": graphs}
    given |= {"detections": detections, "sizes": sizes}
    joined = joined_scenes(given, report, splits, labels, hold_out)
    writing.write_placed(out, _for_training(joined, report, feature_source, parse_graphs), report)
    report.log()
    dataset = Dataset(out)
    counts = ", ".join(f"{len(dataset.split(name)):,} {name}" for name in dataset.splits)
    logger.info("Packed %s images into %s.", counts, dataset.path)
    if "val" not in dataset.splits and (others := sorted({*dataset.splits} - {"train", "test"})):
        logger.warning("Training validates on a split named val, and not on %s.", " or ".join(others))
    return dataset


def new_report(skip_bad: bool) -> Report:
    """A report whose errors point to `--skip-bad`."""
    return Report(skip_bad, advice="Or pass --skip-bad to leave out whatever is bad.")


def joined_scenes(
    inputs: Mapping[str, Inputs],
    report: Report,
    splits: Splits | None = None,
    labels: PathLike | None = None,
    hold_out: float = 0,
) -> Iterator[tuple[str, Scene]]:
    """What `pack` would write, with the place of each scene. `inputs` has the names of its arguments."""
    opened = {role: readers.open_sources(given) for role, given in inputs.items()}
    if not any(listed for role, listed in opened.items() if role != "sizes"):
        raise UserError(
            "There is nothing to pack. After OUT, name scene files, --regions, --captions or --graphs."
        )
    context = Context(report, labels, (source.data for listed in opened.values() for source in listed))
    for name, members in (splits or {}).items():
        writing.check_split_name(name)
        opened[f"split {name}"] = _split_sources(name, members)
    joined = join(opened, context, hold_out=hold_out)
    first = list(itertools.islice(joined, 1))  # By now the images have been counted.
    spellings: dict[tuple[str, str], str] = {}
    for place, scene in progress(itertools.chain(first, joined), "Joining", "images", context.images or None):
        yield place, _tidied(scene, spellings, report)


def _tidied(scene: Scene, spellings: dict[tuple[str, str], str], report: Report) -> Scene:
    """Text that looks the same becomes the same: accents composed, and a name as it was first spelled."""

    def name(kind: str, given: str) -> str:
        if (kind, given) not in spellings:
            text = unicodedata.normalize("NFC", given).strip() or given
            spellings[kind, given] = first = spellings.setdefault((f"{kind} key", name_key(text)), text)
            if first != text:
                case = f"{text!r} as {first!r}"
                report.note(f"{kind} respelled, since only case or spacing told them apart", case)
        return spellings[kind, given]

    tidy = {
        "captions": tuple(unicodedata.normalize("NFC", caption) for caption in scene.captions),
        "phrases": scene.phrases and tuple(map(_composed, scene.captions, scene.phrases)),
        "labels": scene.labels and tuple(name("labels", label) for label in scene.labels),
        "relations": scene.relations
        and tuple(e._replace(predicate=name("predicates", e.predicate)) for e in scene.relations),
        "truth": scene.truth and _tidied(scene.truth, spellings, report),
    }
    changes = {field: value for field, value in tidy.items() if value != getattr(scene, field)}
    return scene.replace(**changes) if changes else scene


def _composed(caption: str, phrases: Iterable[Phrase]) -> tuple[Phrase, ...]:
    """Composing an accent shortens the caption."""

    def moved(offset: int) -> int:
        return len(unicodedata.normalize("NFC", caption[:offset]))

    return tuple(Phrase(moved(start), moved(end), boxes) for start, end, boxes in phrases)


def _split_sources(name: str, members: PathLike | Iterable[PathLike | int]) -> list[InputFile]:
    """In a list, a `Path` is a file of ids and anything else is an id."""
    items = [Path(members)] if isinstance(members, str | os.PathLike) else list(members)
    listed = [
        InputFile(str(item), readers.ID_LIST, local_path(item))
        for item in items
        if isinstance(item, os.PathLike)
    ]
    place = f"the split {name}"
    pieces = [Piece(item, place).checked() for item in items if not isinstance(item, os.PathLike)]
    return [*listed, InputFile(place, readers.PIECES, pieces)] if pieces else listed


def _for_training(
    joined: Iterable[tuple[str, Scene]], report: Report, source: str | None, parse_graphs: bool
) -> Iterator[tuple[str, Scene]]:
    for place, scene in joined:
        with report.guard(place, scene.id):
            if len(scene.captions) > MAX_CAPTIONS:
                raise UserError(
                    f"it has {len(scene.captions):,} captions, and the limit is {MAX_CAPTIONS:,}. "
                    "Check the column that names the image: many rows may share one id by mistake."
                )
            if scene.caption is not None and not scene.captions:
                report.note('scenes with a predicted "caption" but no "captions" to train on', scene.id)
            if scene.candidates is not None or scene.metrics is not None:
                report.note('predictions whose "candidates" and "metrics" are left out', scene.id)
            scene = caption_graphs.with_graph(scene) if parse_graphs else scene
            if split_name(scene.split or "train") == "train":  # Links by rule are no truth to score against.
                scene = caption_graphs.with_phrases(scene)
            yield place, with_feature_source(scene, source)
