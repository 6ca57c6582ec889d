"""Model folders: `model.json`, `weights.safetensors` and a README. Self-contained, movable, and free of pickles.

The weights' header holds checksums of the arrays and of the card, so one atomic write brings all of them.
A folder without checksums gets every other check.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from reformer_jax import __version__
from reformer_jax.config import ModelConfig, code_in, code_name, flatten, from_dict, to_dict
from reformer_jax.config_files import UsersCode, named_code
from reformer_jax.errors import UserError
from reformer_jax.inference import hub
from reformer_jax.inference.readme import README_FILE, read_terms, readme, write_readme
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network, Weights
from reformer_jax.runtime import files

FORMAT_VERSION = 1
SHIPPED_MODEL: Path = Path(__file__).parents[1] / "pretrained"
CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
SHIPPED = {"pretrained": SHIPPED_MODEL, **{name: SHIPPED_MODEL / name for name in ("flickr8k", "coco-6k")}}
_REMEDY = "Copy the whole model folder again."
_LATER_RELEASE = "If a later release wrote this model, upgrade reformer-jax."
_HEADER_KEYS = ("format_version", "release")
# The weights mean the same whatever these are.
_EDITABLE = ("beam_size", "max_regions", "min_confidence", "config.max_words", "config.repeatable_words")
_TRAINING_ONLY = ("config.dropout", "config.input_dropout", "config.feature_dropout")


class Trained(NamedTuple):
    """What a model folder holds."""

    card: Card
    weights: Weights

    @property
    def digest(self) -> str:
        """Of the weights."""
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(name.encode() + self.weights[name].tobytes())
        return digest.hexdigest()[:16]


def save_model(
    folder: epath.PathLike,
    card: Card,
    weights: Weights,
    scores: Mapping[str, Mapping[str, float]] | None = None,
) -> None:
    """Writes the weights in the type that they have. The card comes last, and makes the folder a model.

    `scores`, by split, go into its README.
    """
    folder, content = files.as_path(folder), to_dict(card)
    del content["terms"]  # The README holds them.
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    checksums = json.dumps({"arrays": _arrays_checksum(arrays), "card": _card_checksums(content)})
    files.write_whole(folder / WEIGHTS_FILE, safetensors.numpy.save(arrays, {"checksums": checksums}))
    write_readme(folder, card, weights, scores or {})
    files.write_json(
        folder / CARD_FILE, {"format_version": FORMAT_VERSION, "release": __version__, **content}
    )


def find_model(folder: epath.PathLike) -> epath.Path:
    """The folder with the card. A work folder stands for its final model, and a name for a shipped one."""
    if not isinstance(folder, str | os.PathLike):
        raise UserError(f"A {type(folder).__name__} names no model. Give the path of a model folder.")
    if os.fspath(folder).startswith(hub.SCHEME):
        folder = hub.download(os.fspath(folder), (CARD_FILE, WEIGHTS_FILE), README_FILE)
    shipped = [epath.Path(SHIPPED[folder])] if isinstance(folder, str) and folder in SHIPPED else []
    folder = files.as_path(folder)
    for candidate in (folder, folder / "model", *shipped):
        if files.exists(candidate / CARD_FILE):
            return candidate
    problem = f"has no {CARD_FILE}" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {problem}. Name a model folder, such as runs/joint-demo/model.")


def default_model() -> str:
    """A name for the shipped model: its whole path, if a model here is called pretrained too."""
    return "pretrained" if find_model("pretrained") == epath.Path(SHIPPED_MODEL) else str(SHIPPED_MODEL)


def editable_settings(folder: epath.Path, model: Trained) -> dict[str, Any]:
    """As the folder's card has them, if the folder holds these weights."""
    try:
        stored = load_model(folder, code_in(model.card.config).values())
    except UserError:
        return {}
    values = flatten(to_dict(stored.card))
    return {key.removeprefix("config."): values[key] for key in _EDITABLE if stored.digest == model.digest}


def read_card(folder: epath.PathLike) -> Card:
    """Of whatever `find_model` takes. Classes of the user's are there by name only."""
    path = find_model(folder) / CARD_FILE
    return _card(path, files.read_json(path, _REMEDY))


def load_model(folder: epath.PathLike, code: UsersCode | Mapping[str, Any] = ()) -> Trained:
    """With float32 NumPy weights. `code` has the classes that the card names, since a folder never holds any."""
    folder = find_model(folder)
    content = files.read_json(folder / CARD_FILE, _REMEDY)
    card = _with_code(
        folder, _card(folder / CARD_FILE, content), code if isinstance(code, Mapping) else named_code(code)
    )
    path = folder / WEIGHTS_FILE
    weights, saved_with = _read_weights(path)
    checksums = _card_checksums(content)
    if edited := [key for key, checksum in saved_with.items() if checksums.get(key) != checksum]:
        raise UserError(
            f"{path} does not belong to its {CARD_FILE}, which differs from the card that it was saved with "
            f"in: {', '.join(edited)}. Only {', '.join(_EDITABLE)} may be edited. {_REMEDY}"
        )
    _check_arrays(path, card, weights)
    card = card.replace(terms=read_terms(folder))
    return Trained(card, {name: array.astype(np.float32, copy=False) for name, array in weights.items()})


def upload(model: epath.PathLike, name: str, *, private: bool = True, code: UsersCode = ()) -> str:
    """Puts a model folder on the Hugging Face Hub as `hf://OWNER/NAME`, and returns its address.

    The model is opened first, with `code` as in `load`, so a damaged one is never shared. Only its card,
    weights and README go, and only `private=False` lets them go to a public repository.
    """
    folder = find_model(model)
    contents = {README_FILE: readme(*load_model(folder, code), scores={}).encode()}
    present = (file for file in (README_FILE, CARD_FILE, WEIGHTS_FILE) if (folder / file).exists())
    return hub.commit(name, contents | {file: (folder / file).read_bytes() for file in present}, private)


def _with_code(folder: epath.Path, card: Card, code: Mapping[str, Any]) -> Card:
    names = {key: code_name(name) for key, name in code_in(card.config).items()}
    for key, name in names.items():
        if not isinstance(code.get(name), type):
            raise UserError(
                f"{folder} has a model.{key} of its own, {name}, and a model folder holds no code. Name a "
                "Python file that you trust and that defines it at its top level: --code FILE.py, or "
                f"load(..., code=FILE). To train from it, keep model.{key} = {name} in your config file."
            )
    return card.replace(**{key: code[name] for key, name in names.items()})


def _card(path: epath.Path, content: dict[str, Any]) -> Card:
    files.check_version(path, content, FORMAT_VERSION)
    known = flatten(to_dict(Card(ModelConfig()))).keys() - {"terms"}
    if strangers := sorted(flatten(content).keys() - {*known, *_HEADER_KEYS, "config"}):
        raise UserError(
            f"{path} has {', '.join(strangers)}, which release {__version__} does not know. "
            f"{_LATER_RELEASE} Otherwise take that out."
        )
    single = {key: value for key, value in content.items() if key not in (*_HEADER_KEYS, *_LISTS)}
    try:
        card = from_dict(Card, {"config": None} | single)
    except UserError as error:
        raise UserError(f"{path} was edited, or comes from a later release: {error}") from None
    for key, (wanted, is_item) in _LISTS.items():
        if not _is_list(content.get(key, []), is_item):
            raise UserError(f"{path} was edited: {key} is not a list of {wanted}. {_REMEDY}")
    card = card.replace(**{key: tuple(content.get(key, ())) for key in _LISTS})
    if card.config.width % card.config.heads:
        raise UserError(f"{path} was edited: config.heads does not divide config.width. {_REMEDY}")
    if len(card.predicate_frequencies) not in (0, len(card.predicates)):
        raise UserError(f"{path} was edited: it has not one frequency for each predicate. {_REMEDY}")
    return card


def _is_list(values: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(values, list) and all(map(is_item, values))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


_LISTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("words", "labels", "predicates", "outputs"), ("strings", _is_text)),
    "names": (
        "rows of a kind, a name and its new name",
        lambda row: _is_list(row, _is_text) and len(row) == 3,
    ),
    "predicate_frequencies": ("counts", lambda count: type(count) in (int, float) and count >= 0),
}


def _read_weights(path: epath.Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays, and the checksums of the card that they were saved with."""
    with files.expecting_whole(path, _REMEDY, ValueError, KeyError, safetensors.SafetensorError):
        data = path.read_bytes()
        weights = safetensors.numpy.load(data)
        # safetensors gives the metadata only of a local file.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        saved = json.loads((header.get("__metadata__") or {}).get("checksums", "{}"))
        if saved and saved["arrays"] != _arrays_checksum(weights):
            raise ValueError("its checksum shows that it changed after it was saved")
        return weights, dict(saved.get("card", {}))


def _check_arrays(path: epath.Path, card: Card, weights: dict[str, np.ndarray]) -> None:
    expected = Network.shapes(card)
    for name, wanted in expected.items():
        if name not in weights or weights[name].shape != wanted.shape:
            found = (
                f"has shape {weights[name].shape}, not {wanted.shape}" if name in weights else "is missing"
            )
            raise UserError(f"{path} does not belong to its {CARD_FILE}: {name} {found}. {_REMEDY}")
        if not np.isfinite(weights[name]).all():
            raise UserError(f"{path} is damaged: {name} holds NaN or infinity. {_REMEDY}")
    if strangers := sorted(weights.keys() - expected.keys()):
        raise UserError(
            f"{path} holds {', '.join(strangers[:3])}, for which its {CARD_FILE} has no use in release "
            f"{__version__}. {_LATER_RELEASE} Otherwise undo any edit of the card."
        )


def _arrays_checksum(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype.name} {arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _card_checksums(content: dict[str, Any]) -> dict[str, str]:
    """One for each key, so that a message can name it. The file's layout does not count."""
    return {
        key: hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
        for key, value in flatten(content).items()
        if key not in (*_HEADER_KEYS, *_EDITABLE, *_TRAINING_ONLY)
    }
