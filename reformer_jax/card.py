"""`Card`: everything about a model but its weights. Ids exist only here, so they cannot disagree with them."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp

from reformer_jax.config import ModelConfig
from reformer_jax.model.inputs import END, UNKNOWN_LABEL, UNKNOWN_WORD
from reformer_jax.model.network import Blueprint

FIRST_WORD = UNKNOWN_WORD + 1
FIRST_LABEL = UNKNOWN_LABEL + 1
FIRST_PREDICATE = 1


def label_key(name: str) -> str:
    """One spelling for "Traffic_light" and "traffic light", so that two label sets share what they can."""
    return " ".join(name.replace("_", " ").casefold().split())


@dataclasses.dataclass(frozen=True)
class Card:
    """A model's architecture, its vocabularies, and what it was trained on.

    Attributes:
        config: `use_features` and `use_labels` say what it was really trained with.
        words: In id order, from `FIRST_WORD` on. `labels` and `predicates` likewise.
        feature_source: The extractor of its features, when that is known.
        max_regions: An image with more is described from that many.
        outputs: Which of "captions", "relations" and "labels" it was trained to predict.
    """

    config: ModelConfig
    words: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    predicates: tuple[str, ...] = ()
    feature_dim: int = 0
    feature_source: str | None = None
    max_regions: int = 100
    beam_size: int = 3
    outputs: tuple[str, ...] = ()

    def blueprint(self, dtype: jnp.dtype = jnp.dtype("float32")) -> Blueprint:  # noqa: B008
        return Blueprint(
            self.config,
            words=FIRST_WORD + len(self.words),
            labels=FIRST_LABEL + len(self.labels),
            predicates=FIRST_PREDICATE + len(self.predicates),
            feature_dim=self.feature_dim,
            dtype=dtype,
        )

    @functools.cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: i for i, word in enumerate(self.words, FIRST_WORD)}

    @functools.cached_property
    def predicate_ids(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(self.predicates, FIRST_PREDICATE)}

    @functools.cached_property
    def _label_ids(self) -> dict[str, int]:
        return {label_key(name): i for i, name in enumerate(self.labels, FIRST_LABEL)}

    def label_ids(self, names: Iterable[str]) -> list[int]:
        known = self._label_ids
        return [known.get(name) or known.get(label_key(name), UNKNOWN_LABEL) for name in names]

    def caption_words(self, tokens: Sequence[int]) -> list[str]:
        """The words up to the first END."""
        length = list(tokens).index(END) if END in tokens else len(tokens)
        return ["UNK" if i == UNKNOWN_WORD else self.words[i - FIRST_WORD] for i in tokens[:length]]
