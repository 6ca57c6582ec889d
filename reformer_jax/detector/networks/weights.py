"""Finds and reads a pretrained network's files, in a folder or on the model hub."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from jaxtyping import Float
from numpy.typing import DTypeLike

from reformer_jax.errors import UserError
from reformer_jax.feature_source import WEIGHTS_VARIABLES
from reformer_jax.formats.parsing import safe_pickle
from reformer_jax.formats.torch_checkpoint import read_state_dict
from reformer_jax.runtime.caches import cached_or_made
from reformer_jax.runtime.files import local_path, reason

Folder = str | os.PathLike[str] | None

_DETECTRON2_TYPES = {**safe_pickle.NUMPY, ("collections", "OrderedDict"): collections.OrderedDict}

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HubModel:
    """Its files are those of a given folder, or else of the folder named in `variable`, or else the hub's."""

    key: str
    name: str
    revision: str  # Pinned, since models are trained on the features of exactly these weights.
    megabytes: int
    files: tuple[str, ...] = ("config.json", "model.safetensors")  # The weights come last.

    @property
    def variable(self) -> str:
        return WEIGHTS_VARIABLES[self.key]

    @property
    def remedy(self) -> str:
        return f"Name a folder with the {', '.join(self.files)} of {self.name} in {self.variable}"


_CLIP_FILES = ("config.json", "vocab.json", "merges.txt", "model.safetensors")
DETR = HubModel("detr", "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", 167)
DINOV2 = HubModel("dinov2", "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", 88)
SIGLIP = HubModel("siglip", "google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", 813)
OWL_VIT = HubModel(
    "owl-vit", "google/owlvit-base-patch32", "cbc355fb364588351c5d51c7f74465e8e7ec6f72", 615, _CLIP_FILES
)
# Not pinned. A model's `feature_source` holds the digest of the weights that it needs.
FASTER_RCNN = HubModel("faster-rcnn", "unc-nlp/frcnn-vg-finetuned", "main", 262, ("pytorch_model.bin",))
HUB_MODELS = {model.key: model for model in (DETR, DINOV2, SIGLIP, OWL_VIT, FASTER_RCNN)}


class Checkpoint:
    """One copy of a network's files. Each is fetched and read when first asked for.

    Args:
        dtype: What the kernels of its products are kept in. Their sums are float32 in any case. With int8, the
            layers that cannot take it are kept in `float_type`.
    """

    def __init__(self, model: HubModel, folder: Folder = None, dtype: DTypeLike = np.float32) -> None:
        self.model, self.folder, self.dtype = model, folder or os.environ.get(model.variable), np.dtype(dtype)
        self.float_type = np.dtype(np.float32) if self.dtype == np.int8 else self.dtype

    def local(self, name: str) -> Path | None:
        """Where the file is, unless it has yet to be downloaded."""
        if self.folder:
            return local_path(self.folder) / name
        cached = huggingface_hub.try_to_load_from_cache(self.model.name, name, revision=self.model.revision)
        return Path(cached) if isinstance(cached, str) else None

    def file(self, name: str) -> Path:
        if path := self.local(name):
            return path
        try:
            return Path(huggingface_hub.hf_hub_download(self.model.name, name, revision=self.model.revision))
        except Exception as error:  # The hub's client raises the errors of whichever HTTP library it has.
            problem = f"could not download {name} of {self.model.name} ({reason(error.__cause__ or error)})"
            raise UserError(f"{problem}. Try again, or work offline. {self.model.remedy}.") from error

    @functools.cached_property
    def path(self) -> Path:
        """Of the weights."""
        return self.file(self.model.files[-1])

    @contextlib.contextmanager
    def config(self, **expected: object) -> Iterator[dict[str, Any]]:
        """The configuration. A missing or unfit value, met inside the block, becomes a `UserError`."""
        path, name, remedy = self.file("config.json"), self.model.name, self.model.remedy
        try:
            yield expect(json.loads(path.read_bytes()), **expected)
        except OSError as error:
            raise UserError(f"{path} cannot be read ({error.strerror}). {remedy}.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path} does not describe {name} ({error!r}). {remedy}.") from error

    @functools.cached_property
    def tensors(self) -> "Tensors":
        try:
            self.path.open("rb").close()  # For the system's own word on a file that cannot be opened.
            if self.path.suffix == ".bin":
                state = _read_pickled(self.path, self.model.remedy)
                return Tensors(state, state.__getitem__, self)
            opened = safetensors.safe_open(self.path, "numpy")
        except (OSError, TypeError, safetensors.SafetensorError) as error:
            raise UserError(f"{self.path} cannot be read ({error}). {self.model.remedy}.") from error
        return Tensors(opened.keys(), opened.get_tensor, self)

    @functools.cached_property
    def digest(self) -> str:
        """The start of the weights' SHA-256, which is remembered until the file changes."""

        def read() -> dict[str, np.ndarray]:
            with self.path.open("rb") as file:
                return {"sha256": np.array([hashlib.file_digest(file, "sha256").hexdigest()])}

        _ = self.tensors  # Says what is wrong with a missing or damaged file.
        status = self.path.stat()
        key = [str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return str(cached_or_made("digests", key, read)["sha256"][0])[:8]


def _read_pickled(path: Path, remedy: str) -> dict[str, np.ndarray]:
    """As PyTorch saves weights, or as Detectron2 does: NumPy arrays under "model". Neither can run code."""
    with contextlib.suppress(UserError):
        return read_state_dict(path)
    try:
        saved = safe_pickle.loads(path.read_bytes(), _DETECTRON2_TYPES, str(path))
        return {name: np.asarray(array) for name, array in saved["model"].items()}
    except (UserError, LookupError, TypeError, AttributeError) as error:
        problem = "is cut off, or holds more than PyTorch's or Detectron2's weights"
        raise UserError(f"{path} {problem}. {remedy}.") from error


def announce_downloads(checkpoints: Iterable[Checkpoint]) -> None:
    """Says what is about to be fetched. The hub's client then shows each file's progress."""
    if absent := [each.model for each in checkpoints if not each.local(each.model.files[-1])]:
        parts = ", ".join(f"{model.name} ({model.megabytes} MB)" for model in absent)
        logger.info("Downloading %s MB, once: %s.", f"{sum(model.megabytes for model in absent):,}", parts)


def expect(config: dict[str, Any], **expected: object) -> dict[str, Any]:
    """The configuration, if it has these values."""
    for key, value in expected.items():
        if config[key] != value:
            raise ValueError(f"its {key} is not {value}")
    return config


@dataclasses.dataclass(frozen=True)
class Tensors:
    """The tensors under one dotted prefix. `tensors / "layer1"` goes a level down.

    Each is read when asked for, so a tower that goes unused costs nothing.
    """

    names: Collection[str]
    read: Callable[[str], np.ndarray]
    checkpoint: Checkpoint
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Tensors":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Float[np.ndarray, "..."]:
        key, path, remedy = self.prefix + name, self.checkpoint.path, self.checkpoint.model.remedy
        if key not in self.names:
            raise UserError(f"{path} has no tensor {key}. {remedy}.")
        try:
            return self.read(key).astype(np.float32, copy=False)
        except TypeError as error:
            raise UserError(f"{path} cannot be read ({error}). {remedy}.") from error

    def __contains__(self, name: str | int) -> bool:
        return any(key.startswith(f"{self.prefix}{name}.") for key in self.names)

    def numbered(self) -> list["Tensors"]:
        """The levels named 0, 1, 2 and so on, as PyTorch names the members of a list."""
        count = 1
        while count in self:
            count += 1
        return [self / index for index in range(count)]
