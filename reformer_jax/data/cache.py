"""Arrays derived from a data set, made once on each machine and memory-mapped from then on."""

import hashlib
import json
import shutil
from collections.abc import Callable
from typing import Any

import numpy as np

from reformer_jax import locks, runtime
from reformer_jax.errors import UserError


def digest(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cached_arrays(kind: str, key: Any, build: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """`build()`, which may depend on nothing but `key`."""
    folder = runtime.cache_folder() / kind / digest(key)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locks.in_turn(folder.with_suffix(".lease")):
            try:
                names = json.loads((folder / "names.json").read_text())
                return {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names}
            except (OSError, ValueError, EOFError):
                shutil.rmtree(folder, ignore_errors=True)
            arrays = build()
            folder.mkdir()
            for name, array in arrays.items():
                np.save(folder / f"{name}.npy", array)
            (folder / "names.json").write_text(json.dumps(list(arrays)))  # Last: it marks the rest whole.
            return arrays
    except OSError as error:
        raise UserError(
            f"Cannot write the cache {folder}: {error}. Set REFORMER_JAX_CACHE to another folder."
        ) from error
