"""Generated SigLIP features for captioned layouts, which have no photograph.

The photographs at hand hold few rooms, meals and wild animals. A linear model of how words and labels show in
SigLIP's features is fitted to them. Where they say little of a word, SigLIP's text tower stands in. Noise as
large as the fit's error is added, so a generated feature tells as much of its captions as a real one does.
"""

import collections
from collections.abc import Sequence

import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int
from scipy import sparse
from tokenizers import Tokenizer

from data_prep.shipped.photographs import SOURCE
from reformer_jax.boxes import VIEWS, with_views
from reformer_jax.detector.network import compiled
from reformer_jax.detector.networks.layers import LayerNorm, Linear
from reformer_jax.detector.networks.siglip import _settings
from reformer_jax.detector.networks.transformer import Block
from reformer_jax.detector.networks.weights import SIGLIP, Checkpoint
from reformer_jax.runtime.caches import cached_arrays
from reformer_jax.scene import Scene
from reformer_jax.text import tokenize

_WORDS, _RIDGE, _TOKENS, _PADDING = 2400, 15.0, 64, 1
_WHOLE = -len(VIEWS)


class _TextTower(nnx.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        tensors, settings = checkpoint.tensors / "text_model", _settings(checkpoint)
        self.tokens = nnx.Param(tensors["embeddings.token_embedding.weight"])
        self.positions = nnx.Param(tensors["embeddings.position_embedding.weight"])
        self.blocks = nnx.List(Block(layer, settings) for layer in (tensors / "encoder.layers").numbered())
        self.norm = LayerNorm(tensors / "final_layer_norm", settings.epsilon)
        self.head = Linear(tensors / "head")

    def __call__(self, tokens: Int[Array, "texts tokens"]) -> Float[Array, "texts width"]:
        x = self.tokens[...][tokens] + self.positions[...]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, -1]))


def word_vectors(words: Sequence[str]) -> Float[np.ndarray, "words width"]:
    siglip = Checkpoint(SIGLIP)

    def embed() -> dict[str, np.ndarray]:
        tokenizer = Tokenizer.from_file(str(siglip.file("tokenizer.json")))
        tower = compiled(_TextTower(siglip))
        rows = [tokenizer.encode(f"a photo of {word}").ids for word in words]
        tokens = np.array([row + [_PADDING] * (_TOKENS - len(row)) for row in rows])
        return {"vectors": np.concatenate([tower(some) for some in np.split(tokens, len(words) // 8)])}

    vectors = cached_arrays("words", [siglip.digest, words], embed)["vectors"]
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors - vectors.mean(axis=0)


def common_words(scenes: Sequence[Scene]) -> list[str]:
    counts = collections.Counter(
        word for scene in scenes for text in scene.captions for word in tokenize(text)
    )
    return sorted(word for word, _ in counts.most_common(_WORDS))


class Generator:
    """An image's feature is linear in its words. A region's is its label's mean, plus part of its image's."""

    def __init__(
        self, real: Sequence[Scene], words: Sequence[str], vectors: Float[np.ndarray, "words width"]
    ) -> None:
        self._columns = {word: column for column, word in enumerate(words)}
        wholes = np.array([_features(scene)[_WHOLE] for scene in real])
        self._mean = wholes.mean(axis=0)
        wholes -= self._mean
        bags = sparse.vstack([self._bag(scene) for scene in real], "csr")
        self._mean_bag = np.asarray(bags.mean(axis=0)).ravel()
        gram = (bags.T @ bags).toarray() - len(real) * np.outer(self._mean_bag, self._mean_bag)
        moments, ridge = bags.T @ wholes, _RIDGE * np.eye(len(words))
        # The text tower's scale is that of the words' own fit, where there are photographs enough for one.
        is_known = np.diag(gram) > 5 * _RIDGE
        own = np.linalg.solve(gram + ridge, moments)[is_known]
        prior = vectors * np.sum(own * vectors[is_known]) / np.sum(vectors[is_known] ** 2)
        self._of_words = np.linalg.solve(gram + ridge, moments + _RIDGE * prior).astype(np.float32)
        errors = wholes - (bags @ self._of_words - self._mean_bag @ self._of_words)
        # The error on new images, by generalised cross-validation.
        self._image_noise = _root(errors / (1 - np.trace(np.linalg.solve(gram + ridge, gram)) / len(real)))

        left = collections.defaultdict(list)
        for scene, whole in list(zip(real, wholes, strict=True))[:12_000]:
            for name, share, feature in zip(_names(scene), _shares(scene), _features(scene), strict=True):
                left[name].append(feature - share * whole)
        self._of_labels = {name: np.mean(rows, axis=0) for name, rows in left.items()}
        del left[str(_WHOLE)]
        self._region_noise = _root(
            np.vstack([np.array(rows[:400]) - self._of_labels[name] for name, rows in left.items()])
        )

    def expected(self, scene: Scene) -> Float[np.ndarray, " width"]:
        return self._mean + (self._bag(scene) @ self._of_words)[0] - self._mean_bag @ self._of_words

    def with_features(self, scene: Scene, random: np.random.Generator) -> Scene:
        scene = with_views(scene)
        noise = random.standard_normal((1 + len(scene.boxes), len(self._mean)), np.float32)
        whole, shares = (
            self.expected(scene) - self._mean + noise[0] @ self._image_noise,
            _shares(scene)[:, None],
        )
        means = np.array([self._of_labels.get(name, self._mean) for name in _names(scene)])
        spread = np.sqrt(2 * (1 - shares)).clip(max=1.05)
        features = means + shares * whole + spread * (noise[1:] @ self._region_noise)
        return scene.replace(features=features.astype(np.float16), feature_source=SOURCE)

    def _bag(self, scene: Scene) -> sparse.csr_array:
        """The share of its captions that have each word."""
        columns = [
            self._columns[w] for text in scene.captions for w in {*tokenize(text)} if w in self._columns
        ]
        shares = np.bincount(columns, minlength=len(self._columns)) / max(len(scene.captions), 1)
        return sparse.csr_array(np.sqrt(shares[None], dtype=np.float32))


def _features(scene: Scene) -> Float[np.ndarray, "regions width"]:
    return np.asarray(scene.features, np.float32)


def _names(scene: Scene) -> list[str]:
    return [*(scene.labels or ())[:_WHOLE], *map(str, range(_WHOLE, 0))]


def _shares(scene: Scene) -> Float[np.ndarray, " regions"]:
    """How much of its image's feature a region has, which grows with its size."""
    areas = (scene.boxes[:, 2:] - scene.boxes[:, :2]).prod(axis=1) / (scene.width * scene.height)
    return (0.3 + 0.7 * np.sqrt(areas.clip(0, 1))).astype(np.float32)


def _root(errors: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "width width"]:
    """Turns white noise into noise with the covariance of these rows."""
    return np.linalg.cholesky(np.cov(errors.T) + 1e-6 * np.eye(errors.shape[1])).T.astype(np.float32)
