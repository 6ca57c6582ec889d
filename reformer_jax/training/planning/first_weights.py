"""A stage's first weights: the previous model's where it has them, then GloVe, then random numbers."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Split
from reformer_jax.model.card import Card
from reformer_jax.model.embedding import STANDARDIZER
from reformer_jax.model.inputs import FIRST_LABEL, FIRST_WORD
from reformer_jax.model.network import Network, Weights
from reformer_jax.model.randomness import random_key
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import name_key
from reformer_jax.training.planning.feature_statistics import feature_statistics

Vectors = Mapping[str, Float[np.ndarray, " glove"]]
_INPUT_KERNELS = ("encoder.embedding.from_feature.kernel", "encoder.embedding.from_label.kernel")


def glove_words(corpora: Iterable[Corpus]) -> set[str]:
    """The words whose vectors a run can use."""
    return {
        word
        for corpus in corpora
        for word in (*corpus.words, *" ".join(map(name_key, corpus.labels)).split())
    }


def name_vector(name: str, glove: Vectors) -> Float[np.ndarray, " glove"] | None:
    """The mean over a name's words."""
    vectors = [glove[word] for word in name_key(name).split() if word in glove]
    return np.mean(vectors, axis=0) if vectors else None


def initial_weights(
    card: Card, previous: Weights, glove: Vectors, seed: int, placement: Placement, data: Split | None = None
) -> Weights:
    """`card` may have more inputs, words, labels and predicates than the model of `previous`.

    Features that are new to the model are standardised as they occur in `data`.
    """
    shapes = Network.shapes(card)
    previous = {name: array for name, array in previous.items() if name in shapes}  # A variant may drop some.
    for name in _INPUT_KERNELS:
        if previous and name in shapes and np.shape(previous.get(name, ())) != shapes[name].shape:
            # A new input starts silent, so the encoder begins as the function that it was trained to be.
            previous[name] = np.zeros(shapes[name].shape, np.float32)
    mean = f"{STANDARDIZER}mean"
    if data and mean in shapes and np.shape(previous.get(mean, ())) != shapes[mean].shape:
        previous |= feature_statistics(data, card.config.width)
    if Network.fits(card, previous):
        return placement.put_state(previous)

    tables = {
        "decoder.word_table": (FIRST_WORD, card.words),
        "encoder.embedding.label_table": (FIRST_LABEL, card.labels),
    }
    pretrained = {
        name: _table(*names, glove, shapes[name].shape[1])
        for name, names in tables.items()
        if glove and name in shapes
    }

    def build(seed: jax.Array, previous: Weights, pretrained: Weights) -> Weights:
        weights = Network(card, nnx.Rngs(random_key(seed))).weights()
        for name, table in pretrained.items():
            weights[name] = jnp.where(
                table.any(axis=1, keepdims=True), table * weights[name].std(), weights[name]
            )
        for name, old in previous.items():
            weights[name] = weights[name].at[tuple(map(slice, old.shape))].set(old)
        return weights

    arguments = np.asarray(seed, np.uint32), previous, pretrained
    return jax.jit(build, out_shardings=placement.of_state(shapes))(*placement.put_state(arguments))


def _table(first: int, names: Sequence[str], glove: Vectors, width: int) -> Float[np.ndarray, "rows width"]:
    """GloVe rows at unit scale, and zeros for names that it lacks."""
    size = len(next(iter(glove.values())))
    table = np.zeros((first + len(names), size), np.float32)
    for row, name in enumerate(names, first):
        if (vector := name_vector(name, glove)) is not None:
            table[row] = vector
    if size != width:  # A random rotation into the model's width keeps the words' angles.
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(max(size, width),) * 2))[0]
        table = table @ rotation[:size, :width].astype(np.float32)
    known = table[table.any(axis=1)]
    return table / np.sqrt(np.mean(known**2)) if len(known) else table
