"""Users' files. `joining` makes scenes of what `readers` find in them, with the tools in `parsing`."""

from reformer_jax.formats.joining import read_regions

__all__ = ["read_regions"]
