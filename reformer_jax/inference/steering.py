"""Captions that are about chosen boxes, or that state chosen relations."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from reformer_jax.boxes import areas, is_view
from reformer_jax.data.caption_graphs import BREAKS, spellings
from reformer_jax.data.regions import kept_boxes
from reformer_jax.errors import UserError
from reformer_jax.inference.questions import Steering
from reformer_jax.model.card import Card
from reformer_jax.model.decoding.constraints import Demand, Words, transitions
from reformer_jax.model.inputs import UNKNOWN_WORD
from reformer_jax.scene import Relation, Scene, name_key

Box = int | str  # Its number, or a label, which stands for the most confident box that has it.


def checked_wishes(about: Any, stating: Any) -> tuple[list[Box], list[Sequence[Any]]]:
    about, stating = (() if given is None else given for given in (about, stating))
    if isinstance(about, str) or not isinstance(about, Iterable):
        raise UserError(f'about is {about!r}. Give a list of boxes, as in [3, 7] or ["dog"].')
    triples = list(stating) if isinstance(stating, Iterable) else [stating]
    if not all(
        isinstance(each, list | tuple) and len(each) in (3, 4) and isinstance(each[1], str)
        for each in triples
    ):
        raise UserError(
            f'stating is {stating!r}. Give relations as in [(3, "riding", 7)], or --stating man,riding,horse.'
        )
    return list(about), triples


def steering(
    scene: Scene, card: Card, about: Iterable[Box], stating: Iterable[Sequence[Any]], width: int
) -> tuple[Steering, list[Relation]]:
    """For a batch of this one scene, padded to `width` regions. And the relations, between numbered boxes."""
    names: dict[int, frozenset[Words]] = {}

    def asked(box: Box, other_than: int | None = None) -> int:
        """A box that was asked for by a word keeps that word: "girl" is not just any person."""
        number = _numbered(scene, card, box, other_than)
        names[number] = _wordings(
            card, "label", box if isinstance(box, str) else (scene.labels or ())[number]
        )
        return number

    boxes, stated = set(map(asked, about)), []
    for subject, predicate, target, *_ in stating:
        first = asked(subject)
        stated.append(Relation(first, predicate, asked(target, other_than=first)))
    ends = {box for relation in stated for box in (relation.subject, relation.object)}
    breaks = frozenset(card.word_ids[word] for word in BREAKS if word in card.word_ids)
    demands = [Demand((names[s], _wordings(card, "predicate", p), names[o]), breaks) for s, p, o, _ in stated]
    demands += [Demand((names[box],)) for box in sorted(boxes - ends)]
    is_asked = np.isin(kept_boxes(scene, card.max_regions), list(names))
    table = transitions(list(dict.fromkeys(demands)), card.word_count)
    return Steering(np.pad(is_asked, (0, width - len(is_asked)))[None], table[None]), stated  # type: ignore[arg-type]


def _numbered(scene: Scene, card: Card, box: Box, other_than: int | None = None) -> int:
    where, kept = f"image {scene.id!r}", kept_boxes(scene, card.max_regions)
    if not (labels := scene.labels):
        raise UserError(f"{where} has no labelled boxes, so a caption cannot name one. Give it labels.")
    usable = [number for number in kept[~is_view(scene)[kept]].tolist() if number != other_than]
    if isinstance(box, str):
        names = {name_key(box), name_key(card.renamed("label", box))}
        matches = [number for number in usable if name_key(labels[number]) == name_key(box)]
        matches = matches or [number for number in usable if names & {*spellings(labels[number])}]
        if matches:
            return max(
                matches, key=(areas(scene.boxes) if scene.scores is None else scene.scores).__getitem__
            )
    elif isinstance(box, numbers.Integral) and box in usable:
        return int(box)
    choices = ", ".join(f"{number} ({labels[number]})" for number in usable) or "none"
    raise UserError(f"{where} has no box {box!r} that the model can use here. Choose from: {choices}.")


def _wordings(card: Card, kind: str, name: str) -> frozenset[Words]:
    """The ways to say a label or a predicate. The model's other names for it stand in if it lacks those words."""
    own = name_key(card.renamed(kind, name))
    others = [own, *(old for of_kind, old, new in card.names if of_kind == kind and name_key(new) == own)]
    for names in (spellings(name) if kind == "label" else [name_key(name)], others):
        if known := {
            ids for each in names if (ids := tuple(card.caption_ids(each))) and UNKNOWN_WORD not in ids
        }:
            return frozenset(known)
    raise UserError(
        f"The model has no word for the {kind} {name!r}. Ask for another, or fine-tune it on that word."
    )
