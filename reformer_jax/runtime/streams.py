"""Progress and the log go to standard error, and a run outlives their reader. Standard output holds results."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from tqdm.auto import tqdm

from reformer_jax.errors import UserError


def progress(
    items: Any, title: str, unit: str, total: int | None = None, *, done: int = 0, shown: bool = True
) -> tqdm:
    """A bar for work that lasts over a second, unless our log is silenced. Without `items`, call `update`."""
    is_off = not (shown and logging.getLogger("reformer_jax").isEnabledFor(logging.WARNING))
    pace = {"delay": 1, "mininterval": 0.2 if sys.stderr.isatty() else 10}  # A log file keeps each drawing.
    return tqdm(items, title, total, leave=False, unit=f" {unit}", initial=done, disable=is_off, **pace)


class _Watched:
    """Once a write fails, the stream goes nowhere, so that no later write or flush does."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_results and isinstance(error, BrokenPipeError):
                raise
            if self._holds_results:
                raise UserError(
                    f"Cannot write standard output: {error.strerror}. Send it elsewhere."
                ) from error
        return len(text)


def forgiving_stderr() -> contextlib.AbstractContextManager[Any]:
    """Progress that cannot be shown, as when ssh has dropped, is dropped too."""
    return contextlib.redirect_stderr(cast(TextIO, _Watched(sys.stderr, holds_results=False)))


def results_to(stream: TextIO) -> contextlib.AbstractContextManager[Any]:
    """Makes `stream` standard output, and a failure to write it a `UserError`, unless its reader has only gone."""
    return contextlib.redirect_stdout(cast(TextIO, _Watched(stream, holds_results=True)))


@contextlib.contextmanager
def native_output_to_stderr() -> Iterator[None]:
    """Gloo and NCCL report their connections on standard output. `print` still goes there."""
    sys.stdout.flush()
    with open(os.dup(1), "w") as results, results_to(results):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(results.fileno(), 1)
