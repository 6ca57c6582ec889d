"""What the page knows of each image. `analysis.js` searches, sorts and draws these."""

import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from reformer_jax.analysis import sections
from reformer_jax.analysis.pairing import NO_SIZE
from reformer_jax.analysis.systems import CUTOFF, System
from reformer_jax.boxes import is_view
from reformer_jax.errors import UserError
from reformer_jax.figures import selection
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.photos import PhotoFile, read_photo
from reformer_jax.metrics import graphs
from reformer_jax.metrics.captions import bad_ending
from reformer_jax.metrics.hallucination import Mention
from reformer_jax.runtime.streams import progress
from reformer_jax.scene import Scene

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


def browser(systems: Sequence[System], titles: Sequence[str], paths: Mapping[int, PhotoFile]) -> Browser:
    metrics = [metric for metric in _METRICS if any(metric in system.sheet.corpus for system in systems)]
    side = int(np.clip(math.sqrt(_PIXELS / max(len(paths), 1)), *_LONGEST_SIDES))
    cards, thumbnails, report = [], list[bytes](), Report()
    for image in progress(range(len(titles)), "drawing", "images"):
        size = None
        if image in paths:
            try:
                size = (photo := read_photo(paths[image])).size
                photo.thumbnail((side, side))
                photo.save(file := io.BytesIO(), "WEBP", quality=55, method=1)
                thumbnails.append(file.getvalue())
            except UserError as error:
                report.note("photographs left out", error)
        cards.append(card := {"id": titles[image], **_card(systems, image, metrics, size)})
        if size:
            card.update(photo=len(thumbnails) - 1, tags=[*card["tags"], _PHOTO])
    report.log()
    used = {tag for card in cards for tag in card["tags"]}
    filters = [tag for tag in (_PHOTO, _INVENTS, _BAD_ENDING, _REPEATS, _MISSES) if tag in used]
    return Browser(metrics, filters, cards, thumbnails)


def _card(
    systems: Sequence[System], image: int, metrics: Sequence[str], photo: tuple[int, int] | None
) -> dict[str, Any]:
    predictions = [
        s.graph_pairs[image][0] if image in s.graph_pairs else s.predictions[image] for s in systems
    ]
    truth = next(
        (s.graph_pairs[image][1] for s in systems if image in s.graph_pairs), systems[0].truths[image]
    )
    scenes, relations = [truth, *predictions], truth.relations or ()
    sizes = [(scene.width, scene.height) for scene in scenes]
    extent = np.vstack([scene.boxes[:, 2:] for scene in scenes]).max(axis=0, initial=1).tolist()
    size = next((size for size in sizes if size != NO_SIZE), photo or extent)
    # Without true boxes, those that the first system saw are the best picture of the image.
    pictured = next((scene for scene in scenes if not is_view(scene).all()), truth)
    # Views are no objects. They come last, so the other boxes keep their numbers.
    count = max([int((~is_view(pictured)).sum()), *(box + 1 for box in selection.nodes(relations))])
    mistakes = [[*map(selection.printable, _mistakes(systems, image, n))] for n in range(len(relations))]
    tags = {selection.printable(tag) for system in systems for tag in _tags(system, image)}
    return {
        "size": photo or size,
        "references": truth.captions,
        "boxes": _boxes(pictured, range(count), size),
        "relations": [[*r[:3], own] for r, own in zip(relations, mistakes, strict=True)],
        "systems": [_answer(s, image, predictions[n], metrics, size) for n, s in enumerate(systems)],
        "tags": sorted(tags.union(*mistakes)),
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
    if prediction.relations is not None or image in system.hits:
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


def _mistakes(systems: Sequence[System], image: int, relation: int) -> Iterable[str]:
    """The same for one true relation."""
    for system in (system for system in systems if image in system.hits):
        true, given = system.hits[image]["predicates"][relation], system.taken_for[image][relation]
        if given != true:
            yield from (_MISSES, sections.missed_tag(true))
            if given:
                yield sections.confusion_tag(true, given)
