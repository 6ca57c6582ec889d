"""The few boxes and relations of a prediction that are worth showing, and names for them."""

import collections
import re
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from reformer_jax.boxes import VIEW_NAMES, iou, is_view, whole_image_box
from reformer_jax.scene import Relation, Scene

_MAX_BOXES, _MAX_EDGES = 8, 7
_MAX_CANDIDATES, _MAX_OF_A_LABEL = 10, 4
_MAX_EDGES_AT_NODE = 4
_MAX_ALIKE = 2  # Relations that read the same, such as "person next to person".
# Scales differ between detectors and between models, so both floors are shares of an image's best.
_BOX_FLOOR, _RELATION_FLOOR = 0.6, 0.2
# A verb shares its probability with "on" and "has", so this share of the least confidence will do for one.
_IF_STATED = 0.5
_SAME_PLACE, _SAME_THING, _PART = 0.85, 0.6, 0.3  # Intersection over union.


def printable(text: str) -> str:
    """Without control characters, line breaks, and the stand-ins for undecodable bytes in file names."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
    return re.sub(r"[\ud800-\udfff\ufffe\uffff]", "\N{REPLACEMENT CHARACTER}", text)


def title(scene: Scene) -> str:
    return printable(scene.id) if isinstance(scene.id, str) else f"image {scene.id}"


def sentence(relation: Relation, names: Sequence[str], form: str = "{} → {} → {}") -> str:
    text = form.format(names[relation.subject], printable(relation.predicate), names[relation.object])
    return text if relation.probability is None else f"{text} ({relation.probability:.2f})"


def choose(scene: Scene, min_confidence: float = 0.0) -> tuple[list[int], list[Relation]]:
    """Boxes, and relations among them, best first.

    Only when the confident boxes have no relation is the whole image let in, and after it doubtful boxes.
    """
    whole = whole_image_box(scene)
    scene = scene.replace(relations=_presentable(scene, min_confidence))
    distinct = _distinct_boxes(scene, without=[whole, *np.flatnonzero(is_view(scene))])
    confident = distinct
    if scene.scores is not None and distinct:
        best = scene.scores[distinct[0]]
        confident = [box for box in distinct if scene.scores[box] >= min(best, _BOX_FLOOR * best)]
        confident = _prominent(scene, confident)
    relations = _relations_among(scene, confident)
    if not relations and whole is not None:
        relations = _relations_among(scene, [*confident, whole])
    relations = relations or _relations_among(scene, distinct)
    return list(dict.fromkeys(nodes(relations) + confident))[:_MAX_BOXES], relations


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


def _presentable(scene: Scene, min_confidence: float) -> list[Relation]:
    """Two detections of one name that overlap may be one thing, or a heap, and "apple on apple" says nothing."""
    is_heap = np.zeros((len(scene.boxes),) * 2, bool)
    if scene.labels and scene.scores is not None:
        labels = np.array(scene.labels)
        is_heap = (labels[:, None] == labels) & (iou(scene.boxes, scene.boxes) > 0)
    stated = _stated(scene)
    return [
        relation
        for relation in scene.relations or ()
        if not is_heap[relation.subject, relation.object]
        and (
            relation.probability is None
            or relation.probability >= min_confidence * (_IF_STATED if relation in stated else 1)
        )
    ]


def _stated(scene: Scene) -> list[Relation]:
    """The best relation for each verb and object that the caption has in turn, as in "riding two horses"."""
    if not (scene.caption and scene.labels):
        return []
    best: dict[tuple[str, str], Relation] = {}
    for relation in scene.relations or ():
        if re.match(r"\w+ing\b", relation.predicate):
            best.setdefault((relation.predicate, scene.labels[relation.object]), relation)
    return [
        relation
        for (verb, thing), relation in best.items()
        if re.search(rf"\b{re.escape(verb)}\b.*\b{re.escape(thing)}(e?s)?\b", scene.caption)
    ]


def _distinct_boxes(scene: Scene, without: Sequence[int | None]) -> list[int]:
    """Most confident first, then largest. Boxes without scores were drawn by someone, so all count."""
    areas = _areas(scene)
    scores = np.zeros_like(areas) if scene.scores is None else scene.scores
    ranking = [box for box in np.lexsort((-areas, -scores)).tolist() if box not in without]
    if scene.scores is None:
        return ranking
    labels = np.array(scene.labels or [""] * len(areas))
    overlaps = iou(scene.boxes, scene.boxes)
    # A box inside another overlaps it by the ratio of their areas, as a dog's head does the dog.
    nested = overlaps * np.maximum.outer(areas, areas) > 0.9 * np.minimum.outer(areas, areas)
    alike = (labels[:, None] == labels) & (overlaps > np.where(nested, _PART, _SAME_THING))
    same_thing = alike | (overlaps > _SAME_PLACE)
    distinct: list[int] = []
    for box in ranking:
        if not same_thing[box, distinct].any():
            distinct.append(box)
    return distinct


def _prominent(scene: Scene, boxes: Sequence[int]) -> list[int]:
    """Of a crowd of detections, the large ones, and only a few of each label."""
    areas, seen = _areas(scene), collections.Counter[object]()
    kept = []
    for box in sorted(boxes, key=lambda box: -areas[box]):
        label = scene.labels[box] if scene.labels else box
        seen[label] += 1
        if seen[label] <= _MAX_OF_A_LABEL:
            kept.append(box)
    return kept[:_MAX_CANDIDATES]


def _areas(scene: Scene) -> Float[np.ndarray, " boxes"]:
    return (scene.boxes[:, 2:] - scene.boxes[:, :2]).prod(axis=1)


def _relations_among(scene: Scene, boxes: Sequence[int]) -> list[Relation]:
    candidates = [
        relation
        for relation in scene.relations or ()
        if relation.subject != relation.object and relation.subject in boxes and relation.object in boxes
    ]
    floor = _RELATION_FLOOR * max((relation.probability or 0 for relation in candidates), default=0)

    def reading(relation: Relation) -> tuple[object, ...]:
        labels = scene.labels or range(len(scene.boxes))
        return labels[relation.subject], relation.predicate, labels[relation.object]

    chosen: list[Relation] = []
    for relation in candidates:
        ends = {relation.subject, relation.object}
        shared = [ends & {other.subject, other.object} for other in chosen]
        if (
            len(chosen) < _MAX_EDGES
            and (relation.probability is None or relation.probability >= floor)
            and ends not in shared  # "cup on table" makes "table under cup" a duplicate.
            and len(chosen) < len(nodes([*chosen, relation])) <= _MAX_BOXES  # No more edges than nodes.
            and all(sum(end in common for common in shared) < _MAX_EDGES_AT_NODE for end in ends)
            and sum(reading(other) == reading(relation) for other in chosen) < _MAX_ALIKE
        ):
            chosen.append(relation)
    return chosen
