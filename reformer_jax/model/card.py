"""`Card`: everything about a model but its weights. Ids exist only here, so they cannot disagree with them."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from reformer_jax.config import ModelConfig
from reformer_jax.feature_source import same_features
from reformer_jax.model.inputs import (
    BACKGROUND,
    END,
    FIRST_LABEL,
    FIRST_PREDICATE,
    FIRST_WORD,
    UNKNOWN_LABEL,
    UNKNOWN_WORD,
)
from reformer_jax.scene import Renaming, Scene, name_key
from reformer_jax.text import is_by_character, is_unspaced, spelt, tokenize, without_markers


class Word(NamedTuple):
    """A token of a caption: `caption[start:end]`, which is all or a part of `caption.split()[chunk]`."""

    id: int
    chunk: int
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class Card:
    """A model's architecture, its vocabularies, and what it was trained on.

    Attributes:
        config: `use_features` and `use_labels` say what it was really trained with.
        words: In id order, from `FIRST_WORD` on. `labels` and `predicates` likewise.
        feature_source: The extractor of its features, when that is known.
        max_regions: An image with more is described from that many.
        beam_size: 0 chooses a caption by consensus.
        outputs: Which of "captions", "relations", "labels" and "phrases" it was trained to predict.
        names: Other spellings of its labels and predicates, from `data.names`.
        min_confidence: What a relation needs to be printed or drawn.
        predicate_frequencies: How often an epoch showed each predicate. Older models have none.
        terms: What its README says of the use of its weights, in paragraphs. They pass to every copy.
    """

    config: ModelConfig
    words: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    predicates: tuple[str, ...] = ()
    feature_dim: int = dataclasses.field(default=0, metadata={"range": (0, math.inf)})
    feature_source: str | None = None
    max_regions: int = dataclasses.field(default=100, metadata={"range": (1, math.inf)})
    beam_size: int = dataclasses.field(default=3, metadata={"range": (0, math.inf)})
    outputs: tuple[str, ...] = ()
    names: tuple[Renaming, ...] = ()
    min_confidence: float = dataclasses.field(default=0.0, metadata={"range": (0, 1)})
    predicate_frequencies: tuple[float, ...] = ()
    terms: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(map(tuple, self.names)))  # JSON has only lists.

    def replace(self, **changes: Any) -> "Card":
        """A copy with some fields changed, of its own or of its `config`."""
        of_config = {name: changes.pop(name) for name in vars(self.config) if name in changes}
        return dataclasses.replace(self, config=dataclasses.replace(self.config, **of_config), **changes)

    def reads(self, dim: int, source: str | None) -> bool:
        """Whether it takes features, and these may be from the extractor that it was trained on."""
        is_alike = dim == self.feature_dim and same_features(source, self.feature_source)
        return self.config.use_features and is_alike

    @property
    def word_count(self) -> int:
        """Like the next two, it includes the ids with a fixed meaning."""
        return FIRST_WORD + len(self.words)

    @property
    def label_count(self) -> int:
        return FIRST_LABEL + len(self.labels)

    @property
    def predicate_count(self) -> int:
        return FIRST_PREDICATE + len(self.predicates)

    @functools.cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words, FIRST_WORD)}

    def renamed(self, kind: str, name: str) -> str:
        """A label or predicate as this model spells it."""
        return self._spellings.get((kind, name_key(name)), name)

    def in_own_names(self, scene: Scene) -> Scene:
        """The scene with its labels and predicates `renamed`."""
        return scene.replace(
            labels=scene.labels and [self.renamed("label", name) for name in scene.labels],
            relations=scene.relations
            and [r._replace(predicate=self.renamed("predicate", r.predicate)) for r in scene.relations],
            truth=scene.truth and self.in_own_names(scene.truth),
        )

    def label_ids(self, names: Iterable[str]) -> list[int]:
        known = self._label_ids
        return [known.get(name) or known.get(name_key(name), UNKNOWN_LABEL) for name in names]

    def predicate_ids(self, names: Iterable[str]) -> list[int]:
        """One that the model lacks is background."""
        known = self._predicate_ids
        return [known.get(name) or known.get(name_key(name), BACKGROUND) for name in names]

    @functools.cached_property
    def _spellings(self) -> dict[tuple[str, str], str]:
        own = {("label", name_key(name)): name for name in reversed(self.labels)}
        own |= {("predicate", name_key(name)): name for name in reversed(self.predicates)}
        return own | {(kind, old): own.get((kind, name_key(new)), new) for kind, old, new in self.names}

    @functools.cached_property
    def _label_ids(self) -> dict[str, int]:
        return self._ids("label", self.labels, FIRST_LABEL)

    @functools.cached_property
    def _predicate_ids(self) -> dict[str, int]:
        # A model may hold two predicates that differ only in case, and each keeps its id.
        exact = {name: i for i, name in enumerate(self.predicates, FIRST_PREDICATE) if not self.names}
        return self._ids("predicate", self.predicates, FIRST_PREDICATE) | exact

    def _ids(self, kind: str, names: Sequence[str], first: int) -> dict[str, int]:
        ids = {name_key(name): i for i, name in enumerate(names, first)}
        aliases = {old: ids.get(name_key(new)) for of_kind, old, new in self.names if of_kind == kind}
        return ids | {old: i for old, i in aliases.items() if i}

    def caption_words(self, caption: str) -> list[Word]:
        """Split as the training captions were, each with its place."""
        split = functools.partial(tokenize, by_character=is_unspaced(caption))
        plain = without_markers(caption)
        tokens, words = iter(split(plain)), []
        for number, chunk in enumerate(re.finditer(r"\S+", caption)):
            part = plain[chunk.start() : chunk.end()]
            own, end = list(itertools.islice(tokens, len(split(part)))), chunk.start()
            # One of its own words is split already, and a second pass may split it further. An older model may
            # have learned <end> as a word, while any model may know "end".
            is_own = chunk[0] in self.word_ids and not (part.isspace() and chunk[0] in ("start", "end"))
            for text in [chunk[0]] if is_own else own:
                letters = re.compile(re.escape(spelt([text])).replace("'", "."), re.IGNORECASE)
                found = letters.search(caption if is_own else plain, end, chunk.end())
                start, end = found.span() if found else (chunk.start(), chunk.end())
                words.append(Word(self.word_ids.get(text, UNKNOWN_WORD), number, start, end))
        return words

    def caption_ids(self, caption: str) -> list[int]:
        """Without END."""
        return [word.id for word in self.caption_words(caption)]

    def caption_text(self, tokens: Iterable[int]) -> str:
        """The words up to the first END, as a person writes them."""
        ids = itertools.takewhile(lambda token: token != END, tokens)
        words = ("UNK" if i == UNKNOWN_WORD else self.words[i - FIRST_WORD] for i in ids)
        return spelt(words, self._is_by_character)

    @functools.cached_property
    def _is_by_character(self) -> bool:
        return is_by_character(self.words)
