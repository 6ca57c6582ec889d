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

import numpy as np
import safetensors
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import safe_pickle
from reformer_jax.formats.torch_checkpoint import read_state_dict
from reformer_jax.runtime.caches import cached_arrays

Folder = str | os.PathLike[str] | None

_DETECTRON2_TYPES = {**safe_pickle.NUMPY, ("collections", "OrderedDict"): collections.OrderedDict}

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HubModel:
    """Its files are those of a given folder, or else of the folder named in `variable`, or else the hub's."""

    name: str
    revision: str  # Pinned, since models are trained on the features of exactly these weights.
    variable: str
    megabytes: int
    files: tuple[str, ...] = ("config.json", "model.safetensors")  # The weights come last.

    @property
    def remedy(self) -> str:
        return (
            f"Give a folder with the {', '.join(self.files)} of {self.name}, as with {self.variable}=FOLDER"
        )


class Checkpoint:
    """One copy of a network's files. Each is fetched and read when first asked for."""

    def __init__(self, model: HubModel, folder: Folder = None) -> None:
        self.model, self._folder = model, folder or os.environ.get(model.variable)

    def local(self, name: str) -> Path | None:
        """Where the file is, unless it has yet to be downloaded."""
        if self._folder:
            return Path(self._folder).expanduser() / name

        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(self.model.name, name, revision=self.model.revision)
        return Path(cached) if isinstance(cached, str) else None

    def file(self, name: str) -> Path:
        if path := self.local(name):
            return path

        import huggingface_hub

        model = self.model
        try:
            return Path(huggingface_hub.hf_hub_download(model.name, name, revision=model.revision))
        except Exception as error:  # The hub's client raises the errors of whichever HTTP library it has.
            raise UserError(
                f"could not download {name} of {model.name} ({type(error).__name__}). Check the connection, "
                f"or copy its {', '.join(model.files)} to a folder and name that in {model.variable}."
            ) from error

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

        status = self.path.stat()
        key = [str(self.path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        try:
            found = cached_arrays("digests", key, read)
        except UserError:  # Describing a photograph needs no cache that can be written.
            found = read()
        return str(found["sha256"][0])[:8]


def _read_pickled(path: Path, remedy: str) -> dict[str, np.ndarray]:
    """As PyTorch saves weights, or as Detectron2 does: NumPy arrays under "model". Neither can run code."""
    with contextlib.suppress(UserError):
        return read_state_dict(path)
    try:
        saved = safe_pickle.loads(path.read_bytes(), _DETECTRON2_TYPES, str(path))
        return {name: np.asarray(array) for name, array in saved["model"].items()}
    except (UserError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is cut off, or holds more than PyTorch's or Detectron2's weights. {remedy}."
        ) from error


def announce_downloads(checkpoints: Iterable[Checkpoint]) -> None:
    """Says what is about to be fetched. The hub's client then shows each file's progress."""
    if absent := [each.model for each in checkpoints if not each.local(each.model.files[-1])]:
        logger.info(
            "Downloading %s MB, once: %s.",
            f"{sum(model.megabytes for model in absent):,}",
            ", ".join(f"{model.name} ({model.megabytes} MB)" for model in absent),
        )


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
