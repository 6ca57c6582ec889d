"""SIGTERM and Ctrl-C: noted when they come, and acted on where the state can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from reformer_jax import hosts


class Stopped(KeyboardInterrupt):
    """Training stopped on a signal, with its work saved."""

    def __init__(self, number: int) -> None:
        super().__init__("Stopped. The same command resumes.")
        self.exit_status = 128 + number


class StopRequest:
    """Whether this host has been asked to stop."""

    def __init__(self) -> None:
        self.signal = 0

    def check(self) -> None:
        """Raises `Stopped` on every host if any was asked. All hosts call it together."""
        if number := max(hosts.gather(self.signal)):
            raise Stopped(number)

    @contextlib.contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.signal = number
