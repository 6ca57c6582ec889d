"""From scenes to predicted scenes."""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from reformer_jax.boxes import VIEW_LABEL, is_view, whole_image_box
from reformer_jax.data.regions import kept_boxes, object_mask
from reformer_jax.errors import UserError
from reformer_jax.inference.decoding import Decoding
from reformer_jax.inference.input_checks import require_output
from reformer_jax.inference.predictor import Predictor, Shape
from reformer_jax.inference.questions import Describe, GraphAnswer, Ranked
from reformer_jax.model.card import Card
from reformer_jax.model.decoding.prefixes import Candidates
from reformer_jax.model.inputs import END, FIRST_LABEL, FIRST_PREDICATE
from reformer_jax.scene import Relation, Scene

# Everything is "on" the whole image, which says nothing. With a doubtful box's score, those rank low.
_WHOLE_IMAGE_SCORE = 0.25


def question_of(
    predictor: Predictor, decoding: Decoding, outputs: Sequence[str] = (), left_out: Iterable[int] = ()
) -> Describe:
    """The question for `outputs`, or for all that the model has. Refuses choices that it cannot follow."""
    if decoding.n_best or decoding.samples:
        require_output(predictor.card, "captions")
    if decoding.tail:
        require_output(predictor.card, "relations")
        if not predictor.card.predicate_frequencies:
            raise UserError(
                "This model holds no predicate frequencies, which tail needs. Leave tail out, or fine-tune "
                "the model with --config.init_from and --config.data.graphs, which adds them."
            )
    return Describe(
        predictor.card, decoding, tuple(outputs or predictor.card.outputs), tuple(sorted(left_out))
    )


def predictions(
    predictor: Predictor, scenes: Iterable[Scene], decoding: Decoding, batch_size: int
) -> Iterator[tuple[Scene, Scene]]:
    """Each scene with its prediction."""
    question = question_of(predictor, decoding)
    size = decoding.images_at_once(batch_size, predictor.card.beam_size)
    for batch, shape in predictor.batches(scenes, size):
        yield from zip(batch, start_batch(predictor, question, batch, shape), strict=True)


def start_batch(
    predictor: Predictor,
    question: Describe,
    scenes: Sequence[Scene],
    shape: Shape,
    several_a_pair: bool = False,
) -> Iterator[Scene]:
    """Sets the devices to work. Only the first prediction waits for them.

    Every host calls this together, each with scenes of its own, which are padded to `shape`.
    `several_a_pair` adds the relations that ngR@K needs.
    """
    card, seed = predictor.card, question.decoding.seed
    kept = [kept_boxes(scene, card.max_regions) for scene in scenes]
    seeds, box_scores = np.zeros(shape[0], np.uint32), np.ones(shape, np.float32)
    for row, (scene, boxes) in enumerate(zip(scenes, kept, strict=True)):
        seeds[row] = zlib.crc32(ascii((int(seed), scene.id)).encode())
        if _needs_labels(scene, card):
            box_scores[row] = -1
        elif (scores := _ranking_scores(scene)) is not None:
            box_scores[row, : len(boxes)] = scores[boxes].clip(min=0)
    answers = predictor.answers(question, scenes, shape, seeds, box_scores, object_mask(scenes, card, shape))

    def predicted(
        scene: Scene, boxes: np.ndarray, answer: tuple[Candidates | None, GraphAnswer | None]
    ) -> Scene:
        candidates, graph = answer
        fields = {name: getattr(scene, name) for name in ("id", "width", "height", "boxes", "labels")}
        fields["scores"] = _ranking_scores(scene)
        if candidates is not None:
            fields |= _caption_fields(candidates, question)
        if graph is not None:
            rankings = (graph.one_a_pair, graph.unconstrained) if several_a_pair else (graph.one_a_pair,)
            fields["relations"] = list(
                dict.fromkeys(r for each in rankings for r in _relations(each, boxes, card))
            )
            if _needs_labels(scene, card):
                fields |= _label_fields(scene, graph, boxes, card)
        return Scene(**fields)

    return map(predicted, scenes, kept, answers)


def _needs_labels(scene: Scene, card: Card) -> bool:
    return scene.labels is None and "labels" in card.outputs


def _caption_fields(candidates: Candidates, question: Describe) -> dict[str, object]:
    how, (tokens, log_probabilities) = question.decoding, candidates
    lengths = np.minimum((tokens != END).sum(axis=1) + 1, tokens.shape[1])
    order = np.argsort(-log_probabilities / lengths**how.length_penalty, kind="stable")
    ranked = [(question.card.caption_text(tokens[i].tolist()), float(log_probabilities[i])) for i in order]
    listed = [candidate for candidate in ranked if np.isfinite(candidate[1])]
    return {"caption": ranked[0][0], "candidates": listed if how.n_best or how.samples else None}


def _relations(ranked: Ranked, kept: Int[np.ndarray, " kept"], card: Card) -> list[Relation]:
    boxes = kept.tolist()
    return [
        Relation(boxes[subject], card.predicates[predicate - FIRST_PREDICATE], boxes[target], probability)
        for (subject, predicate, target), probability in zip(
            ranked.triples.tolist(), ranked.probabilities.tolist(), strict=True
        )
        if probability >= 0
    ]


def _label_fields(
    scene: Scene, graph: GraphAnswer, kept: Int[np.ndarray, " kept"], card: Card
) -> dict[str, object]:
    names, scores = np.full(len(scene.boxes), "unknown", object), np.zeros(len(scene.boxes))
    names[kept] = [card.labels[i - FIRST_LABEL] for i in graph.labels[: len(kept)]]
    names[is_view(scene)] = VIEW_LABEL
    scores[kept] = graph.label_scores[: len(kept)]
    return {"labels": names.tolist(), "scores": scores}


def _ranking_scores(scene: Scene) -> Float[np.ndarray, " boxes"] | None:
    """The prediction carries these, so that a scorer ranks its relations in the order they are listed."""
    if scene.scores is None or (whole := whole_image_box(scene)) is None or is_view(scene).any():
        return scene.scores
    return np.where(np.arange(len(scene.scores)) == whole, _WHOLE_IMAGE_SCORE, scene.scores)
