"""Scores saved results against a file of references. Either may be a scene file or any caption format."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file, sources, text
from reformer_jax.formats.ids import image_key, name_different_files
from reformer_jax.formats.reading import read_captions
from reformer_jax.formats.report import Report
from reformer_jax.metrics import graphs
from reformer_jax.metrics.captions import bad_ending_rate, score_captions
from reformer_jax.metrics.significance import PairedTest, paired_t_test
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)

_Id = str | int


@dataclasses.dataclass
class Scores:
    """One results file's scores, times 100. An image's value is NaN where a metric does not apply to it."""

    overall: dict[str, float] = dataclasses.field(default_factory=dict)
    per_image: dict[str, Float[np.ndarray, " images"]] = dataclasses.field(default_factory=dict)


def score_files(
    results: Sequence[Path],
    references: Path,
    *,
    java: bool = True,
    predicates: Path | None = None,
    seen: Path | None = None,
) -> list[Scores]:
    """The scores of each results file. They must cover the same images, which come out in the same order.

    Args:
        results: Predicted captions, graphs or both.
        references: May have more images than the results.
        java: Whether to try METEOR and SPICE.
        predicates: The names that mR@K averages over, one a line.
        seen: A scene file of training graphs, for zR@K.
    """
    truths = _read_references(references)
    systems = [_read_results(path) for path in results]
    key = _key_for([truths, *systems])
    truth_of = _merged_by_key(truths, key)
    predictions = [_by_key(path, scenes, key) for path, scenes in zip(results, systems, strict=True)]
    for path, prediction_of in zip(results, predictions, strict=True):
        _check_within(path, prediction_of, references, truth_of, "Name the references of the same split.")
        remedy = "A paired test needs results for the same images."
        _check_within(path, prediction_of, results[0], predictions[0], remedy)
        _check_within(results[0], predictions[0], path, prediction_of, remedy)
    if len(predictions[0]) < len(truth_of):
        _logger.warning(
            "Only %d of the %d images in %s have a result, and only those are scored.",
            *(len(predictions[0]), len(truth_of), references),
        )

    names = [line.strip() for _, line in text.filled_lines(predicates)] if predicates else None
    training = _read_triplets(seen) if seen else None
    scores = []
    for path, prediction_of in zip(results, predictions, strict=True):
        pairs = [(prediction_of[image], truth_of[image]) for image in predictions[0]]
        of_captions, of_graphs = _score_captions(path, pairs, java), _score_graphs(pairs, names, training)
        if not of_captions.overall and not of_graphs.overall:
            raise UserError(
                f"{path} and {references} have neither captions nor relations to compare. Results need "
                '"caption" or "relations", and references "captions" or "relations".'
            )
        scores.append(
            Scores(of_captions.overall | of_graphs.overall, of_captions.per_image | of_graphs.per_image)
        )
    return scores


def compare(first: Scores, second: Scores) -> dict[str, PairedTest]:
    """A paired t-test for each metric that both have a value an image for."""
    shared = [name for name in first.per_image if name in second.per_image]
    return {name: paired_t_test(first.per_image[name], second.per_image[name]) for name in shared}


def _score_captions(path: Path, pairs: Sequence[tuple[Scene, Scene]], java: bool) -> Scores:
    scored = [(prediction, truth) for prediction, truth in pairs if truth.captions]
    lacking = [prediction.id for prediction, _ in scored if prediction.caption is None]
    if len(lacking) == len(scored):
        return Scores()
    if lacking:
        raise UserError(
            f'{path} has no caption for {_some(lacking)}. Give each one a "caption", even if empty.'
        )
    if unreferenced := [truth.id for _, truth in pairs if not truth.captions]:
        _logger.warning("Caption scores leave out %s, for want of reference captions.", _some(unreferenced))
    candidates = [prediction.caption or "" for prediction, _ in scored]
    scores = score_captions(candidates, [truth.captions for _, truth in scored], java)
    _logger.info(
        "%s: %d captions, of which %.2f%% end on an article or a preposition.",
        *(path, len(candidates), bad_ending_rate(candidates)),
    )
    return Scores(scores.corpus, scores.per_image)


def _score_graphs(
    pairs: Sequence[tuple[Scene, Scene]], predicates: Sequence[str] | None, seen: set[graphs.Triplet] | None
) -> Scores:
    if all(prediction.relations is None for prediction, _ in pairs):
        return Scores()
    hits = [
        graphs.image_hits(prediction, truth, seen) for prediction, truth in pairs if truth.graph.relations
    ]
    overall = graphs.recalls(hits, predicates)
    each = [graphs.recalls([image]) if image["predicted"] else {} for image in hits]
    # mR@K is a mean over predicates, so an image has no value of its own.
    names = [name for name in overall if not name.startswith("mR")]
    return Scores(overall, {name: np.array([image.get(name, np.nan) for image in each]) for name in names})


def _read_scenes(path: Path) -> Iterator[Scene]:
    """A scene file without its features, which scoring does not need."""
    report = Report()
    for place, fields in scene_file.read_fields(path, report):
        for part in (fields, fields.get("truth", {})):
            part.pop("features", None)
        with report.guard(place, fields["id"]):
            scene = scene_file.scene_from_fields(fields)
            graphs.triplets(scene.graph)  # Refuses relations without labels while their line is known.
        yield scene
    report.log()


def _read_results(path: Path) -> list[Scene]:
    if sources.recognise(path) is sources.SCENE_FILE:
        return list(_read_scenes(path))
    return [Scene(id=image, width=1, height=1, caption=caption) for image, caption in read_captions(path)]


def _read_references(path: Path) -> list[Scene]:
    if sources.recognise(path) is sources.SCENE_FILE:
        return list(_read_scenes(path))
    captions = collections.defaultdict(list)
    for image, caption in read_captions(path):
        captions[image].append(caption)
    return [Scene(id=image, width=1, height=1, captions=group) for image, group in captions.items()]


def _read_triplets(path: Path) -> set[graphs.Triplet]:
    """Those of the training split, or of every scene if the file marks none as such."""
    scenes = list(_read_scenes(path))
    training = [scene for scene in scenes if scene.split == "train"] or scenes
    if seen := {triplet for scene in training for triplet in graphs.triplets(scene.graph)}:
        return seen
    raise UserError(f"{path} has no relations. Name a scene file of the training graphs.")


def _key_for(files: Sequence[Sequence[Scene]]) -> Callable[[_Id], str]:
    """Ids match loosely, as 42 does COCO_val2014_000000000042.jpg, unless that would confuse two images."""
    for scenes in files:
        first: dict[str, _Id] = {}
        if any(name_different_files(first.setdefault(image_key(s.id), s.id), s.id) for s in scenes):
            return str
    return image_key


def _by_key(path: Path, scenes: Sequence[Scene], key: Callable[[_Id], str]) -> dict[str, Scene]:
    by_key: dict[str, Scene] = {}
    for scene in scenes:
        if by_key.setdefault(key(scene.id), scene) is not scene:
            raise UserError(
                f"{path} has more than one result for image {scene.id!r}. Keep one an image; "
                "a file of reference captions goes after --references."
            )
    return by_key


def _merged_by_key(scenes: Sequence[Scene], key: Callable[[_Id], str]) -> dict[str, Scene]:
    """An image's reference captions may be spread over several entries."""
    by_key: dict[str, Scene] = {}
    for scene in scenes:
        earlier = by_key.setdefault(key(scene.id), scene)
        if earlier is not scene:
            if earlier.graph.relations and scene.graph.relations:
                raise UserError(f"the references have two graphs for image {scene.id!r}. Keep one.")
            with_graph = scene if scene.graph.relations else earlier
            by_key[key(scene.id)] = with_graph.replace(captions=[*earlier.captions, *scene.captions])
    return by_key


def _check_within(
    path: Path, scenes: dict[str, Scene], other: Path, keys: Collection[str], remedy: str
) -> None:
    if absent := [scene.id for key, scene in scenes.items() if key not in keys]:
        raise UserError(f"{path} has {_some(absent)} that {other} lacks. {remedy}")


def _some(ids: Sequence[_Id]) -> str:
    examples = ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")
    return f"{len(ids)} image{'s' * (len(ids) > 1)} ({examples})"
