"""The most that a reader takes. Each is far above real use, and bounds what a broken file can cost."""

MAX_LINE = 64 * 2**20
"""Characters in a line or in one item of a JSON list. A TSV row of 100 x 2048 features has 1.1 million."""

MAX_BOXES = 10_000
"""Boxes in an image."""

MAX_ARRAY_BYTES = 128 * 2**20
"""Bytes in one image's array, once unpacked."""

MAX_NESTING = 100
"""Levels of JSON. Visual Genome has 6."""
