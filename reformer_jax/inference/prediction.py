"""From scenes to predicted scenes."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from reformer_jax.boxes import VIEW_LABEL, is_view, whole_image_box
from reformer_jax.config import WIDEST_BEAM
from reformer_jax.data.caption_graphs import ends_in, label_spans, names_one
from reformer_jax.data.regions import kept_boxes, object_mask
from reformer_jax.errors import UserError
from reformer_jax.inference.decoding import Decoding
from reformer_jax.inference.input_checks import check_true_boxes, require_output, shows_nothing
from reformer_jax.inference.predictor import Predictor, Shape
from reformer_jax.inference.questions import Describe, GraphAnswer, Ranked, Steering
from reformer_jax.inference.steering import Box, steering
from reformer_jax.model.card import Card
from reformer_jax.model.decoding.prefixes import Candidates
from reformer_jax.model.inputs import FIRST_LABEL, FIRST_PREDICATE
from reformer_jax.model.links import named_boxes, phrase_spans
from reformer_jax.scene import Phrase, Relation, Scene

# Everything is "on" the whole image, which says nothing. With a doubtful box's score, those rank low.
_WHOLE_IMAGE_SCORE = 0.25
_IF_SAID = 10  # How many times likelier a box is, if its label ends the phrase.
_CONSENSUS_BATCH = 8  # More leave a CPU's cache, and wait for the longest of more captions.
_STEERED_BEAM = 8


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
    question, card = question_of(predictor, decoding), predictor.card
    size = decoding.images_at_once(batch_size, card.beam_size)
    if predictor.placement.platform == "cpu" and decoding.is_by_consensus(card.beam_size):
        size = min(size, _CONSENSUS_BATCH)
    for batch, shape in predictor.batches(scenes, size):
        for scene, found in zip(batch, start_batch(predictor, question, batch, shape), strict=True):
            yield scene, _with_every_true_box(predictor, decoding, scene, found)


def steered(
    predictor: Predictor, scene: Scene, decoding: Decoding, about: Sequence[Box], stating: Sequence[Any]
) -> Scene:
    """A prediction whose caption names the boxes of `about`. Its `graph` is `stating`, which the caption says."""
    card = predictor.card
    if decoding.is_by_consensus(card.beam_size):  # That would give the plain caption, with the name stuck on.
        decoding = dataclasses.replace(decoding, beam=_STEERED_BEAM)
    question = question_of(predictor, decoding)
    ((_, shape),) = predictor.batches([scene], 1)
    named = scene
    if _needs_labels(scene, card):
        own = next(start_batch(predictor, question, [scene], shape)).labels or ()
        named = scene.replace(labels=[*own, *[VIEW_LABEL] * (len(scene.boxes) - len(own))])
    arrays, stated = steering(named, card, about, stating, shape[1])
    if arrays.transitions.shape[1] * decoding.hypotheses(card.beam_size) > WIDEST_BEAM:
        raise UserError("That is too much to ask with so wide a beam. Narrow it, or name fewer boxes.")
    found = next(start_batch(predictor, question, [scene], shape, arrays))
    if not found.caption:
        raise UserError(
            f"image {scene.id!r}: no caption of {card.config.max_words} words says all that. Ask for less."
        )
    return _with_every_true_box(predictor, decoding, scene, found).replace(graph=stated or None)


def _with_every_true_box(predictor: Predictor, decoding: Decoding, scene: Scene, found: Scene) -> Scene:
    """The caption comes from as many boxes as in training, but a graph must be free to join any that are true."""
    is_sure = scene.scores is None or (scene.scores == 1).all()
    are_true = is_sure and (scene.labels is not None or scene.relations is not None)
    if found.relations is None or not are_true or len(scene.boxes) <= predictor.card.max_regions:
        return found
    check_true_boxes(predictor.card, f"image {scene.id!r}", len(scene.boxes))
    wide = predictor.for_true_boxes
    question = question_of(wide, decoding, ["relations"])
    whole = next(start_batch(wide, question, [scene], (1, wide.padded_width([scene]))))
    return found.replace(relations=whole.relations, labels=whole.labels, scores=whole.scores)


def start_batch(
    predictor: Predictor,
    question: Describe,
    scenes: Sequence[Scene],
    shape: Shape,
    steered_by: Steering | None = None,
    several_a_pair: bool = False,
) -> Iterator[Scene]:
    """Sets the devices to work. Only the first prediction waits for them.

    Every host calls this together, each with scenes of its own, which are padded to `shape`.
    `several_a_pair` adds the relations that ngR@K needs.
    """
    card, decoding = predictor.card, question.decoding
    kept = [kept_boxes(scene, card.max_regions) for scene in scenes]
    seeds, box_scores = np.zeros(shape[0], np.uint32), np.ones(shape, np.float32)
    for row, (scene, boxes) in enumerate(zip(scenes, kept, strict=True)):
        seeds[row] = zlib.crc32(ascii((int(decoding.seed), scene.id)).encode())
        if _needs_labels(scene, card):
            box_scores[row] = -1
        elif (scores := _ranking_scores(scene)) is not None:
            box_scores[row, : len(boxes)] = scores[boxes].clip(min=0)
    arrays = seeds, box_scores, object_mask(scenes, card, shape), steered_by
    answers = predictor.answers(question, scenes, shape, *arrays)

    def predicted(scene: Scene, boxes: Int[np.ndarray, " kept"], answer: Any) -> Scene:
        candidates, links, graph = answer
        fields: dict[str, Any] = {
            "boxes": scene.boxes,
            "labels": scene.labels,
            "scores": _ranking_scores(scene),
        }
        if graph is not None and _needs_labels(scene, card):
            fields |= _label_fields(scene, graph, boxes, card)
        objects = len(scene.boxes) - is_view(scene).sum()  # Views come last.
        fields = {name: values[:objects] for name, values in fields.items() if values is not None}
        if candidates is not None:
            is_blind = all(shows_nothing(scene, own) for own in predictor.cards)
            ranked = [] if is_blind else _captions(candidates, card)
            fields["caption"] = ranked[0][0] if ranked else ""
            fields["candidates"] = ranked if decoding.n_best or decoding.samples else None
        if links is not None:
            fields["caption_phrases"] = linked_phrases(scene, card, fields["caption"], links)
        if graph is not None:
            rankings = (graph.one_a_pair, graph.unconstrained) if several_a_pair else (graph.one_a_pair,)
            relations = (relation for ranked in rankings for relation in _relations(ranked, boxes, card))
            fields["relations"] = list(dict.fromkeys(relations))
        return Scene(id=scene.id, width=scene.width, height=scene.height, **fields)

    return map(predicted, scenes, kept, answers)


def linked_phrases(scene: Scene, card: Card, caption: str, links: Any) -> list[Phrase]:
    """The phrases that name boxes, from the answer of `questions.links` for this caption."""
    words = card.caption_words(caption)
    readers = {word.end: token for token, word in enumerate(words, 1)}  # Each follows the one that chose it.
    found = phrase_spans(links.lengths[1 : len(words) + 1])
    spans = [(words[span[0]].start, words[span[-1]].end) for span in found]
    # The head overlooks the phrases that are seldom linked in its data, such as "a player" in a crowd.
    spans += [(start, end) for start, end in label_spans(caption, scene) if end in readers]
    phrases: list[Phrase] = []
    for start, end in spans:
        is_free = all(end <= other.start or other.end <= start for other in phrases)
        if is_free and (boxes := linked_boxes(scene, card, caption[start:end], links.boxes[readers[end]])):
            phrases.append(Phrase(start, end, boxes))
    return sorted(phrases)


def linked_boxes(
    scene: Scene, card: Card, phrase: str, probabilities: Float[np.ndarray, " regions"]
) -> tuple[int, ...]:
    kept = kept_boxes(scene, card.max_regions)
    labels = scene.labels and [scene.labels[box] for box in kept]
    likely, is_one = np.where(is_view(scene)[kept], 0, probabilities[: len(kept)]), names_one(phrase)
    regions = named_boxes(likely, labels, is_one)
    if labels and not regions:
        regions = named_boxes(_IF_SAID * likely * [ends_in(phrase, x) for x in labels], labels, is_one)
    return tuple(kept[list(regions)].tolist())


def _needs_labels(scene: Scene, card: Card) -> bool:
    return scene.labels is None and "labels" in card.outputs


def _captions(candidates: Candidates, card: Card) -> list[tuple[str, float]]:
    pairs = zip(candidates.tokens.tolist(), candidates.log_probabilities.tolist(), strict=True)
    return [(card.caption_text(tokens), score) for tokens, score in pairs if np.isfinite(score)]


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
    scores[kept] = graph.label_scores[: len(kept)]
    return {"labels": names.tolist(), "scores": scores}


def _ranking_scores(scene: Scene) -> Float[np.ndarray, " boxes"] | None:
    """The prediction carries these, so that a scorer ranks its relations in the order they are listed."""
    if scene.scores is None or (whole := whole_image_box(scene)) is None or is_view(scene).any():
        return scene.scores
    return np.where(np.arange(len(scene.scores)) == whole, _WHOLE_IMAGE_SCORE, scene.scores)
