"""`Report`: the one way by which a reader refuses, skips or changes anything."""

import collections
import contextlib
import logging
import tempfile
import weakref
from collections.abc import Iterator

from reformer_jax.errors import UserError

_logger = logging.getLogger(__name__)
MAX_BOXES = 10_000  # In an image.
_EXAMPLES = 3
BAD_INPUT = "bad input skipped"
UNNAMED_CLASSES = "classes left as numbers or codes, such as #7; name them with --labels"
TITLE_ROWS = "title and header rows passed over"


class Report:
    """Counts and lists what did not reach the output as it was given.

    Unless `skip_bad`, bad input raises `UserError`, with `advice` at the end of its message.
    """

    def __init__(self, skip_bad: bool = False, advice: str = "") -> None:
        self.skip_bad = skip_bad
        self.counts: collections.Counter[str] = collections.Counter()
        self.examples: dict[str, list[str]] = collections.defaultdict(list)
        self._advice = advice
        self._lines = tempfile.SpooledTemporaryFile(2**20, "w+", encoding="utf-8", errors="replace")  # noqa: SIM115
        weakref.finalize(self, self._lines.close)

    def note(self, kind: str, case: object, count: int = 1) -> None:
        """Records `count` cases of a `kind`, which is worded to follow a number: "images in no split"."""
        if count:
            self.counts[kind] += count
            self._lines.write(f"{kind}: {case}\n")
            if len(self.examples[kind]) < _EXAMPLES:
                self.examples[kind].append(str(case))

    def note_once(self, kind: str, case: object) -> None:
        """Records the first case of something that would otherwise come up for every image."""
        if kind not in self.counts:
            self.note(kind, case)

    def bad(self, message: str) -> None:
        """Raises, or notes the message if bad input is being skipped."""
        if not self.skip_bad:
            raise UserError(f"{message} {self._advice}".strip()) from None
        self.note(BAD_INPUT, message)

    @contextlib.contextmanager
    def guard(self, place: str, image_id: object = None) -> Iterator[None]:
        """Treats whatever a malformed item makes the block raise as bad input at `place`."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            if isinstance(error, UserError):
                problem = str(error)
            elif isinstance(error, KeyError):
                problem = f"the field {error} is missing. Add it."
            else:
                problem = f"this is not laid out like the format ({str(error)[:200]}). Mend or remove it."
            if image_id is not None and not problem.startswith("image "):
                place = f"{place}, image {image_id!r:.120}"
            self.bad(f"{place}: {problem}")

    def lines(self) -> Iterator[str]:
        """Every case, one a line."""
        self._lines.seek(0)
        yield from self._lines

    def summary(self) -> list[str]:
        """A line for each kind, with its count and first cases."""
        return [
            f"{kind} ({count:,}): {'; '.join(self.examples[kind])}{'; ...' if count > _EXAMPLES else ''}"
            for kind, count in self.counts.items()
        ]

    def log(self) -> None:
        for line in self.summary():
            _logger.warning("%s", line)
