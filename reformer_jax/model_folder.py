"""Model folders: `model.json` and `weights.safetensors`. Self-contained, movable, and free of pickles."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from reformer_jax import __version__, files
from reformer_jax.card import Card
from reformer_jax.config import ModelConfig, from_dict
from reformer_jax.errors import UserError
from reformer_jax.model.network import Weights

FORMAT_VERSION = 1
SHIPPED_MODEL = Path(__file__).parent / "pretrained"
CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
_REMEDY = "Copy the whole model folder again."


def save_model(folder: epath.PathLike, card: Card, weights: Weights) -> None:
    """Writes the weights in the type that they have. The card comes last, and makes the folder a model."""
    folder = files.as_path(folder)
    arrays = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    files.write_whole(folder / WEIGHTS_FILE, safetensors.numpy.save(arrays))
    files.write_json(
        folder / CARD_FILE,
        {"format_version": FORMAT_VERSION, "release": __version__, **dataclasses.asdict(card)},
    )


def load_model(folder: epath.PathLike) -> tuple[Card, Weights]:
    """The card, and float32 NumPy weights. A work folder stands for its final model."""
    is_shipped = folder == "pretrained" and not epath.Path(folder).exists()
    folder = files.as_path(SHIPPED_MODEL if is_shipped else folder)
    if not (folder / CARD_FILE).exists():
        if not (folder / "model" / CARD_FILE).exists():
            problem = f"has no {CARD_FILE}" if folder.exists() else "does not exist"
            raise UserError(f"{folder} {problem}. Name a model folder, such as runs/joint-demo/model.")
        folder = folder / "model"
    card = _read_card(folder / CARD_FILE)
    path = folder / WEIGHTS_FILE
    try:
        weights = safetensors.numpy.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). {_REMEDY}") from None
    expected = {name: array.shape for name, array in card.blueprint().shapes().items()}
    found = {name: array.shape for name, array in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise UserError(
                f"{path} does not belong to its {CARD_FILE}: {name} has shape {found.get(name)}, "
                f"not {expected.get(name)}. {_REMEDY}"
            )
    return card, {name: array.astype(np.float32, copy=False) for name, array in weights.items()}


def _read_card(path: epath.Path) -> Card:
    content = files.read_json(path, _REMEDY)
    files.check_version(path, content, FORMAT_VERSION)
    content = {name: value for name, value in content.items() if name not in ("format_version", "release")}
    try:
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in content.items()}
        return Card(**{**fields, "config": from_dict(ModelConfig, content["config"], "model.")})  # type: ignore[arg-type]
    except (KeyError, TypeError, UserError) as error:
        raise UserError(f"{path} is damaged ({error}). {_REMEDY}") from None
