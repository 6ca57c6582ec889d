"""The document frequencies of CIDEr-D, as an exact hash table that a compiled step can search."""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from reformer_jax.data.corpus import Corpus
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import END
from reformer_jax.runtime.caches import cached_arrays

ORDERS = 4
_CACHE_VERSION = 1
_Tokens = TypeVar("_Tokens", np.ndarray, Array)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NgramTable:
    """N-grams seen in two or more images, grouped by hash. Any other has the weight of one seen once.

    The tokens themselves are compared, so a hash collision costs time and never changes a score.
    """

    rows: Int[Array | np.ndarray, "rows 5"]  # four tokens, -1 past the n-gram's end, then its frequency
    bucket_starts: Int[Array | np.ndarray, " buckets"]
    documents: int = dataclasses.field(metadata={"static": True})
    fullest_bucket: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, corpus: Corpus, card: Card) -> "NgramTable":
        """Counted on the whole training captions, each with its END. A document is an image."""

        def build() -> dict[str, np.ndarray]:
            tokens = np.insert(corpus.model_ids(card)[corpus.tokens], corpus.caption_starts[1:], END)
            starts = corpus.caption_starts + np.arange(len(corpus.caption_starts))
            images = np.repeat(np.arange(len(corpus.caption_counts)), corpus.caption_counts)
            table = cls.count(tokens, starts, images)
            return {name: np.asarray(value) for name, value in vars(table).items()}

        arrays = cached_arrays("ngrams", [_CACHE_VERSION, corpus.key, card.words], build)
        return cls(**{name: array if array.ndim else array.item() for name, array in arrays.items()})  # type: ignore[arg-type]

    @classmethod
    def count(
        cls,
        tokens: Int[np.ndarray, " tokens"],
        caption_starts: Int[np.ndarray, " captions_and_one"],
        images: Int[np.ndarray, " captions"],
    ) -> "NgramTable":
        """From captions laid end to end, and the image that each belongs to."""
        rows = _shared_ngrams(tokens, caption_starts, images)
        buckets = 1 << (2 * len(rows)).bit_length()
        homes = _bucket(rows[:, :ORDERS], buckets)
        sizes = np.bincount(homes, minlength=buckets)
        fullest = max(int(sizes.max()), 1)
        rows = np.pad(rows[np.argsort(homes, kind="stable")], [(0, fullest), (0, 0)])
        return cls(rows, (sizes.cumsum() - sizes).astype(np.int32), len(np.unique(images)), fullest)

    def weights(self, ngrams: Int[Array, "*shape 4"]) -> Float[Array, "*shape"]:
        """The inverse document frequency of each n-gram."""
        first = jnp.take(self.bucket_starts, _bucket(ngrams, len(self.bucket_starts)), mode="clip")
        window = jax.vmap(lambda row: jax.lax.dynamic_slice_in_dim(self.rows, row, self.fullest_bucket))
        rows = window(first.reshape(-1)).reshape(*first.shape, self.fullest_bucket, ORDERS + 1)
        found = (rows[..., :ORDERS] == ngrams[..., None, :]).all(axis=-1)
        frequency = jnp.where(found, rows[..., ORDERS], 1).max(axis=-1, initial=1)
        # As log1p, an n-gram in every image weighs exactly 0, and one in nearly all keeps its digits.
        return jnp.log1p((self.documents - frequency) / frequency)


def _bucket(ngrams: _Tokens, buckets: int) -> _Tokens:
    """The same arithmetic in NumPy and on the device."""
    tokens = ngrams.astype(np.uint32)
    mixed = tokens[..., 0] * np.uint32(0x9E3779B1)
    for place in range(1, ORDERS):
        mixed = (mixed ^ (mixed >> 15) ^ tokens[..., place]) * np.uint32(0x85EBCA6B)
    return ((mixed ^ (mixed >> 16)) & np.uint32(buckets - 1)).astype(np.int32)  # type: ignore[return-value]


def _shared_ngrams(
    tokens: np.ndarray, caption_starts: np.ndarray, images: np.ndarray
) -> Int[np.ndarray, "rows 5"]:
    """An n-gram is shared only if its first n - 1 tokens are, so each order extends the one before."""
    lengths = np.diff(caption_starts)
    ends, owners = np.repeat(caption_starts[1:], lengths), np.repeat(images, lengths)
    places, prefixes = np.arange(len(tokens)), np.zeros(len(tokens), np.int64)
    found = []
    for order in range(1, ORDERS + 1):
        fits = places + order <= ends[places]
        places, prefixes = places[fits], prefixes[fits]
        keys = prefixes * (int(tokens.max(initial=0)) + 1) + tokens[places + order - 1]
        _, firsts, ids = np.unique(keys, return_index=True, return_inverse=True)
        in_images = np.sort(ids * (images.max() + 1) + owners[places])
        in_images = in_images[np.diff(in_images, prepend=-1) > 0]
        frequency = np.bincount(in_images // (images.max() + 1), minlength=len(firsts))
        shared = frequency > 1
        rows = np.full((shared.sum(), ORDERS + 1), -1, np.int32)
        rows[:, :order] = tokens[places[firsts[shared], None] + np.arange(order)]
        rows[:, ORDERS] = frequency[shared]
        found.append(rows)
        places, prefixes = places[shared[ids]], ids[shared[ids]]
    return np.concatenate(found)
