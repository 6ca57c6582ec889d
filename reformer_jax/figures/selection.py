"""The few boxes and relations of a prediction that are worth showing, and names for them."""

import collections
import re
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

from reformer_jax.boxes import VIEW_NAMES, areas, iou, is_view, whole_image_box
from reformer_jax.scene import Phrase, Relation, Scene

_MAX_BOXES, _MAX_EDGES = 8, 7
_MAX_CANDIDATES, _MAX_OF_A_LABEL = 10, 4
_MAX_EDGES_AT_NODE = 4
_MAX_ALIKE = 2  # Relations that read the same, such as "person next to person".
# Scales differ between detectors and between models, so both floors are shares of an image's best.
_BOX_FLOOR, _RELATION_FLOOR = 0.6, 0.2
_IF_NAMED = 0.3  # The caption vouches for a relation between boxes that it names, so that needs less.
_IF_ALONE = 0.1  # Most true relations go unannotated, so even an unlikely best one is usually true.
_SAME_PLACE, _SAME_THING, _PART = 0.85, 0.6, 0.3  # Intersection over union.


def printable(text: str) -> str:
    """Without control characters, line breaks, and the stand-ins for undecodable bytes in file names."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
    return re.sub(r"[\ud800-\udfff\ufffe\uffff]", "\N{REPLACEMENT CHARACTER}", text)


def title(scene: Scene) -> str:
    """A figure may be sent to others, so an id that is a whole path or an address loses its folders."""
    if not isinstance(scene.id, str):
        return f"image {scene.id}"
    return re.sub(r"^([/\\~]|\.\.[/\\]|\w+:[/\\])(.*[/\\])?(?=.)", "", printable(scene.id))


def sentence(relation: Relation, names: Sequence[str], form: str = "{} → {} → {}") -> str:
    text = form.format(names[relation.subject], printable(relation.predicate), names[relation.object])
    return text if relation.probability is None else f"{text} ({relation.probability:.2f})"


def shown_relations(
    scene: Scene, min_confidence: float = 0.0, asked_for: Sequence[Relation] = ()
) -> tuple[Relation, ...]:
    """A prediction's `graph`: any `asked_for`, likely ones between boxes that the caption names, then others.

    Only when the confident boxes have no relation is the whole image let in, and after it doubtful boxes.
    Failing those too, it is the one best relation.
    """
    named, is_heap, distinct = _named(scene), _heaps(scene), _distinct_boxes(scene)

    def among(boxes: Sequence[int | None], least: float) -> list[Relation]:
        return [
            r
            for r in scene.relations or ()
            if r.subject in boxes and r.object in boxes and not is_heap[r.subject, r.object]
            if r.probability is None or r.probability >= least
        ]

    # Not between two of a kind, since "person looking at person" is a model's weak guess at any crowd.
    weak = [r for r in among(named, _IF_ALONE * min_confidence) if len(set(_reading(scene, r)[::2])) == 2]
    likely = among(named, _IF_NAMED * min_confidence)
    first = [*asked_for, *(likely or weak[:1])]
    confident = named + _confident(scene, distinct)
    for boxes in (confident, [*confident, whole_image_box(scene)], distinct):
        best = max((r.probability or 0 for r in among(boxes, 0)), default=0)
        others = among(boxes, max(min_confidence, _RELATION_FLOOR * best))
        if asked_for or likely or others:
            return _with_room(scene, first + others)
    return _with_room(scene, first or among(distinct, _IF_ALONE * min_confidence)[:1])


def choose(scene: Scene) -> tuple[list[int], tuple[Relation, ...]]:
    """What a figure draws: the scene's `graph` and its boxes, the phrases' boxes, and others while there is room."""
    relations = shown_relations(scene) if scene.graph is None else _with_room(scene, scene.graph)
    named = [box for phrase in phrases(scene) for box in phrase.boxes[:_MAX_OF_A_LABEL]]
    needed = list(dict.fromkeys(named + nodes(relations)))
    others = [box for box in _confident(scene, _distinct_boxes(scene)) if box not in needed]
    return needed + others[: max(_MAX_BOXES - len(needed), 0)], relations


def phrases(scene: Scene) -> list[Phrase]:
    """Those of the caption that name a box, in order, without any that begins inside another."""
    found: list[Phrase] = []
    for phrase in sorted(scene.caption_phrases or ()):
        if phrase.boxes and (not found or phrase.start >= found[-1].end):
            found.append(phrase)
    return found


def why_no_graph(scene: Scene) -> str:
    if scene.relations is None:
        return "this model predicts no relations"
    if (count := len(_distinct_boxes(scene))) < 2:
        return f"{'only one' if count else 'no'} object was found, and a relation needs two"
    return "no relation between its objects is likely enough"


def nodes(relations: Iterable[Relation]) -> list[int]:
    return list(dict.fromkeys(box for relation in relations for box in (relation.subject, relation.object)))


def box_names(scene: Scene, shown: Sequence[int]) -> list[str]:
    """A name for every box. Shown boxes that share a label are numbered from the left; the rest follow."""
    if scene.labels is None:
        return [f"box {box}" for box in range(len(scene.boxes))]
    labels = [printable(label).strip() or "box" for label in scene.labels]
    if is_view(scene).any():
        labels[-len(VIEW_NAMES) :] = VIEW_NAMES
    shown_counts, seen = collections.Counter(labels[box] for box in shown), collections.Counter[str]()
    counts, names = collections.Counter(labels), list(labels)
    hidden = [box for box in range(len(labels)) if box not in shown]
    for box in sorted(shown, key=lambda box: scene.boxes[box, 0]) + hidden:
        label = labels[box]
        seen[label] += 1
        if (shown_counts if box in shown else counts)[label] > 1:
            names[box] = f"{label} {seen[label]}"
    return names


def _named(scene: Scene) -> list[int]:
    return [box for phrase in phrases(scene) for box in phrase.boxes]


def _heaps(scene: Scene) -> Bool[np.ndarray, "boxes boxes"]:
    """Two detections of one name that overlap may be one thing, or a heap, and "apple on apple" says nothing."""
    if not scene.labels or scene.scores is None:
        return np.eye(len(scene.boxes), dtype=bool)
    labels = np.array(scene.labels)
    return (labels[:, None] == labels) & (iou(scene.boxes, scene.boxes) > 0)


def _distinct_boxes(scene: Scene) -> list[int]:
    """Named ones first, then the most confident, then the largest. Someone drew those without scores, so all count."""
    sizes, views, whole = areas(scene.boxes), is_view(scene), whole_image_box(scene)
    scores = np.zeros_like(sizes) if scene.scores is None else scene.scores
    order = np.lexsort((-sizes, -scores, ~np.isin(np.arange(len(sizes)), _named(scene)))).tolist()
    ranking = [box for box in order if box != whole and not views[box]]
    if scene.scores is None:
        return ranking
    labels = np.array(scene.labels or [""] * len(sizes))
    overlaps = iou(scene.boxes, scene.boxes)
    # A box inside another overlaps it by the ratio of their areas, as a dog's head does the dog.
    nested = overlaps * np.maximum.outer(sizes, sizes) > 0.9 * np.minimum.outer(sizes, sizes)
    alike = (labels[:, None] == labels) & (overlaps > np.where(nested, _PART, _SAME_THING))
    same_thing = alike | (overlaps > _SAME_PLACE)
    distinct: list[int] = []
    for box in ranking:
        if not same_thing[box, distinct].any():
            distinct.append(box)
    return distinct


def _confident(scene: Scene, boxes: list[int]) -> list[int]:
    """Of a crowd of detections, the large ones that score near the best, and only a few of each label."""
    if scene.scores is None or not boxes:
        return boxes
    sizes, seen, best = areas(scene.boxes), collections.Counter[object](), scene.scores[boxes].max()
    sure, kept = [box for box in boxes if scene.scores[box] >= min(best, _BOX_FLOOR * best)], []
    for box in sorted(sure, key=lambda box: -sizes[box]):
        label = scene.labels[box] if scene.labels else box
        seen[label] += 1
        if seen[label] <= _MAX_OF_A_LABEL:
            kept.append(box)
    return kept[:_MAX_CANDIDATES]


def _with_room(scene: Scene, candidates: Iterable[Relation]) -> tuple[Relation, ...]:
    """As many, in order, as make a graph that is easy to read."""
    chosen: list[Relation] = []
    is_heap = _heaps(scene)
    for relation in candidates:
        ends = {relation.subject, relation.object}
        shared = [ends & {other.subject, other.object} for other in chosen]
        alike = [other for other in chosen if _reading(scene, other) == _reading(scene, relation)]
        if (
            len(chosen) < _MAX_EDGES
            and len(ends) == 2
            and ends not in shared  # "cup on table" makes "table under cup" a duplicate.
            and len(chosen) < len(nodes([*chosen, relation])) <= _MAX_BOXES  # No more edges than nodes.
            and all(sum(end in common for common in shared) < _MAX_EDGES_AT_NODE for end in ends)
            and len(alike) < _MAX_ALIKE
            # Of two overlapping shirts that one person is said to wear, one is a double or another's.
            and not any(r.subject == relation.subject and is_heap[r.object, relation.object] for r in alike)
        ):
            chosen.append(relation)
    return tuple(chosen)


def _reading(scene: Scene, relation: Relation) -> tuple[object, ...]:
    labels = scene.labels or range(len(scene.boxes))
    return labels[relation.subject], relation.predicate, labels[relation.object]
