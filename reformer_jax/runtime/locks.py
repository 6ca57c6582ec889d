"""Locks that their holders keep renewing, so they need no `flock`, which buckets and many cluster disks lack.

That of a killed process is free after `LEASE_SECONDS`, or at once if it is on a disk of the same machine.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from reformer_jax.errors import UserError
from reformer_jax.runtime import files

_logger = logging.getLogger(__name__)
LEASE_SECONDS = _BUCKET_SECONDS = 15.0
_PATIENCE_SECONDS = 18.0  # Only a living holder keeps its lock for longer.


def workdir(path: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Holds a work folder, or refuses if another run does."""
    refusal = f"Another run is using {path}. Wait for it or stop it, or use another --workdir."
    if files.in_bucket(path):
        return _alone_in_bucket(path / ".lock", refusal)
    return alone(path / ".lease", refusal)


def in_turn(path: str | os.PathLike[str]) -> filelock.BaseFileLock:
    """Waits for as long as another process holds `path`."""
    return filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)


@contextlib.contextmanager
def alone(path: str | os.PathLike[str], refusal: str, wait: float = 0) -> Iterator[None]:
    """Holds `path`, or raises `refusal` if a living process still does after `wait` seconds."""
    lease = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS, on_compromise=_give_way)
    try:
        held = lease.acquire(timeout=max(wait, _PATIENCE_SECONDS))
    except filelock.Timeout:
        raise UserError(refusal) from None
    except OSError as error:
        raise UserError(f"Cannot write {os.path.dirname(path)}: {error.strerror}. Name another.") from None
    with held:
        yield


def _give_way(loss: filelock.LeaseCompromise) -> None:
    """A suspended process renews nothing. If it wakes to find a successor, it must stop writing."""
    if loss.reason == "owner-changed":
        _logger.error("error: Another run took %s while this one was suspended.", loss.lock_file)
        os._exit(2)


@contextlib.contextmanager
def _alone_in_bucket(path: epath.Path, refusal: str) -> Iterator[None]:
    """Buckets have no locks, so the holder keeps rewriting a file. One that stands still has no holder."""
    done, heartbeat = threading.Event(), _BUCKET_SECONDS / 3

    def read() -> bytes | None:
        files.refresh(path)
        with contextlib.suppress(FileNotFoundError), files.reading(path):
            return path.read_bytes()
        return None

    def write() -> bytes:
        files.write_whole(path, mark := uuid.uuid4().hex.encode())
        return mark

    def beat() -> None:
        while not done.wait(heartbeat):
            with contextlib.suppress(UserError):
                write()

    if seen := read():
        _logger.info("Waiting %d s to see whether another run is using %s.", _BUCKET_SECONDS, path.parent)
        time.sleep(_BUCKET_SECONDS)
        if read() not in (seen, None):
            raise UserError(refusal)
    # Of two runs that start together, the one that wrote last goes on.
    mine = write()
    time.sleep(heartbeat / 2)
    if read() != mine:
        raise UserError(refusal)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        files.remove(path)
