"""The last round: self-critical training of the decoder, without the loss of words that it usually brings."""

from pathlib import Path
from typing import Any

import numpy as np

import reformer_jax
from reformer_jax.inference.folder import load_model, save_model
from reformer_jax.model.network import Weights

_SETTINGS = {
    "freeze_encoder": True,  # So the graph stays as it is.
    "data.max_regions": 20,
    "captions.steps": 0,
    "scst.min_references": 5,
    "scst.steps": 1300,
    "scst.batch_size": 24,
    "scst.samples": 8,
    "scst.learning_rate": 7e-5,
    "scst.warmup_steps": 20,
}
# Label smoothing leaves samples poor. A policy that must sharpen itself does so by dropping all but common words.
_SHARPNESS = 1.7
_SHARE = 0.6  # Of the trained weights in the result. The words' own are those that it began with.
_RARE_WORD_BONUS = 0.4  # On a word's logit, for each factor of e in its rank from 100 to 2,000.
_BIAS, _TABLE = "decoder.output_bias", "decoder.word_table"


def train(start: str, settings: dict[str, Any], folder: Path) -> Weights:
    card, earlier = load_model(start)
    save_model(folder / "sharp", card, _sharpened(earlier, _SHARPNESS))
    config = reformer_jax.load_config(
        "joint:small", settings | _SETTINGS | {"init_from": str(folder / "sharp")}
    )
    reformer_jax.train(config, folder / "run")
    trained, before = _sharpened(load_model(folder / "run").weights, 1 / _SHARPNESS), _sharpened(earlier, 1)
    weights = {name: x + _SHARE * (trained[name] - x) for name, x in before.items()}
    ranks = np.arange(len(before[_BIAS])).clip(100, 2000)
    return weights | {_TABLE: before[_TABLE], _BIAS: before[_BIAS] + _RARE_WORD_BONUS * np.log(ranks / 100)}


def _sharpened(weights: Weights, factor: float) -> dict[str, Any]:
    """In float32, with the words' logits multiplied by the factor."""
    return {
        name: np.asarray(x, np.float32) * (factor if name.startswith(("decoder.norm", _BIAS)) else 1)
        for name, x in weights.items()
    }
