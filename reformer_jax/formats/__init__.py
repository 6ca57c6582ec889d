"""Readers for the files that users hold, one module a format. `read_regions` and `read_captions` take any."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reformer_jax.formats.reading import read_captions, read_regions

__all__ = ["read_captions", "read_regions"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.reading"), name)
