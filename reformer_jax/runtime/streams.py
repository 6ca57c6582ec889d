"""Progress and the log go to standard error, and a run outlives their reader. Standard output holds results."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from tqdm.auto import tqdm


def progress(
    items: Any, title: str, unit: str, total: int | None = None, *, done: int = 0, shown: bool = True
) -> tqdm:
    """A bar for work that lasts over a second, unless our log is silenced. Without `items`, call `update`."""
    is_off = not (shown and logging.getLogger("reformer_jax").isEnabledFor(logging.WARNING))
    pace = {"delay": 1, "mininterval": 0.2 if sys.stderr.isatty() else 10}  # A log file keeps each drawing.
    return tqdm(items, title, total, leave=False, unit=f" {unit}", initial=done, disable=is_off, **pace)


def discard(stream: TextIO) -> None:
    """Sends a stream that has lost its reader to nowhere, so that no later write or flush fails."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            print(text, end="", file=self._stream, flush=True)
        except OSError:
            discard(self._stream)
        return len(text)


def forgiving_stderr() -> contextlib.AbstractContextManager[Any]:
    """Progress that cannot be shown, as when ssh has dropped, is dropped too."""
    return contextlib.redirect_stderr(cast(TextIO, _Forgiving(sys.stderr)))


@contextlib.contextmanager
def native_output_to_stderr() -> Iterator[None]:
    """Gloo and NCCL report their connections on standard output. `print` still goes there."""
    sys.stdout.flush()
    with open(os.dup(1), "w") as results, contextlib.redirect_stdout(results):
        os.dup2(2, 1)
        try:
            yield
        finally:
            os.dup2(results.fileno(), 1)
