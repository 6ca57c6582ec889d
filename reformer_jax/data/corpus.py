"""A training split's captions as numbers, and the names in it. Made from the index, without features."""

import array
import collections
import dataclasses
import inspect
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from reformer_jax import text
from reformer_jax.data.dataset import Split
from reformer_jax.data.pairs import named_regions
from reformer_jax.model.card import Card
from reformer_jax.model.links import LONGEST_PHRASE
from reformer_jax.runtime.caches import cached_arrays, digest
from reformer_jax.scene import Phrase, Scene

_CACHE_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokens index `words`, which holds every word, commonest first, so nothing here depends on a model."""

    key: str
    words: list[str]
    labels: list[str]
    predicates: list[str]
    word_counts: Int[np.ndarray, " words"]
    predicate_counts: Int[np.ndarray, " predicates"]
    tokens: Int[np.ndarray, " tokens"]
    caption_starts: Int[np.ndarray, " captions_and_one"]  # into `tokens`
    image_starts: Int[np.ndarray, " images_and_one"]  # into `caption_starts`
    phrase_lengths: Int[np.ndarray, " tokens"]  # Of the phrase that ends at each token, or 0.
    links: Int[np.ndarray, "links 2"]  # A phrase's last token and a box that it names, in order.

    @classmethod
    def of(cls, split: Split) -> "Corpus":
        key = digest([_CACHE_VERSION, split.dataset.fingerprint, split.name, inspect.getsource(text)])
        arrays: dict[str, Any] = dict(cached_arrays("corpus", key, lambda: _read(split)))
        return cls(key, **json.loads(arrays.pop("names").tobytes()), **arrays)

    @property
    def caption_counts(self) -> Int[np.ndarray, " images"]:
        return np.diff(self.image_starts)

    def captions(self, image: int) -> list[Int[np.ndarray, " words"]]:
        starts = self.caption_starts[self.image_starts[image] : self.image_starts[image + 1] + 1]
        return [self.tokens[start:end] for start, end in itertools.pairwise(starts.tolist())]

    def frequent_words(self, min_count: int) -> list[str]:
        return self.words[: int((self.word_counts >= min_count).sum())]

    def model_ids(self, card: Card) -> Int[np.ndarray, " words"]:
        """Each word's id in the model. Words that it lacks get distinct ids past its last.

        The reward compares those, so that the unknown word earns nothing.
        """
        return np.array(
            [card.word_ids.get(word, card.word_count + i) for i, word in enumerate(self.words)], np.int32
        )

    def row_lengths(self, max_words: int, captions: int) -> Int[np.ndarray, " images"]:
        """The most tokens, end tokens included, that `captions` of each image's captions can take."""
        lengths = np.minimum(np.diff(self.caption_starts), max_words) + 1
        totals = np.concatenate([[0], lengths.cumsum()])
        rows = np.diff(totals[self.image_starts])
        for image in np.flatnonzero(self.caption_counts > captions):
            own = lengths[self.image_starts[image] : self.image_starts[image + 1]]
            rows[image] = np.sort(own)[-captions:].sum()
        return rows


def _read(split: Split) -> dict[str, np.ndarray]:
    first_seen: dict[str, int] = {}
    labels: collections.Counter[str] = collections.Counter()
    predicates: collections.Counter[str] = collections.Counter()
    tokens, caption_starts, image_starts = array.array("i"), array.array("q", [0]), array.array("q", [0])
    lengths, links = array.array("b"), array.array("q")
    for scene in split.annotations():
        labels.update(scene.labels or ())
        labels.update(scene.truth.labels or () if scene.truth else ())
        predicates.update(relation.predicate for relation in scene.annotated.relations or ())
        captions = map(text.without_markers, scene.captions)
        for caption, phrases in zip(captions, scene.phrases or itertools.repeat(()), strict=False):
            if not (words := text.tokenize(caption)):
                continue
            lengths.extend([0] * len(words))
            for last, length, boxes in _in_words(scene, caption, phrases, len(words)):
                lengths[len(tokens) + last] = length
                links.extend(number for box in boxes for number in (len(tokens) + last, box))
            tokens.extend(first_seen.setdefault(word, len(first_seen)) for word in words)
            caption_starts.append(len(tokens))
        image_starts.append(len(caption_starts) - 1)

    counts = np.bincount(np.asarray(tokens), minlength=len(first_seen))
    words = _commonest_first(dict(zip(first_seen, counts.tolist(), strict=True)))
    order = np.array([first_seen[word] for word in words], np.int64)
    names = {"words": words, "labels": _commonest_first(labels), "predicates": _commonest_first(predicates)}
    return {
        "names": np.frombuffer(json.dumps(names).encode(), np.uint8),
        "word_counts": counts[order],
        "predicate_counts": np.array([predicates[name] for name in names["predicates"]], np.int64),
        "tokens": np.argsort(order).astype(np.int32)[np.asarray(tokens)],
        "caption_starts": np.asarray(caption_starts),
        "image_starts": np.asarray(image_starts),
        "phrase_lengths": np.asarray(lengths),
        "links": np.asarray(links).reshape(-1, 2),
    }


def _in_words(
    scene: Scene, caption: str, phrases: Sequence[Phrase], words: int
) -> Iterator[tuple[int, int, Sequence[int]]]:
    """Each phrase's last word, its length in words, and the regions that stand for its boxes."""
    for start, end, boxes in sorted(phrases, key=lambda phrase: phrase.end):
        before, through = (min(len(text.tokenize(caption[:place])), words) for place in (start, end))
        if through > before:
            yield through - 1, min(through - before, LONGEST_PHRASE), named_regions(scene, boxes)


def _commonest_first(counts: dict[str, int]) -> list[str]:
    return sorted(counts, key=lambda name: (-counts[name], name))
