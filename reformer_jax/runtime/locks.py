"""Locks that their holders keep renewing, so they need no `flock`, which buckets and many cluster disks lack.

That of a killed process is free after `LEASE_SECONDS`, or at once if it is on a disk of the same machine.
A suspended process renews nothing either. When it wakes, `files.confirm_locks` stops it at its next write.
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
    try:
        held = in_turn(path).acquire(timeout=max(wait, _PATIENCE_SECONDS))
    except filelock.Timeout:
        raise UserError(refusal) from None
    except OSError as error:
        raise UserError(f"Cannot write {os.path.dirname(path)}: {error.strerror}. Name another.") from None
    with held, contextlib.ExitStack() as stack:
        record = _read(lock := epath.Path(os.path.abspath(path)))
        files.held_locks[lock] = lambda: _read(lock) == record
        stack.callback(files.held_locks.pop, lock)
        yield


def _read(lock: epath.Path) -> bytes:
    if files.in_bucket(lock):
        files.refresh(lock)
    with contextlib.suppress(FileNotFoundError), files.reading(lock):
        return lock.read_bytes()
    return b""


@contextlib.contextmanager
def _alone_in_bucket(path: epath.Path, refusal: str) -> Iterator[None]:
    """Buckets have no locks, so the holder keeps rewriting a file. One that stands still has no holder."""
    done, heartbeat, holder = threading.Event(), _BUCKET_SECONDS / 3, uuid.uuid4().hex.encode()

    def renew() -> None:
        files.write_whole(path, holder + uuid.uuid4().hex.encode())

    def is_ours() -> bool:
        return _read(path).startswith(holder)

    def beat() -> None:
        while not done.wait(heartbeat):
            with contextlib.suppress(UserError):
                renew()

    if seen := _read(path):
        _logger.info("Waiting %d s to see whether another run is using %s.", _BUCKET_SECONDS, path.parent)
        time.sleep(_BUCKET_SECONDS)
        if _read(path) not in (seen, b""):
            raise UserError(refusal)
    # Of two runs that start together, the one that wrote last goes on.
    renew()
    time.sleep(heartbeat / 2)
    if not is_ours():
        raise UserError(refusal)
    files.held_locks[path] = is_ours
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        del files.held_locks[path]
        if is_ours():
            files.remove(path)
