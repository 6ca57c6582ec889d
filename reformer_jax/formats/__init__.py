"""Readers for the files that users hold, one module a format. `read_regions` and `read_captions` take any."""

from reformer_jax.formats.joining import read_captions, read_regions

__all__ = ["read_captions", "read_regions"]
