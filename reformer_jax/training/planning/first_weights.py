"""A stage's first weights: the previous model's where it has them, then GloVe, then random numbers."""

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int

from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Split
from reformer_jax.formats.glove import read_glove
from reformer_jax.inference.predictor import Predictor
from reformer_jax.inference.questions import Readings
from reformer_jax.model.card import Card
from reformer_jax.model.embedding import STANDARDIZER
from reformer_jax.model.inputs import FIRST_LABEL, FIRST_WORD, UNKNOWN_WORD, PackedCaptions
from reformer_jax.model.network import Network, Weights
from reformer_jax.model.randomness import random_key
from reformer_jax.runtime import files
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import name_key

Vectors = Mapping[str, Float[np.ndarray, " glove"]]
_INPUT_KERNELS = ("encoder.embedding.from_feature.kernel", "encoder.embedding.from_label.kernel")
_IMAGES_FOR_STATISTICS = 256
WORD_AXES = {"decoder.word_table": 0, "decoder.output_kernel": 1, "decoder.output_bias": 0}
_CAPTIONS_A_WORD, _MOST_CAPTIONS, _AT_ONCE = 8, 2048, 32


def read_vectors(glove: str, corpora: Iterable[Corpus]) -> Vectors:
    """Those of a GloVe file, if one is named, for the words and labels of the corpora."""
    wanted: set[str] = set()
    for corpus in corpora:
        wanted.update(corpus.words, " ".join(map(name_key, corpus.labels)).split())
    return read_glove(str(files.local_path(glove)), wanted) if glove else {}


def glove_digest(glove: str) -> str:
    """Of the file, and not of the vectors in use, which depend on the tokenizer. A name may go on into a zip."""
    content = hashlib.sha256()
    if glove:
        name = files.local_path(glove)
        file = next(path for path in (name, *name.parents) if path.is_file())
        with open(file, "rb") as opened:
            content = hashlib.file_digest(opened, "sha256")
        content.update(str(name.relative_to(file)).encode())
    return content.hexdigest()[:16]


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
            is_known = table.any(axis=1, keepdims=True)
            weights[name] = jnp.where(is_known, table * weights[name].std(), weights[name])
        for name, old in previous.items():
            weights[name] = weights[name].at[tuple(map(slice, old.shape))].set(old)
        return weights

    arguments = np.asarray(seed, np.uint32), previous, pretrained
    return jax.jit(build, out_shardings=placement.of_state(shapes))(*placement.put_state(arguments))


def words_instead(old: Predictor, card: Card, split: Split, corpus: Corpus) -> list[list[int]]:
    """For each word that `card` adds, the ids that the old model expects where some captions have that word."""
    known, tokens = old.card.word_count, corpus.model_ids(card)[corpus.tokens]
    places = [np.flatnonzero(tokens == word)[:_CAPTIONS_A_WORD] for word in range(known, card.word_count)]
    chosen = np.unique(
        corpus.caption_starts.searchsorted(np.concatenate(places)[:_MOST_CAPTIONS], "right") - 1
    )
    expected, length = collections.defaultdict(list), card.config.max_words
    for some in np.array_split(chosen, -(-len(chosen) // _AT_ONCE) or 1):
        scenes = split.read(corpus.image_starts.searchsorted(some, "right") - 1)
        if not old.card.reads(split.dataset.feature_dim, split.dataset.feature_source):
            scenes = [scene.replace(features=None) for scene in scenes]
        captions = [
            tokens[corpus.caption_starts[each] : corpus.caption_starts[each + 1]][:length] for each in some
        ]
        rows = [[np.where(words < known, words, UNKNOWN_WORD)] for words in captions]
        packed = PackedCaptions.of(rows + [[]] * (_AT_ONCE - len(rows)), length + 1)
        answers = old.answers(_likeliest_words, scenes, (_AT_ONCE, old.card.max_regions), packed)
        for words, likeliest in zip(captions, answers, strict=True):
            for word, instead in zip(words.tolist(), likeliest.tolist(), strict=False):
                expected[word].append(instead)
    return [expected[word] for word in range(known, card.word_count)]


def _likeliest_words(readings: Readings, captions: PackedCaptions) -> Int[jax.Array, "batch tokens"]:
    ((network, encoded),) = readings
    logits = network.decoder(network.decoder.memory(encoded), captions).logits
    return FIRST_WORD + logits[..., FIRST_WORD:].argmax(axis=-1)


def with_words_like(weights: Weights, instead: Sequence[list[int]]) -> Weights:
    """A new word starts as the mean of those words, so it is learned before much else has to move."""
    grown = dict(weights)
    for name in WORD_AXES.keys() & weights.keys():
        rows = np.moveaxis(weights[name], WORD_AXES[name], 0)
        added = [rows[words or slice(None)].mean(axis=0) for words in instead]
        grown[name] = np.moveaxis(np.concatenate([rows, added]), 0, WORD_AXES[name])
    return grown


def feature_statistics(split: Split, width: int) -> Weights:
    """The mean and scale that standardise features, from images spread evenly over the split.

    Pooled ReLU features are all positive and far from zero. Adam then moves the thousands of weights of an input
    unit in step, and at the small presets' learning rates most units are shut off for good within an epoch.
    """
    usable = np.flatnonzero(split.has_features & (split.region_counts > 0))
    if not len(usable):
        return {}
    scenes = split.read(usable[:: -(-len(usable) // _IMAGES_FOR_STATISTICS)])
    features = np.concatenate([np.asarray(scene.features, np.float32) for scene in scenes])
    variance = features.var(axis=0)
    # The floor keeps a channel that is nearly always silent from being blown up.
    deviation = np.sqrt(variance + (0.1 * variance.mean() or 1))
    # A feature then has the length of the model's other vectors, and suits the same learning rate.
    gain = np.float32(min(1, np.sqrt(width / features.shape[1])))
    return {f"{STANDARDIZER}mean": features.mean(axis=0), f"{STANDARDIZER}scale": gain / deviation}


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
