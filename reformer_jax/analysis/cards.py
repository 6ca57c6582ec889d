"""What the page knows of each image. `analysis.js` searches, sorts and draws these."""

import io
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reformer_jax.analysis import sections
from reformer_jax.analysis.pairing import NO_SIZE
from reformer_jax.analysis.systems import CUTOFF, System
from reformer_jax.errors import UserError
from reformer_jax.figures import selection
from reformer_jax.formats.parsing.ids import image_key, spelling
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.photos import find_photos, read_photo
from reformer_jax.metrics import graphs
from reformer_jax.metrics.captions import bad_ending
from reformer_jax.metrics.hallucination import Mention
from reformer_jax.runtime.files import local_path
from reformer_jax.runtime.streams import progress
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)

_SHOWN_RELATIONS = 6
_INVENTS, _BAD_ENDING, _REPEATS = "An invented object", "A bad ending", "A repeated word pair"
_MISSES, _PHOTO = "A missed relation", "A photograph"
# Those by which single images are worth sorting, the most telling first.
_METRICS = f"CIDEr-D R@{CUTOFF} SPICE METEOR BLEU-4 ROUGE-L CHAIRi R@20 R@100 zR@{CUTOFF}".split()
# All photographs share these pixels, so that a page of thousands still opens at once.
_PIXELS, _LONGEST_SIDES = 250e6, (160, 640)


class Browser(NamedTuple):
    """The data of the list of images. `filters` are the tags of `cards` that its menu offers."""

    metrics: Sequence[str]
    filters: Sequence[str]
    cards: Sequence[dict[str, Any]]
    photos: Sequence[bytes]


def browser(
    systems: Sequence[System], file_names: Sequence[Sequence[str]], photos: str | os.PathLike[str] | None
) -> Browser:
    metrics = [metric for metric in _METRICS if any(metric in system.sheet.corpus for system in systems)]
    paths = {} if photos is None else _match_photos(local_path(photos), file_names)
    side = int(np.clip(math.sqrt(_PIXELS / max(len(paths), 1)), *_LONGEST_SIDES))
    cards, thumbnails, report = [], list[bytes](), Report()
    for image in progress(range(len(file_names)), "drawing", "images"):
        size = None
        if image in paths:
            try:
                size = (photo := read_photo(paths[image])).size
                photo.thumbnail((side, side))
                photo.save(file := io.BytesIO(), "WEBP", quality=55, method=1)
                thumbnails.append(file.getvalue())
            except UserError as error:
                report.note("photographs left out", error)
        cards.append(card := _card(systems, image, metrics, size))
        if size:
            card.update(photo=len(thumbnails) - 1, tags=[*card["tags"], _PHOTO])
    report.log()
    used = {tag for card in cards for tag in card["tags"]}
    filters = [tag for tag in (_PHOTO, _INVENTS, _BAD_ENDING, _REPEATS, _MISSES) if tag in used]
    return Browser(metrics, filters, cards, thumbnails)


def _match_photos(folder: Path, file_names: Sequence[Sequence[str]]) -> dict[int, Path]:
    """A photograph that several images might own goes to the one that spells its path, or else to none."""
    by_key: dict[str, list[Path]] = {}
    for path in find_photos([folder]):
        by_key.setdefault(image_key(path.name), []).append(path)
    found = {}
    for image, names in enumerate(file_names):
        # A number beside a file name may be only a counter.
        names = [name for name in names if not name.isdecimal()] or names
        alike = {path for name in names for path in by_key.get(image_key(name), ())}
        endings = tuple(f"/{spelling(name)}" for name in names)
        exact = {path for path in alike if f"/{path.as_posix()}".endswith(endings)}
        if len(exact or alike) == 1:
            (found[image],) = exact or alike
    if not found:
        raise UserError(
            f"{folder} has no photograph of these images, such as {file_names[0][0]!r}. "
            "Name a folder whose files are named after their ids, each once."
        )
    _logger.info("%s has photographs of %d of the %d images.", folder, len(found), len(file_names))
    return found


def _card(
    systems: Sequence[System], image: int, metrics: Sequence[str], photo: tuple[int, int] | None
) -> dict[str, Any]:
    predictions = [
        s.graph_pairs[image][0] if image in s.graph_pairs else s.predictions[image] for s in systems
    ]
    truth = next(
        (s.graph_pairs[image][1] for s in systems if image in s.graph_pairs), systems[0].truths[image]
    )
    scenes = [truth, *predictions]
    sizes = [(scene.width, scene.height) for scene in scenes]
    extent = np.vstack([scene.boxes[:, 2:] for scene in scenes]).max(axis=0, initial=1).tolist()
    size = next((size for size in sizes if size != NO_SIZE), photo or extent)
    # Without true boxes, those that the first system saw are the best picture of the image.
    pictured = next((scene for scene in scenes if len(scene.boxes)), truth)
    return {
        "id": str(systems[0].predictions[image].id),
        "size": photo or size,
        "references": truth.captions,
        "boxes": _boxes(pictured, range(len(pictured.boxes)), size),
        "relations": [relation[:3] for relation in truth.relations or ()],
        "systems": [_answer(s, image, predictions[n], metrics, size) for n, s in enumerate(systems)],
        "tags": sorted({selection.printable(tag) for system in systems for tag in _tags(system, image)}),
    }


def _answer(
    system: System, image: int, prediction: Scene, metrics: Sequence[str], size: Sequence[float]
) -> dict[str, Any]:
    """One system's part of a card. Each true relation's outcome is its rank, a wrong predicate, or None."""
    scores = system.sheet.of_image(image)
    answer: dict[str, Any] = {
        "scores": [round(scores[name], 2) if name in scores else None for name in metrics]
    }
    if prediction.caption is not None:
        answer["caption"] = _marked(prediction.caption, system.invented.get(image, ()))
    ranks = system.hits[image]["ranks"] if image in system.hits else []
    if image in system.taken_for:
        outcomes = zip(ranks, system.taken_for[image], strict=True)
        answer["outcomes"] = [rank + 1 if rank < CUTOFF else given for rank, given in outcomes]
    if prediction.relations:
        best = graphs.best_relations(prediction)[:_SHOWN_RELATIONS]
        ends = selection.nodes(best)
        answer["boxes"] = _boxes(prediction, ends, size)
        answer["relations"] = [
            [ends.index(s), predicate, ends.index(o), chance and round(chance, 2), rank in ranks]
            for rank, (s, predicate, o, chance) in enumerate(best)
        ]
    return answer


def _boxes(scene: Scene, chosen: Iterable[int], size: Sequence[float]) -> list[list[Any]]:
    """Corners in thousandths of the image, a label, and a name that tells the box from others of that label."""
    if not len(scene.boxes):
        return []
    size = size if (scene.width, scene.height) == NO_SIZE else (scene.width, scene.height)
    corners = np.rint(1000 * scene.boxes / [*size, *size]).clip(0, 1000).astype(int).tolist()
    names = selection.box_names(scene, range(len(corners)))
    labels = scene.labels or ["box"] * len(names)
    return [[*corners[box], labels[box], names[box]] for box in chosen]


def _marked(caption: str, invented: Iterable[Mention]) -> list[str]:
    """The caption in parts, of which every second one names an invented object."""
    phrases = sorted({mention.words for mention in invented}, key=len, reverse=True)
    pattern = "|".join(r"\W+".join(map(re.escape, phrase.split())) for phrase in phrases)
    return re.split(rf"\b({pattern})\b", caption, flags=re.IGNORECASE) if phrases else [caption]


def _tags(system: System, image: int) -> Iterable[str]:
    """What the image can be filtered by."""
    for mention in system.invented.get(image, ()):
        yield from (_INVENTS, sections.invented_tag(mention.object))
    if word := bad_ending(system.captions.get(image, "")):
        yield from (_BAD_ENDING, sections.ending_tag(word))
    if sections.repeats_a_pair(system.captions.get(image, "")):
        yield _REPEATS
    if image in system.taken_for:
        for true, given in zip(system.hits[image]["predicates"], system.taken_for[image], strict=True):
            if given != true:
                yield from (_MISSES, sections.missed_tag(true))
                yield from [sections.confusion_tag(true, given)] if given else ()
