"""Objects that a caption names and its image lacks: CHAIR (Rohrbach et al. 2018)."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from reformer_jax.metrics.significance import ScoreSheet, Tally
from reformer_jax.scene import name_key
from reformer_jax.text import tokenize

_Words = tuple[str, ...]

# The paper's exceptions. A baby elephant is no person, and a train track no train.
_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()  # noqa: SIM905
_READ_AS = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    **{f"passenger {vehicle}": vehicle for vehicle in ("jet", "train")},
    "toilet seat": "toilet",
    "train track": "track",
}
_IRREGULAR = {
    "man": "men",
    "child": "children",
    "goose": "geese",
    "mouse": "mice",
    "foot": "feet",
    "tooth": "teeth",
    "f": "ves",
    "fe": "ves",
    "y": "ies",
}


class Mention(NamedTuple):
    """Words of a caption, and the object that they stand for."""

    words: str
    object: str


class Objects:
    """Finds the objects that a data set labels in captions.

    If all its labels are COCO's, the objects are COCO's 80. Otherwise they are the labels themselves, with
    COCO's synonyms for those that have any: of an object that nobody labelled, no absence is known.
    """

    def __init__(self, labels: Iterable[str], synonym_lines: Iterable[str] | None = None) -> None:
        names, coco = set(map(name_key, labels)), _synonyms(synonym_lines)
        are_cocos = names <= coco.keys()
        self._object_of: dict[_Words, str | None] = {}
        for thing, synonyms in coco.items():
            if are_cocos or not names.isdisjoint(synonyms):
                # Outside COCO, "table" is a better name than "dining table".
                self._learn(synonyms, thing if are_cocos else min(names & {*synonyms}, key=synonyms.index))
        for name in sorted(names):  # "tree" comes before "trees", which so becomes its plural.
            self._learn([name, *_singulars(name)], self._object_of.get(_words(name)) or name)
        for phrase, word in _READ_AS.items():
            self._learn([phrase], self._object_of.get((word,)))
        # A hot dog is no dog, even where only dogs are labelled.
        self._learn([synonym for synonyms in coco.values() for synonym in synonyms if " " in synonym], None)
        self._longest = max(map(len, self._object_of))

    def of_label(self, label: str) -> str | None:
        return self._object_of.get(_words(name_key(label)))

    def mentions(self, caption: str) -> list[Mention]:
        """From left to right, the longest phrase first. An object that is named twice counts twice."""
        words, start, found = tuple(tokenize(caption)), 0, []
        while start < len(words):
            phrases = [words[start : start + length] for length in range(self._longest, 0, -1)]
            phrase = next((phrase for phrase in phrases if phrase in self._object_of), phrases[-1])
            if thing := self._object_of.get(phrase):
                found.append(Mention(" ".join(phrase), thing))
            start += len(phrase)
        if {"toilet", "toilets"}.isdisjoint(words):
            return found
        return [mention for mention in found if mention.words not in ("seat", "seats")]  # It is no chair.

    def _learn(self, names: Iterable[str], thing: str | None) -> None:
        """A phrase keeps its first meaning."""
        for name in names:
            for form in filter(None, map(_words, [name, *_plurals(name)])):
                self._object_of.setdefault(form, thing)


class Hallucinations(NamedTuple):
    """For each caption, the objects that it names, and those of them that its image lacks."""

    mentioned: list[list[Mention]]
    invented: list[list[Mention]]
    scores: ScoreSheet


def find_hallucinations(
    candidates: Sequence[str],
    references: Sequence[Sequence[str]],
    labels: Sequence[Collection[str] | None],
    synonym_lines: Iterable[str] | None = None,
) -> Hallucinations | None:
    """CHAIRs, the percentage of captions with an invented object, and CHAIRi, that of mentions.

    An image has the objects of its labels and those that its references name.

    Args:
        candidates: One raw caption an image.
        references: Each image's raw reference captions.
        labels: Each image's labels. With None they are unknown, and the image is left out.
        synonym_lines: For each object its name and its other words, with commas. By default ours, for COCO.

    Returns:
        None if there are no labels, or if no caption names any, as when they are in another language.
    """
    if not any(labels):
        return None
    objects = Objects((label for image in labels for label in image or ()), synonym_lines)
    mentioned, invented, any_named = [], [], False
    for candidate, captions, names in zip(candidates, references, labels, strict=True):
        named = {mention.object for caption in captions for mention in objects.mentions(caption)}
        present = named | set(map(objects.of_label, names or ()))
        mentioned.append([] if names is None else objects.mentions(candidate))
        invented.append([mention for mention in mentioned[-1] if mention.object not in present])
        any_named |= bool(named or mentioned[-1])
    if not any_named:
        return None
    wrong, every = (np.array([len(image) for image in side]) for side in (invented, mentioned))
    known = np.array([names is not None for names in labels])
    tallies = {
        "CHAIRs": Tally.of_ratio(100 * (wrong > 0), known),
        "CHAIRi": Tally.of_ratio(100 * wrong, every),
    }
    scores = ScoreSheet.of(tallies)
    for values in scores.per_image.values():
        values[~known] = np.nan
    return Hallucinations(mentioned, invented, scores)


def _words(name: str) -> _Words:
    return tuple(tokenize(name))


def _plurals(name: str) -> list[str]:
    """Some of these are no words, which does no harm. But "cares" must not be the plural of "car"."""
    irregular = [name.removesuffix(one) + many for one, many in _IRREGULAR.items() if name.endswith(one)]
    endings = ["s", "es"] if name.endswith(("s", "x", "z", "ch", "sh", "o")) else ["s"]
    return [name + ending for ending in endings] + irregular


def _singulars(name: str) -> list[str]:
    """For a label such as "shoes". Shorts are not short, nor are glasses a glass."""
    is_plural = name.endswith("s") and not name.endswith(("ss", "us", "sses", "shorts"))
    return [name[:-1]] if is_plural else []


def _synonyms(lines: Iterable[str] | None) -> Mapping[str, list[str]]:
    if lines is None:
        lines = Path(__file__).with_name("coco_synonyms.txt").read_text(encoding="utf-8").splitlines()
    rows = [list(filter(None, map(name_key, line.split(",")))) for line in lines if not line.startswith("#")]
    return {row[0]: row for row in rows if row}
