"""Scores saved results against a file of references. Either may be in any format of captions or graphs."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file, sources, text
from reformer_jax.formats.context import Context
from reformer_jax.formats.identity import Entry, Images
from reformer_jax.formats.piece import Piece
from reformer_jax.formats.report import Report
from reformer_jax.metrics import graphs
from reformer_jax.metrics.captions import bad_ending_rate, score_captions
from reformer_jax.metrics.significance import PairedTest, paired_t_test
from reformer_jax.scene import Scene, split_name

_logger = logging.getLogger(__name__)

_Id = str | int
_REFERENCES = "references"
_NO_SIZE = (1, 1)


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
    truth_of, predictions = _read(references, results)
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
        of_captions = _score_captions(path, pairs, java)
        of_graphs = _score_graphs(path, pairs, names, training)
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
    path: Path,
    pairs: Sequence[tuple[Scene, Scene]],
    predicates: Sequence[str] | None,
    seen: set[graphs.Triplet] | None,
) -> Scores:
    if all(prediction.relations is None for prediction, _ in pairs):
        return Scores()
    pairs = [(prediction, truth.graph) for prediction, truth in pairs if truth.graph.relations]
    resized = [prediction.id for prediction, truth in pairs if _is_resized(prediction, truth)]
    if resized:
        _logger.warning(
            "%s has %s at another size than the references. Their boxes are scaled to match.",
            path,
            _some(resized),
        )
    hits = [graphs.image_hits(_at_size_of(truth, prediction), truth, seen) for prediction, truth in pairs]
    _warn_of_foreign_names(path, pairs)
    overall = graphs.recalls(hits, predicates)
    each = [graphs.recalls([image]) if image["predicted"] else {} for image in hits]
    # mR@K is a mean over predicates, so an image has no value of its own.
    names = [name for name in overall if not name.startswith("mR")]
    return Scores(overall, {name: np.array([image.get(name, np.nan) for image in each]) for name in names})


def _is_resized(prediction: Scene, truth: Scene) -> bool:
    """Boxes that do not fit their own image say nothing of its scale."""
    sizes = [(scene.width, scene.height) for scene in (prediction, truth)]
    return not (
        np.allclose(sizes[0], sizes[1], rtol=0.02)
        or prediction.boxes_stray
        or truth.boxes_stray
        or _NO_SIZE in sizes
    )


def _at_size_of(truth: Scene, prediction: Scene) -> Scene:
    if not _is_resized(prediction, truth):
        return prediction
    scale = [truth.width / prediction.width, truth.height / prediction.height] * 2
    return prediction.replace(boxes=prediction.boxes * scale, width=truth.width, height=truth.height)


def _warn_of_foreign_names(path: Path, pairs: Sequence[tuple[Scene, Scene]]) -> None:
    """A recall of 0 that comes of two vocabularies says nothing of the graphs."""
    sides = [
        {triplet for scene in side for triplet in graphs.triplets(scene)} for side in zip(*pairs, strict=True)
    ]
    for kind, places in {"labels": (0, 2), "predicates": (1,)}.items():
        names = [{triplet[place] for triplet in side for place in places} for side in sides]
        if names and all(names) and names[0].isdisjoint(names[1]):
            _logger.warning(
                "%s shares no %s with the references (%r against %r), so nothing can be hit.",
                *(path, kind, min(names[0]), min(names[1])),
            )


def _read(references: Path, results: Sequence[Path]) -> tuple[dict[str, Scene], list[dict[str, Scene]]]:
    """The references and each file's results, under keys that are equal for one image."""
    report = Report()
    files = {**{str(number): path for number, path in enumerate(results)}, _REFERENCES: references}
    found: dict[str, dict[str, Scene]] = {role: {} for role in files}
    with Images(report, scoring=True) as images:
        for role, path in files.items():
            _add(images, role, path, report)
        images.settle()
        for key in images.keys:
            entries = images[key]
            for role, path in files.items():
                pieces = [entry.piece for entry in entries if entry.role == role]
                if (
                    scene := _reference(pieces, report)
                    if role == _REFERENCES
                    else _result(path, pieces, report)
                ):
                    found[role][key] = scene
    report.log()
    for role, path in files.items():
        if not found[role]:
            raise UserError(
                f"{path} is {sources.recognise(path).name}, with no captions or relations in it. Name another."
            )
    return found.pop(_REFERENCES), list(found.values())


def _add(images: Images, role: str, path: Path, report: Report) -> None:
    context = Context(report, files=[path])
    for source in sources.open_sources([path]):
        for piece in source.pieces(context):
            if role != _REFERENCES and source.format is not sources.SCENE_FILE and piece.captions:
                if len(piece.captions) > 1:
                    raise _several(path, piece)
                piece.caption = piece.captions[0]
            # A result that lacks its caption is an error, but COCO's list of images may be longer.
            piece.vouched |= role != _REFERENCES and source.format is not sources.COCO
            images.add(Entry(role, source.name, piece))


def _counts(piece: Piece) -> bool:
    """Whether this says more than that the image exists, as COCO's list of images does."""
    return bool(piece.captions or piece.vouched) or piece.relations is not None


def _result(path: Path, pieces: Sequence[Piece], report: Report) -> Scene | None:
    given = list(filter(_counts, pieces))
    if len(given) > 1:
        raise _several(path, given[1])
    return _scene(given[0], pieces, report, caption=given[0].caption) if given else None


def _several(path: Path, piece: Piece) -> UserError:
    return UserError(
        f"{path} has more than one result for image {piece.id!r}. Keep one an image; "
        "a file of reference captions goes after --references."
    )


def _reference(pieces: Sequence[Piece], report: Report) -> Scene | None:
    """An image's reference captions may be spread over several entries."""
    if not any(map(_counts, pieces)):
        return None
    with_graph = [piece.truth or piece for piece in pieces if (piece.truth or piece).relations]
    if len(with_graph) > 1:
        raise UserError(
            f"{with_graph[1].place}: this is a second graph for image {pieces[0].id!r}. Keep one."
        )
    given = [caption for piece in pieces for caption in piece.captions]
    captions = list(filter(str.strip, given))
    report.note("empty reference captions left out", pieces[0].id, len(given) - len(captions))
    return _scene((with_graph or pieces)[0], pieces, report, captions=captions)


def _scene(piece: Piece, others: Sequence[Piece], report: Report, **fields: Any) -> Scene:
    """Without features, which scoring does not need."""
    size = next((other.size for other in (piece, *others) if other.size), _NO_SIZE)
    fields |= {
        name: value
        for name in ("boxes", "labels", "scores", "relations")
        if (value := getattr(piece, name)) is not None
    }
    with report.guard(piece.place, piece.id):
        scene = Scene(id=piece.id, width=size[0], height=size[1], **fields)
        graphs.triplets(scene)  # Refuses relations without labels while their line is known.
    if size != _NO_SIZE and scene.relations:
        scene_file.note_stray_boxes(scene, report)
    return scene


def _read_triplets(path: Path) -> set[graphs.Triplet]:
    """Those of the training split, or of every image if the file marks none as such."""
    report = Report()
    by_split: dict[bool, set[graphs.Triplet]] = {}
    for source in sources.open_sources([path]):
        for piece in source.pieces(Context(report, files=[path])):
            found = graphs.triplets(_scene(piece.truth or piece, (), report))
            by_split.setdefault(split_name(piece.split or "") == "train", set()).update(found)
    if seen := by_split.get(True, by_split.get(False)):
        return seen
    raise UserError(f"{path} has no relations. Name a file of the training graphs.")


def _check_within(
    path: Path, scenes: dict[str, Scene], other: Path, keys: Collection[str], remedy: str
) -> None:
    if absent := [scene.id for key, scene in scenes.items() if key not in keys]:
        raise UserError(f"{path} has {_some(absent)} that {other} lacks. {remedy}")


def _some(ids: Sequence[_Id]) -> str:
    examples = ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")
    return f"{len(ids)} image{'s' * (len(ids) > 1)} ({examples})"
