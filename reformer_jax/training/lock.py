"""One run to a work folder at a time. The lock never outlives its process."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from reformer_jax import files
from reformer_jax.errors import UserError

_logger = logging.getLogger(__name__)
_HEARTBEAT_SECONDS = 5.0


@contextlib.contextmanager
def locked(workdir: epath.Path) -> Iterator[None]:
    with _lease(workdir) if files.in_bucket(workdir) else _file_lock(workdir):
        yield


def _in_use(workdir: epath.Path) -> UserError:
    return UserError(f"Another run is using {workdir}. Wait for it or stop it, or use another --workdir.")


def _file_lock(workdir: epath.Path) -> contextlib.AbstractContextManager:
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(workdir) from None
    except OSError as error:
        raise UserError(f"Cannot write to {workdir}: {error.strerror}. Use another --workdir.") from None


@contextlib.contextmanager
def _lease(workdir: epath.Path) -> Iterator[None]:
    """Buckets have no locks, so the holder keeps rewriting a file. One that stands still has no holder."""
    path, done = workdir / ".lock", threading.Event()

    def read() -> bytes | None:
        files.refresh(path)
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None
        except Exception as error:  # gcsfs has kinds of its own.
            raise UserError(
                f"Cannot read {workdir}: {error}. Check the bucket's name and this machine's credentials."
            ) from error

    def write() -> bytes:
        files.write_whole(path, mark := uuid.uuid4().hex.encode())
        return mark

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(UserError):
                write()

    if seen := read():
        _logger.info("Waiting %d s to see whether another run is using %s.", 3 * _HEARTBEAT_SECONDS, workdir)
        time.sleep(3 * _HEARTBEAT_SECONDS)
        if read() not in (seen, None):
            raise _in_use(workdir)
    # Of two runs that start together, the one that wrote last goes on.
    mine = write()
    time.sleep(_HEARTBEAT_SECONDS / 2)
    if read() != mine:
        raise _in_use(workdir)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        files.remove(path)
