"""What a machine keeps between runs, and can make again: compiled programs, and arrays derived from data."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from reformer_jax.errors import UserError
from reformer_jax.runtime import files, locks, provenance

ByName = dict[str, np.ndarray]
_TRACED_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision"
_XLA_CACHES = "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES"


def cache_folder() -> Path:
    """Where this machine keeps whatever can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reformer-jax"
    return files.local_path(os.environ.get("REFORMER_JAX_CACHE") or default)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a place for them already."""
    # JAX would put XLA's autotuning results there too, and XLA fails where JAX only warns that it cannot write.
    jax.config.update("jax_persistent_cache_enable_xla_caches", os.environ.get(_XLA_CACHES, "none"))
    if jax.distributed.is_initialized() and jax.default_backend() == "gpu":
        # GPU processes split autotuning among them, and wait for each other's share. Only process 0 writes the
        # cache, so wherever the others cannot read it, it alone would skip compiling, and they would wait for ever.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    elif getattr(jax.config, "jax_compilation_cache_dir", None) is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def digest(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def cached_arrays(kind: str, key: Any, build: Callable[[], ByName], edition: str = "") -> ByName:
    """`build()`, which may depend on nothing but `key` and `edition`. A new edition replaces the last."""
    folder = cache_folder() / kind / digest(key)
    listing = folder / f"names{edition}.json"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locks.in_turn(folder.with_suffix(".lease")):
            try:
                names = json.loads(listing.read_text())
                return {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in names}
            except (OSError, ValueError, EOFError):
                shutil.rmtree(folder, ignore_errors=True)
            arrays = build()
            folder.mkdir()
            for name, array in arrays.items():
                np.save(folder / f"{name}.npy", array)
            listing.write_text(json.dumps(list(arrays)))  # Last: it marks the rest whole.
            return arrays
    except OSError as error:
        raise UserError(
            f"Cannot write the cache {folder}: {error}. Set REFORMER_JAX_CACHE to another folder."
        ) from error


def cached_or_made(kind: str, key: Any, build: Callable[[], ByName], code: str | None = None) -> ByName:
    """Describing a photograph needs no cache that can be written.

    `code` begins the paths of the package's files that `build` runs. When they change, it runs again.
    """
    edition = ""
    if code is not None:
        libraries = [provenance.installed_version(name) for name in ("jax", "flax")]
        edition = digest([provenance.source_digest(code), libraries])
    try:
        return cached_arrays(kind, key, build, edition)
    except UserError:
        return build()


def cached_trace(function: Callable[..., Any], arguments: tuple[Any, ...], key: Any, code: str = "") -> Any:
    """`function(*arguments)`, inside a jitted function. Later runs with that key and these shapes trace nothing."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]

    @jax.jit
    def of_leaves(*leaves: jax.Array) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    def trace() -> ByName:
        return {"program": np.frombuffer(jax.export.export(of_leaves)(*shapes).serialize(), np.uint8)}

    setting = [jax.default_backend(), *(jax.config.values[name] for name in _TRACED_SETTINGS)]
    found = cached_or_made("programs", [key, str(structure), str(shapes), setting], trace, code)
    return jax.export.deserialize(bytearray(found["program"])).call(*leaves)
