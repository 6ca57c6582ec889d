"""Reads a PyTorch run's weights and options, without PyTorch and without running anything that they name.

Both of `torch.save`'s layouts hold a pickle in which each tensor points into a storage. Since PyTorch 1.6
the pickle and the storages are members of a zip; before that they follow each other in one stream.
"""

import collections
import math
import os
import zipfile
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import safe_pickle, text

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGE_TYPES = {
    "Float": np.float32,
    "Double": np.float64,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    start: int


class _Tensor(NamedTuple):
    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_IN_WEIGHTS: safe_pickle.AllowList = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor"): lambda *fields: _Tensor(*fields[:4]),
    ("torch._utils", "_rebuild_tensor_v2"): lambda *fields: _Tensor(*fields[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    **{(module, f"{name}Storage"): name for module in ("torch", "torch.cuda") for name in _STORAGE_TYPES},
}


class _Unpickler(safe_pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, _IN_WEIGHTS)
        self.dtypes: dict[str, np.dtype] = {}

    def persistent_load(self, reference: Any) -> _Storage:
        _, kind, key, _device, _size, *rest = reference
        self.dtypes[key] = np.dtype(_STORAGE_TYPES[kind])
        # Up to PyTorch 0.4 a storage could be a view of another.
        view = rest[0] if rest else None
        return _Storage(key, self.dtypes[key], view[1] if view else 0)


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The tensors that `torch.save(model.state_dict(), path)` wrote, on whichever device they were."""
    try:
        with text.reading(path), open(path, "rb") as file:
            is_zip = file.peek(4)[:4] == text.ZIP_MAGIC
            tensors, storages = _read_zip(file) if is_zip else _read_stream(file)
        if not isinstance(tensors, dict) or not all(isinstance(t, _Tensor) for t in tensors.values()):
            raise ValueError("it holds more than names and tensors")
        return {str(name): _array(tensor, storages) for name, tensor in tensors.items()}
    except UserError:
        raise
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise UserError(
            f"{path} is not read as PyTorch weights: {error}. Name a whole file written by "
            "torch.save(model.state_dict(), ...), such as model-best.pth."
        ) from None


def _read_zip(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is a compressed archive, to be unzipped first")
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it was saved on a big-endian machine")
        with archive.open(f"{root}/data.pkl") as pickled:
            unpickler = _Unpickler(pickled)
            tensors = unpickler.load()
        return tensors, {key: archive.read(f"{root}/data/{key}") for key in unpickler.dtypes}


def _read_stream(file: IO[bytes]) -> tuple[Any, dict[str, bytes]]:
    if _STREAM_MAGIC not in file.read(32):
        raise ValueError("it starts like neither of PyTorch's formats")
    file.seek(0)
    for _ in ("magic number", "version", "system"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    tensors = unpickler.load()
    storages = {}
    for key in _Unpickler(file).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        if file.tell() + size > os.fstat(file.fileno()).st_size:
            raise ValueError("it is cut off")
        storages[key] = file.read(size)
    return tensors, storages


def _array(tensor: _Tensor, storages: Mapping[str, bytes]) -> np.ndarray:
    values = np.frombuffer(storages[tensor.storage.key], tensor.storage.dtype)
    start = tensor.storage.start + tensor.start
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    count = math.prod(tensor.shape)
    if count and (min(start, *tensor.shape, *tensor.strides, 0) < 0 or max(last + 1, count) > len(values)):
        raise ValueError("a tensor reaches outside its data")
    strides = [stride * values.itemsize for stride in tensor.strides]
    return np.lib.stride_tricks.as_strided(values[start:], tensor.shape, strides, writeable=False)


class Infos(NamedTuple):
    """A training run's command-line options, and its words. `words[0]` has id 1; id 0 ends a caption."""

    options: dict[str, Any]
    words: list[str]


class _Namespace:
    """Stands in for `argparse.Namespace`."""


_IN_INFOS: safe_pickle.AllowList = {
    **safe_pickle.NUMPY,
    ("argparse", "Namespace"): _Namespace,
    ("collections", "OrderedDict"): collections.OrderedDict,
    # Protocols 0 and 1 make every object through these two.
    **{(module, "_reconstructor"): lambda *_: _Namespace() for module in ("copy_reg", "copyreg")},
    **{(module, "object"): None for module in ("__builtin__", "builtins")},
}


def read_infos(path: str | os.PathLike[str]) -> Infos:
    """The options and vocabulary in a peer's `infos_*.pkl`, from Python 2 or 3."""
    with text.reading(path), open(path, "rb") as file:
        data = file.read()
    remedy = "Name the infos_*.pkl that was saved beside the weights."
    if data.startswith(text.ZIP_MAGIC):
        raise UserError(f"{path} is a zip, as PyTorch weights are. {remedy}")
    infos = safe_pickle.loads(data, _IN_INFOS, str(path))
    match infos:
        case {"opt": _Namespace() as options, "vocab": dict(vocabulary)} if vocabulary:
            by_id = {str(number): word for number, word in vocabulary.items()}
        case _:
            raise UserError(f"{path} has no options and vocabulary (`opt` and `vocab`). {remedy}")
    words: list[Any] = [by_id.get(str(number)) for number in range(1, len(by_id) + 1)]
    if not all(isinstance(word, str) for word in words):
        raise UserError(f"{path} has a vocabulary that is not words numbered from 1. {remedy}")
    return Infos(vars(options), words)
