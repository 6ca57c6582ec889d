"""Scene-graph recall, by the protocol of Neural Motifs and Scene-Graph-Benchmark.pytorch.

`image_hits` reduces an image to a few plain values and `recalls` combines those, so that several hosts can
each score their own images.
"""

import collections
import math
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from reformer_jax.boxes import iou
from reformer_jax.errors import UserError
from reformer_jax.metrics.arguments import as_list, check_items, is_strings, paired_lists
from reformer_jax.metrics.significance import ScoreSheet, Tally, sum_of_ratios
from reformer_jax.scene import Relation, Renaming, Scene, name_key

CUTOFFS = (20, 50, 100)
METRICS = tuple(f"{kind}@{k}" for kind in ("R", "ngR", "mR", "zR") for k in CUTOFFS)
IOU_THRESHOLD = 0.5
_MISSED = max(CUTOFFS)

Triplet = tuple[str, str, str]
"""The names of a subject, a predicate and an object, each as its `name_key`."""


class ImageHits(TypedDict):
    """One image's outcome, as plain JSON values. Each list has an entry for each true relation."""

    several_a_pair: bool  # Whether the prediction gives any pair more than one predicate.
    predicates: list[str]
    unseen: list[bool]
    ranks: list[int]  # Of the first hit, from 0, among each pair's best predicates; 100 for a miss.
    unconstrained_ranks: list[int]  # The same among all predicates of all pairs.


class Names:
    """Name tables, by which both sides' graphs are renamed before they are compared."""

    def __init__(self, tables: Iterable[Sequence[Renaming] | None]) -> None:
        rows = {
            (kind, name_key(old), name_key(new)) for table in set(tables) for kind, old, new in table or ()
        }
        self.table = {(kind, old): new for kind, old, new in rows}
        for kind, old, new in sorted(rows):
            if self.of(kind, old) != new or self.of(kind, new) != new:
                remedy = "Give `score` one table for all with --names."
                raise UserError(f"the results' models rename the {kind} {old!r} differently. {remedy}")

    def of(self, kind: str, name: str) -> str:
        return self.table.get((kind, name_key(name)), name_key(name))

    def scene(self, scene: Scene) -> Scene:
        if not (self.table and scene.relations and scene.labels):
            return scene
        return scene.replace(
            labels=[self.of("label", name) for name in scene.labels],
            relations=[r._replace(predicate=self.of("predicate", r.predicate)) for r in scene.relations],
        )


def score_graphs(
    predictions: Iterable[Scene],
    truths: Iterable[Scene],
    predicates: Sequence[str] | None = None,
    seen: Collection[Triplet] | None = None,
) -> dict[str, float]:
    """R@K, ngR@K, mR@K and zR@K, times 100, for K of 20, 50 and 100.

    >>> truth = Scene(id=1, width=50, height=50, boxes=[[0, 0, 9, 9], [5, 5, 40, 40]], labels=["man", "horse"],
    ...               relations=[(0, "on", 1), (1, "under", 0)])
    >>> score_graphs([truth.replace(relations=[(0, "on", 1, 0.9)])], [truth])["R@50"]
    50.0

    Args:
        predictions: A `Scene` for each image, with boxes, labels and any number of relations, several a pair too.
            Their `renamings` apply to all the names given here.
        truths: A `Scene` for each image, in the same order and at the same size. Its `truth` counts, if it has one.
        predicates: Those that mR@K averages over, beside all that are true somewhere.
        seen: The (subject, predicate, object) names of training. zR@K is the recall of all others.

    Returns:
        The scores by name. One that no image has a true relation for is left out, as is ngR@K where
        no pair has several predicates.

    Raises:
        UserError: if the arguments are not such lists or differ in length, or if relations lack labels.
    """
    predictions, truths = paired_lists(predictions=predictions, truths=truths)
    check_items("predictions", predictions, Scene, "Give a `Scene` for each image.")
    check_items("truths", truths, Scene, "Give a `Scene` for each image.")
    names = Names(prediction.renamings for prediction in predictions)
    if predicates is not None:
        check_items("predicates", predicates := as_list("predicates", predicates), str, "Give their names.")
        predicates = [names.of("predicate", name) for name in predicates]
    if seen is not None:
        remedy = 'Give names in threes, as in ("man", "riding", "horse").'
        check_items("seen", listed := as_list("seen", seen), _is_triplet, remedy)
        seen = {(names.of("label", s), names.of("predicate", p), names.of("label", o)) for s, p, o in listed}
    pairs = zip(predictions, truths, strict=True)
    hits = (image_hits(names.scene(ours), names.scene(truth.annotated), seen) for ours, truth in pairs)
    return recalls(hits, predicates)


def triplets(scene: Scene) -> list[Triplet]:
    """The names in each of a scene's relations."""
    return _named(scene, scene.relations or ())


def image_hits(prediction: Scene, truth: Scene, seen: Collection[Triplet] | None = None) -> ImageHits:
    """Where in the prediction's ranking each true relation is first hit."""
    graph = truth.annotated
    true_triplets = triplets(graph)
    unconstrained, constrained = _rank(prediction)
    said = {relation[:3] for relation in prediction.relations or ()}
    return ImageHits(
        several_a_pair=len({(s, o) for s, _, o in said}) < len(said),
        predicates=[predicate for _, predicate, _ in true_triplets],
        unseen=[seen is not None and triplet not in seen for triplet in true_triplets],
        ranks=_first_hits(graph, prediction, constrained),
        unconstrained_ranks=_first_hits(graph, prediction, unconstrained),
    )


def recalls(images: Iterable[ImageHits], predicates: Sequence[str] | None = None) -> dict[str, float]:
    """Averages over images, of which one without a predicted relation has only misses.

    A recall that no image has a true relation for is left out. So is ngR@K where each pair has one predicate,
    since the others that it ranks are then unknown.
    """
    scored = [image for image in images if image["predicates"]]
    names, is_unconstrained = _mean_recall_names(scored, predicates), any(i["several_a_pair"] for i in scored)
    scores = {}
    for metric in METRICS:
        if (is_unconstrained or not metric.startswith("ngR")) and (groups := group_recalls(scored, metric)):
            scores[metric] = math.fsum(groups.values()) / (len(names) if metric.startswith("mR") else 1)
    return scores


def group_recalls(images: Iterable[ImageHits], metric: str) -> dict[str, float]:
    """The mean of `shares` over the images that have each group."""
    groups = collections.defaultdict(list)
    for image in images:
        for group, share in shares(image, metric).items():
            groups[group].append(share)
    return {group: fmean(values) for group, values in groups.items()}


def shares(image: ImageHits, metric: str) -> dict[str, float]:
    """The percentage of an image's true relations that are hit: by predicate for mR@K, and else as "all"."""
    kind, cutoff = metric.split("@")
    ranks = image["unconstrained_ranks"] if kind == "ngR" else image["ranks"]
    hits = collections.defaultdict(list)
    for rank, predicate, unseen in zip(ranks, image["predicates"], image["unseen"], strict=True):
        if unseen or kind != "zR":
            hits[predicate if kind == "mR" else "all"].append(rank < int(cutoff))
    return {group: 100 * sum(found) / len(found) for group, found in hits.items()}


def score_hits(images: Sequence[ImageHits], predicates: Sequence[str] | None = None) -> ScoreSheet:
    """`recalls`, with each image's own. mR@K is a mean over predicates, so an image has no value for it."""
    sheet, names = ScoreSheet(recalls(images, predicates)), _mean_recall_names(images, predicates)
    for metric in sheet.corpus:
        each = [shares(image, metric) for image in images]
        sheet.tallies[metric] = _tally(each, names if metric.startswith("mR") else ["all"])
        if not metric.startswith("mR"):
            sheet.per_image[metric] = np.array([image.get("all", np.nan) for image in each])
    return sheet


def taken_for(prediction: Scene, truth: Scene, cutoff: int) -> list[str | None]:
    """For each true relation, the predicate that the top `cutoff` give its two objects, if they have the pair.

    It is the true predicate exactly where R@K counts a hit.
    """
    graph, ranked = truth.annotated, best_relations(prediction)[:cutoff]
    named, fitting, answers = _named(prediction, ranked), _boxes_fit(graph, prediction, ranked), []
    for (subject, predicate, target), fits in zip(triplets(graph), fitting, strict=True):
        given = [named[rank][1] for rank in np.flatnonzero(fits) if named[rank][::2] == (subject, target)]
        answers.append(predicate if predicate in given else next(iter(given), None))
    return answers


def best_relations(prediction: Scene) -> list[Relation]:
    """The ranking that R@K reads: one predicate a pair, and 100 at most."""
    return _rank(prediction)[1]


def _mean_recall_names(images: Sequence[ImageHits], predicates: Sequence[str] | None) -> list[str]:
    """A true predicate that the caller's list lacks still counts: nobody gains by not knowing one."""
    true = {name for image in images for name in image["predicates"]}
    return sorted(true.union(map(name_key, predicates or ())))


def _tally(images: Sequence[dict[str, float]], groups: Sequence[str]) -> Tally:
    """From each image's `shares`."""
    columns = {group: column for column, group in enumerate(groups)}
    found = [(row, columns[group], image[group]) for row, image in enumerate(images) for group in image]
    row, column, share = np.reshape(found, (-1, 3)).T
    places, shape = (row.astype(int), column.astype(int)), (len(images), len(groups))
    halves = [sparse.csr_array((values, places), shape) for values in (share, np.ones_like(share))]
    return Tally(sparse.hstack(halves, format="csr"), lambda sums: sum_of_ratios(sums) / len(groups))


def _is_triplet(names: Sequence[str]) -> bool:
    return is_strings(names) and len(names) == 3


def _named(scene: Scene, relations: Sequence[Relation]) -> list[Triplet]:
    labels = scene.labels or ()
    if relations and not labels:
        raise UserError(
            f"image {scene.id!r} has relations but no labels. Recall compares the names of subject and "
            "object too, so give a label for each box."
        )
    return [(name_key(labels[s]), name_key(p), name_key(labels[o])) for s, p, o, _ in relations]


def _ends(relations: Sequence[Relation]) -> Int[np.ndarray, "2 relations"]:
    return np.array([[r.subject for r in relations], [r.object for r in relations]], dtype=np.int64)


def _rank(prediction: Scene) -> tuple[list[Relation], list[Relation]]:
    """The best relations, without and with the limit of one a pair. Ties keep their order."""
    relations = prediction.relations or ()
    subjects, objects = _ends(relations)
    scores = np.array([1.0 if r.probability is None else r.probability for r in relations])
    if prediction.scores is not None:
        scores = scores * prediction.scores[subjects] * prediction.scores[objects]
    order = np.argsort(-scores, kind="stable")
    _, best_of_pair = np.unique((subjects * len(prediction.boxes) + objects)[order], return_index=True)
    constrained = order[np.sort(best_of_pair)]
    return [relations[i] for i in order[:_MISSED]], [relations[i] for i in constrained[:_MISSED]]


def _first_hits(graph: Scene, prediction: Scene, ranked: Sequence[Relation]) -> list[int]:
    """Matching is not one-to-one: a prediction hits every true relation that it fits."""
    codes: dict[Triplet, int] = {}
    true_codes = np.array([codes.setdefault(triplet, len(codes)) for triplet in triplets(graph)])
    codes_ranked = np.array([codes.get(triplet, -1) for triplet in _named(prediction, ranked)])
    hits = (true_codes[:, None] == codes_ranked) & _boxes_fit(graph, prediction, ranked)
    return np.where(hits, np.arange(len(ranked)), _MISSED).min(axis=1, initial=_MISSED).tolist()


def _boxes_fit(
    graph: Scene, prediction: Scene, ranked: Sequence[Relation]
) -> Bool[np.ndarray, "true ranked"]:
    overlaps = iou(graph.boxes, prediction.boxes) >= IOU_THRESHOLD
    subjects, objects = map(np.ix_, _ends(graph.relations or ()), _ends(ranked))
    return overlaps[subjects] & overlaps[objects]
