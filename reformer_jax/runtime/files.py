"""Reads, whole-or-nothing writes, listings and versioned JSON, on a disk or in a bucket."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath import gpath

from reformer_jax.errors import UserError

# How TensorStore, ArrayRecord and gcsfs word a refusal, or a failure of the network or the machine.
_OUT_OF_REACH = re.compile(
    "RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED"
    "|with a last message of|Forbidden|Permission denied|Stale file handle|Too many open files"
    r"|^(aiohttp|fsspec\.exceptions|gcsfs|google\.api_core|google\.auth|requests)\b"  # Any error of these.
)

# The locks that this process took, each with the test of whether it still has it. `locks` keeps this up.
held_locks: dict[epath.Path, Callable[[], bool]] = {}


def in_bucket(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(name: epath.PathLike) -> epath.Path:
    """A path that a user gave, on a disk or in a bucket. A bucket that cannot be reached is refused now."""
    if not os.fspath(name).startswith("gs://"):
        return epath.Path(local_path(name))
    if importlib.util.find_spec("gcsfs") is None:
        raise UserError(f"{name} is in a bucket, which needs gcsfs. Install the [gcs] extra.")
    # Where TensorFlow is installed, epath prefers its client, whose errors and listings are different.
    os.environ["EPATH_USE_TF"] = "0"
    gpath._is_tf_installed.cache_clear()
    exists(path := epath.Path(name))
    return path


def local_path(name: epath.PathLike) -> Path:
    """The same, for what only a disk can hold."""
    if re.match(r"\w{2,}:/", os.fspath(name)):  # pathlib leaves one of an address's two slashes.
        raise UserError(f"{name} is an address, which cannot be used here. Give a path on a disk.")
    return Path(os.path.expanduser(name))


def is_out_of_reach(error: BaseException | None) -> bool:
    """Whether an error comes of permissions, the network or the machine, and so says nothing of a file."""
    return error is not None and (
        isinstance(error, PermissionError | ConnectionError | TimeoutError | MemoryError)
        or bool(_OUT_OF_REACH.search(f"{type(error).__module__}: {error}"))
        or is_out_of_reach(error.__cause__)
    )


def reason(error: BaseException) -> str:
    """One line of a library's error."""
    text = getattr(error, "strerror", None) or str(error).strip() or repr(error)
    # TensorStore appends its internals.
    line = re.split(r" \[[\w ]+='", " ".join(text.split()))[0].rstrip(".")
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"


def access_advice(path: epath.PathLike) -> str:
    """For a path that cannot be read or written."""
    if in_bucket(path):
        return "Check the bucket's name, the network, and this machine's credentials and their permissions."
    return "Make room if the disk is full, and check the path and its permissions."


@contextlib.contextmanager
def reading(path: epath.PathLike) -> Iterator[None]:
    """Reports a path that is out of reach. Put it outside whatever takes the other errors for damage."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or not is_out_of_reach(error):
            raise
        advice = access_advice(path) if in_bucket(path) else "Check the permissions, and try again."
        raise UserError(f"Cannot read {path}: {reason(error)}. {advice}") from error


@contextlib.contextmanager
def expecting_whole(path: epath.PathLike, remedy: str, *signs: type[Exception]) -> Iterator[None]:
    """Reports an `OSError` or one of `signs` as damage, unless the path is only out of reach."""
    signs += (OSError,)
    try:
        with reading(path):
            yield
    except UserError:
        raise
    except signs as error:
        raise UserError(f"{path} is missing or damaged ({error}). {remedy}") from None


def exists(path: epath.Path) -> bool:
    with reading(path):
        return path.exists()


def refresh(path: epath.Path) -> None:
    """Forgets what this process knows of a path that others write to."""
    if not in_bucket(path):
        with contextlib.suppress(OSError):  # A network file system looks again when asked for a listing.
            os.listdir(path.parent)
    elif file_system := getattr(getattr(path, "_backend", None), "fs", None):
        # gcsfs keeps its listings for ever, and epath has no call for this.
        file_system(path).invalidate_cache()


def children(folder: epath.Path) -> list[epath.Path]:
    """What is in a folder now. In a bucket, an empty folder and a missing one are the same."""
    refresh(folder)
    try:
        with reading(folder):
            return [path for path in folder.iterdir() if path != folder]
    except (FileNotFoundError, NotADirectoryError):
        return []


def confirm_locks() -> None:
    """Comes before anything is replaced or removed: a process that was suspended may have a successor by now."""
    for lock, is_ours in list(held_locks.items()):
        if not is_ours() and held_locks.get(lock) is is_ours:  # Another thread may have just released it.
            raise UserError(f"Another run took {lock} while this one was suspended, so this one stops.")


def remove(path: epath.Path) -> None:
    """A file or a folder, if it is there."""
    with writing(path):
        refresh(path)
        if path.is_dir():
            path.rmtree(missing_ok=True)
        else:
            path.unlink(missing_ok=True)


def publish(finished: Path, path: epath.Path) -> None:
    """Puts a local file at `path` in one step: readers see the old content or the new, even after a kill.

    For a bucket it is uploaded. For a disk it is renamed, so it must be on that disk, and may be a folder.
    """
    if in_bucket(path):
        with writing(path), open(finished, "rb") as source, path.open("wb") as upload:
            shutil.copyfileobj(source, upload, 2**24)
        return
    for file in finished.iterdir() if finished.is_dir() else [finished]:
        with open(file, "rb") as written:
            os.fsync(written.fileno())
    with writing(path):
        finished.replace(path)


def write_whole(path: epath.Path, content: bytes) -> None:
    """Publishes one of our own files, for which the caller holds any lock. A user's go through `outputs`."""
    with writing(path):
        if in_bucket(path):  # Straight from memory, so that a full disk cannot stop it.
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(path.with_name(f".{path.name}.partial"))
        try:
            partial.write_bytes(content)
            publish(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: epath.PathLike) -> Iterator[None]:
    """Reports whatever keeps `path` from being written."""
    confirm_locks()
    failures = Exception if in_bucket(path) else OSError  # gcsfs has kinds of its own.
    try:
        yield
    except (UserError, BrokenPipeError):
        raise
    except failures as error:
        raise UserError(f"Cannot write {path}: {reason(error)}. {access_advice(path)}") from error


class Mirror:
    """A `local` folder for writers that know only disks. It is `folder` itself, unless that is in a bucket."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._scratch = tempfile.TemporaryDirectory(prefix="reformer-jax-") if in_bucket(folder) else None
        self.local = Path(self._scratch.name if self._scratch else folder)
        self.local.mkdir(parents=True, exist_ok=True)

    def upload(self) -> None:
        if self._scratch:
            for path in filter(Path.is_file, self.local.rglob("*")):
                publish(path, self._folder / path.relative_to(self.local).as_posix())


def write_json(path: epath.Path, content: Any) -> None:
    write_whole(path, (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode())


def read_json(path: epath.Path, remedy: str) -> dict[str, Any]:
    with expecting_whole(path, remedy, ValueError):
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    return content


def check_version(path: epath.PathLike, content: dict[str, Any], newest: int) -> None:
    """Refuses what a later release wrote."""
    if not isinstance(version := content.get("format_version"), int):
        raise UserError(f"{path} has no format version, so it is not ours. Name another folder.")
    if version > newest:
        problem = f"has format version {version}, and this release reads up to {newest}"
        raise UserError(f"{path} {problem}. Upgrade reformer-jax.")
