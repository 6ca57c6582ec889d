"""CIDEr-D on the device, exactly as pycocoevalcap computes it.

Sums over distinct n-grams become sums over positions, each divided by how often its n-gram occurs. Counts
come from comparing tokens, so the only table is that of document frequencies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from reformer_jax.errors import UserError
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import END, Regions
from reformer_jax.text import words_of
from reformer_jax.training.scst.ngrams import ORDERS, NgramTable

_SIGMA = 6.0


class Samples(NamedTuple):
    """What `scst.reward` gets: one device's images, each with its sampled captions.

    Attributes:
        tokens: Word ids as in `card.word_ids`, then the end token 0, then -1. `references` are alike.
        cider_d: The default reward, from 0 to 10.
    """

    tokens: Int[Array, "batch captions max_words"]
    cider_d: Float[Array, "batch captions"]
    references: Int[Array, "batch references max_words"]
    regions: Regions
    card: Card


def cider_reward(
    candidates: Sequence[Sequence[str]],
    references: Sequence[Sequence[str]],
    corpus: Sequence[Sequence[str]] | None = None,
) -> list[list[float]]:
    """The reward of self-critical training, from 0 to 10, for each image's candidates against its references.

    It is CIDEr-D with the end of a caption counted as a word. `corpus` holds the captions of each training
    image, which decide how common a phrase is; by default `references` do.
    """
    corpus = references if corpus is None else corpus
    if any(isinstance(image, str) for images in (candidates, references, corpus) for image in images):
        raise UserError('Give a list of captions for each image, as in [["a dog runs", "a dog"], ["a cat"]].')
    if len(candidates) != len(references) or not all(references) or not any(corpus):
        raise UserError(
            "Give the same images' candidates and references, and each image at least one reference."
        )
    if len({frozenset(tuple(words_of(text)) for text in image) for image in corpus if image}) < 2:
        raise UserError(
            "CIDEr-D counts only phrases that some image lacks, so with the captions of one image every reward "
            "is 0. Give the captions of the training images as corpus=."
        )
    ids: dict[str, int] = {}

    def numbered(images: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        return [
            [[*(ids.setdefault(word, len(ids) + 1) for word in words_of(text)), END] for text in each]
            for each in images
        ]

    known = [(image, caption) for image, captions in enumerate(numbered(corpus)) for caption in captions]
    images, captions = zip(*known, strict=True)
    starts = np.cumsum([0, *map(len, captions)])
    table = NgramTable.count(np.concatenate(captions).astype(np.int32), starts, np.array(images))
    sides = numbered(candidates), numbered(references)
    longest = max((len(caption) for side in sides for image in side for caption in image), default=1)
    ours, theirs = (np.full((len(side), max([1, *map(len, side)]), longest), -1, np.int32) for side in sides)
    for padded, side in zip((ours, theirs), sides, strict=True):
        for row, image in zip(padded, side, strict=True):
            for place, caption in enumerate(image):
                row[place, : len(caption)] = caption
    rewards = np.asarray(jax.jit(cider_d)(table, ours, theirs, theirs[..., 0] >= 0)).tolist()
    return [row[: len(image)] for row, image in zip(rewards, candidates, strict=True)]


def through_end(tokens: Int[Array, "*captions length"]) -> Int[Array, "*captions length"]:
    """Keeps the first END, so that stopping in mid-phrase costs reward, and puts -1 after it."""
    is_end = tokens == END
    return jnp.where(is_end.cumsum(axis=-1) - is_end > 0, -1, tokens)


def cider_d(
    table: NgramTable,
    candidates: Int[Array, "batch candidates length"],
    references: Int[Array, "batch references length"],
    is_reference: Bool[Array, "batch references"],
) -> Float[Array, "batch candidates"]:
    """The score of each candidate, from 0 to 10. Captions are padded with -1."""
    count = candidates.shape[1]
    captions = jnp.concatenate([candidates, references], axis=1)
    ngrams, exists = ngrams_in(captions)
    squared_weights = jnp.where(exists, table.weights(ngrams) ** 2, 0)
    own_counts = jnp.maximum(ngram_counts(captions, captions), 1)
    norms = jnp.sqrt((squared_weights * own_counts).sum(axis=-1))

    # Axes from here on: batch, candidate, reference, order, position in the candidate.
    in_candidate = own_counts[:, :count, None]
    in_reference = ngram_counts(candidates[:, :, None], references[:, None])
    clipped = jnp.minimum(in_candidate, in_reference) * in_reference / in_candidate
    products = (squared_weights[:, :count, None] * clipped).sum(axis=-1)
    scale = norms[:, :count, None] * norms[:, None, count:]
    similarity = (products / jnp.where(scale > 0, scale, 1)).mean(axis=-1)

    lengths = (captions >= 0).sum(axis=-1)
    penalty = jnp.exp(-((lengths[:, :count, None] - lengths[:, None, count:]) ** 2) / (2 * _SIGMA**2))
    total = jnp.where(is_reference[:, None], similarity * penalty, 0).sum(axis=-1)
    return 10 * total / jnp.maximum(is_reference.sum(axis=-1, keepdims=True), 1)


def _shifted(captions: Int[Array, "*captions length"]) -> list[Int[Array, "*captions length"]]:
    """The token at each position, and at each of the three after it."""
    padded = jnp.pad(captions, [(0, 0)] * (captions.ndim - 1) + [(0, ORDERS - 1)], constant_values=-1)
    return [padded[..., shift : shift + captions.shape[-1]] for shift in range(ORDERS)]


def ngrams_in(
    captions: Int[Array, "*captions length"],
) -> tuple[Int[Array, "*captions 4 length 4"], Bool[Array, "*captions 4 length"]]:
    """The n-gram of each order from each position, and whether it ends within the caption."""
    shifted = _shifted(captions)
    in_order = np.tri(ORDERS, dtype=bool)[:, None]
    ngrams = jnp.where(in_order, jnp.stack(shifted, axis=-1)[..., None, :, :], -1)
    return ngrams, jnp.stack(shifted, axis=-2) >= 0


def ngram_counts(
    first: Int[Array, "... length"], second: Int[Array, "... length"]
) -> Int[Array, "... 4 length"]:
    """How often each n-gram of `first` occurs in `second`."""
    equal, counts = jnp.bool_(True), []
    for ours, theirs in zip(_shifted(first), _shifted(second), strict=True):
        equal &= ours[..., None, :] == theirs[..., :, None]
        counts.append(equal.sum(axis=-2))
    return jnp.stack(counts, axis=-2)
