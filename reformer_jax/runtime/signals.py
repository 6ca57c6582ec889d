"""SIGTERM, Ctrl-C and a closed terminal: noted when they come, and acted on where the state can be saved."""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from types import FrameType
from typing import TypeVar

from reformer_jax.runtime import hosts, streams

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.5


class Stopped(KeyboardInterrupt):
    """Training stopped on a signal, with its work saved."""

    def __init__(self, number: int) -> None:
        super().__init__("Stopped. The same command resumes.")
        self.exit_status = 128 + number


# The signals that have come, while this thread listens.
_received: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("signals", default=None)


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Within it, a signal waits for the next `check`. Only the main thread gets any."""
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # Respects nohup.
    numbers = [signal.SIGINT, signal.SIGTERM, *hangup] if is_main else []
    before = {number: signal.signal(number, note) for number in numbers}
    token = _received.set(received)
    try:
        with streams.forgiving_stderr():  # Or a progress bar would raise before the state is saved.
            yield
    finally:
        _received.reset(token)
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def is_listening() -> bool:
    return _received.get() is not None


def pending() -> int:
    """The last signal that this host got, or 0."""
    return (_received.get() or [0])[-1]


def check() -> None:
    """Raises `Stopped` if any host was asked to stop. All hosts call it together."""
    if is_listening():
        _agree(True)


def in_thread(work: Callable[[], _Result]) -> futures.Future[_Result]:
    """Unlike an executor's, this thread does not keep the process from ending. It must run nothing on the devices."""
    result: futures.Future[_Result] = futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def wait_for(result: futures.Future[_Result]) -> _Result:
    """Until every host has its own, or a signal comes."""
    while not _agree(bool(futures.wait([result], _POLL_SECONDS).done)):
        pass
    return result.result()


def _agree(ready: bool) -> bool:
    numbers, readiness = zip(*hosts.gather([pending(), ready]), strict=True)
    if any(numbers):
        raise Stopped(max(numbers))
    return all(readiness)
