"""The most that a reader takes. Each is far above real use, and bounds what a broken file can cost."""

from reformer_jax.errors import UserError

MAX_LINE = 64 * 2**20  # Characters, also of a JSON item. A TSV row of 100 x 2048 features has 1.1 million.
MAX_BOXES = 10_000  # In an image.
MAX_CAPTIONS = 500  # Of an image that is packed. PASCAL-50S has 50.
MAX_ARRAY_BYTES = 128 * 2**20  # In one image's array, once unpacked.
MAX_NESTING = 500  # Levels of JSON. Visual Genome has 6.


def too_long(place: str) -> UserError:
    return UserError(f"{place} is longer than the limit of {MAX_LINE:,} characters. Is this the right file?")
