"""Finds and reads a DETR checkpoint in the layout of `facebook/detr-resnet-50`."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from reformer_jax.errors import UserError

HUB_MODEL = "facebook/detr-resnet-50"
# Pinned, since models are trained on the features of exactly these weights.
_HUB_REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
WEIGHTS_VARIABLE = "REFORMER_JAX_DETECTOR_WEIGHTS"
_CONFIG, _TENSORS = "config.json", "model.safetensors"
_REMEDY = f"Give a folder with the {_CONFIG} and {_TENSORS} of {HUB_MODEL}"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Tensors:
    """The tensors under one dotted prefix. `tensors / "layer1"` goes a level down."""

    arrays: Mapping[str, np.ndarray]
    origin: Path
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Tensors":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Float[np.ndarray, "..."]:
        if self.prefix + name not in self.arrays:
            raise UserError(f"{self.origin} has no tensor {self.prefix + name}. {_REMEDY}.")
        return self.arrays[self.prefix + name].astype(np.float32, copy=False)

    def __contains__(self, name: str | int) -> bool:
        return any(key.startswith(f"{self.prefix}{name}.") for key in self.arrays)

    def numbered(self) -> list["Tensors"]:
        """The levels named 0, 1, 2 and so on, as PyTorch names the members of a list."""
        count = 1
        while count in self:
            count += 1
        return [self / index for index in range(count)]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Weights, and the few settings that their shapes do not tell. `digest` begins their file's SHA-256."""

    tensors: Tensors
    digest: str
    class_names: tuple[str, ...]
    encoder_heads: int
    decoder_heads: int


def load_checkpoint(folder: str | os.PathLike[str] | None = None) -> Checkpoint:
    """Reads `folder`, or else the folder named in the environment, or else the model hub's copy."""
    folder = folder or os.environ.get(WEIGHTS_VARIABLE)
    config_path, tensors_path = (
        Path(folder).expanduser() / name if folder else _hub_file(name) for name in (_CONFIG, _TENSORS)
    )
    try:
        config = json.loads(config_path.read_bytes())
        names = {int(index): name for index, name in config["id2label"].items()}
        heads = int(config["encoder_attention_heads"]), int(config["decoder_attention_heads"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{config_path} is not a DETR configuration ({error!r}). {_REMEDY}.") from error
    if config.get("dilation") or config.get("activation_function", "relu") != "relu":
        raise UserError(f"{config_path} describes a DETR with dilation or without ReLU. {_REMEDY}.")
    try:
        with tensors_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        tensors = Tensors(safetensors.numpy.load_file(tensors_path), tensors_path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"{tensors_path} cannot be read ({error}). {_REMEDY}.") from error
    classes = len(tensors["class_labels_classifier.bias"]) - 1
    return Checkpoint(tensors, digest, tuple(names.get(index, "N/A") for index in range(classes)), *heads)


def _hub_file(name: str) -> Path:
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(HUB_MODEL, name, revision=_HUB_REVISION)
    if isinstance(cached, str):
        return Path(cached)
    logger.info("Downloading %s of %s, once.", name, HUB_MODEL)
    try:
        return Path(huggingface_hub.hf_hub_download(HUB_MODEL, name, revision=_HUB_REVISION))
    except Exception as error:  # The hub's client raises the errors of whichever HTTP library it has.
        raise UserError(
            f"could not download {name} of {HUB_MODEL} ({type(error).__name__}). Check the connection, or "
            f"copy its {_CONFIG} and {_TENSORS} to a folder and name that in {WEIGHTS_VARIABLE}."
        ) from error
