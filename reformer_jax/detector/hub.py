"""Finds and reads a pretrained network's files, in a folder or on the model hub."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from reformer_jax.errors import UserError

Folder = str | os.PathLike[str] | None

_CONFIG, _TENSORS = "config.json", "model.safetensors"

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class HubModel:
    """Its files are those of a given folder, or else of the folder named in `variable`, or else the hub's."""

    name: str
    revision: str  # Pinned, since models are trained on the features of exactly these weights.
    variable: str

    @property
    def remedy(self) -> str:
        return (
            f"Give a folder with the {_CONFIG} and {_TENSORS} of {self.name}, as with {self.variable}=FOLDER"
        )

    @contextlib.contextmanager
    def config(self, folder: Folder) -> Iterator[dict[str, Any]]:
        """The configuration. A missing or unfit value, met inside the block, becomes a `UserError`."""
        path = self._file(_CONFIG, folder)
        try:
            yield json.loads(path.read_bytes())
        except OSError as error:
            raise UserError(f"{path} cannot be read ({error.strerror}). {self.remedy}.") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path} does not describe {self.name} ({error!r}). {self.remedy}.") from error

    def tensors(self, folder: Folder) -> "Tensors":
        path = self._file(_TENSORS, folder)
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
            return Tensors(safetensors.numpy.load_file(path), WeightsFile(self, path, digest))
        except (OSError, TypeError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} cannot be read ({error}). {self.remedy}.") from error

    def _file(self, name: str, folder: Folder) -> Path:
        if folder := folder or os.environ.get(self.variable):
            return Path(folder).expanduser() / name

        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if isinstance(cached, str):
            return Path(cached)
        logger.info("Downloading %s of %s, once.", name, self.name)
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # The hub's client raises the errors of whichever HTTP library it has.
            raise UserError(
                f"could not download {name} of {self.name} ({type(error).__name__}). Check the connection, "
                f"or copy its {_CONFIG} and {_TENSORS} to a folder and name that in {self.variable}."
            ) from error


@dataclasses.dataclass(frozen=True)
class WeightsFile:
    model: HubModel
    path: Path
    digest: str  # The start of its SHA-256.


@dataclasses.dataclass(frozen=True)
class Tensors:
    """The tensors under one dotted prefix. `tensors / "layer1"` goes a level down."""

    arrays: Mapping[str, np.ndarray]
    file: WeightsFile
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Tensors":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Float[np.ndarray, "..."]:
        if self.prefix + name not in self.arrays:
            raise UserError(f"{self.file.path} has no tensor {self.prefix + name}. {self.file.model.remedy}.")
        return self.arrays[self.prefix + name].astype(np.float32, copy=False)

    def __contains__(self, name: str | int) -> bool:
        return any(key.startswith(f"{self.prefix}{name}.") for key in self.arrays)

    def numbered(self) -> list["Tensors"]:
        """The levels named 0, 1, 2 and so on, as PyTorch names the members of a list."""
        count = 1
        while count in self:
            count += 1
        return [self / index for index in range(count)]
