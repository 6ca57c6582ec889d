"""Reads pickles without running what they ask for: only names on an allow-list resolve."""

import io
import math
import pickle
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from reformer_jax.errors import UserError

AllowList = Mapping[tuple[str, str], Any]


class _Dtype:
    """Stands in for `np.dtype`, whose own pickled state can make NumPy take any bytes for pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.real = np.dtype(code)
        if self.real.kind not in "biufSUO":
            raise pickle.UnpicklingError(f"it holds an array of type {code!r}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray):
    """An array that starts empty, whatever it is called with, and is filled from a checked state."""

    def __new__(cls, *_: object) -> "_Array":
        return super().__new__(cls, (0,), np.int8)

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran_order, data = state
        if dtype.real.hasobject and len(data) != math.prod(shape):
            raise pickle.UnpicklingError("it holds an array that is cut off")
        super().__setstate__((1, shape, dtype.real, fortran_order, data))


def _bytes(data: str | bytes, _encoding: str = "latin-1") -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else data


def _scalar(dtype: _Dtype, data: str | bytes) -> Any:
    return np.frombuffer(_bytes(data), dtype.real)[0]


NUMPY: AllowList = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("_codecs", "encode"): _bytes,
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Array for core in ("core", "_core")},
    **{(f"numpy.{core}.multiarray", "scalar"): _scalar for core in ("core", "_core")},
}
"""Allows NumPy's arrays and scalars, as any version of it pickles them up to protocol 4."""


class Unpickler(pickle.Unpickler):
    """Resolves `(module, name)` through `allowed`, and imports nothing. Python 2 strings are Latin-1."""

    def __init__(self, file: IO[bytes], allowed: AllowList) -> None:
        super().__init__(file, encoding="latin-1")
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return self._allowed[module, name]


def loads(data: bytes, allowed: AllowList, what: str) -> Any:
    """The pickled value. Anything refused or broken raises a `UserError` about `what`."""
    try:
        return Unpickler(io.BytesIO(data), allowed).load()
    except Exception as error:  # A broken pickle can raise nearly anything.
        raise UserError(f"{what} is not read: {error}. Save it again with plain data only.") from None
