"""The last round: self-critical training of the decoder, without the loss of words that it usually brings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

import reformer_jax
from data_prep.shipped.surgery import blended
from reformer_jax.inference.folder import load_model, save_model
from reformer_jax.model.inputs import END
from reformer_jax.model.network import Weights
from reformer_jax.training.scst.reward import ngram_counts, ngrams_in

_SETTINGS = {
    "freeze_encoder": True,  # So the graph stays as it is.
    "data.max_regions": 20,
    "data.min_word_count": 10**6,  # New words would be sampled before they were learned.
    "captions.steps": 0,
    "scst.min_references": 5,
    "scst.batch_size": 24,
    "scst.samples": 8,
    "scst.learning_rate": 7e-5,
    "scst.warmup_steps": 20,
}
# Label smoothing leaves samples poor. A policy that must sharpen itself does so by dropping all but common words.
_SHARPNESS = 1.7
_SHARE = 0.7  # Of the trained weights in the result. The words' own are those that it began with.
_END_PENALTY = 2.0  # On the logit of ending, since a short caption names too few things for a graph.
_RARE_WORD_BONUS = 0.3  # On a word's logit, for each factor of e in its rank from 100 to 2,000.
_BIAS, _TABLE = "decoder.output_bias", "decoder.word_table"


def train(start: str, runs: Sequence[dict[str, Any]], folder: Path) -> Weights:
    """Trains once with each of these settings, and takes the mean."""
    card, earlier = load_model(start)
    save_model(folder / "sharp", card, _sharpened(earlier, _SHARPNESS))
    own = {"init_from": str(folder / "sharp"), "scst.reward": cider_and_bleu}
    trained = []
    for number, settings in enumerate(runs, 1):
        workdir = folder / f"run-{number}"
        reformer_jax.train(reformer_jax.load_config("joint:small", settings | _SETTINGS | own), workdir)
        trained.append(_sharpened(load_model(workdir).weights, 1 / _SHARPNESS))
    mean = {name: np.mean([each[name] for each in trained], axis=0) for name in earlier}
    weights = blended(mean, earlier, _SHARE)
    bonus = _RARE_WORD_BONUS * np.log(np.arange(card.word_count).clip(100, 2000) / 100)
    bonus[END] -= _END_PENALTY
    return weights | {_TABLE: earlier[_TABLE], _BIAS: earlier[_BIAS] + bonus}


def cider_and_bleu(samples: reformer_jax.Samples) -> Float[Array, "batch captions"]:
    """CIDEr-D plus twice a sentence's BLEU-4, smoothed by adding one to each count."""
    tokens, references = samples.tokens, samples.references
    exists, own = ngrams_in(tokens)[1], ngram_counts(tokens, tokens).clip(1)
    clipped = jnp.minimum(own, ngram_counts(tokens[:, :, None], references[:, None]).max(axis=2))
    precisions = ((exists * clipped / own).sum(axis=-1) + 1) / (exists.sum(axis=-1) + 1)
    length, lengths = (tokens >= 0).sum(axis=-1), (references >= 0).sum(axis=-1)
    nearest = jnp.take_along_axis(lengths, abs(lengths[:, None] - length[..., None]).argmin(axis=-1), axis=1)
    brevity = jnp.minimum(1 - nearest / length, 0)
    return samples.cider_d + 2 * jnp.exp(jnp.log(precisions).mean(axis=-1) + brevity)


def _sharpened(weights: Weights, factor: float) -> Weights:
    """In float32, with the words' logits multiplied by the factor."""
    return {
        name: np.asarray(x, np.float32) * (factor if name.startswith(("decoder.norm", _BIAS)) else 1)
        for name, x in weights.items()
    }
