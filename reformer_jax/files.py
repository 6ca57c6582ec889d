"""Whole-or-nothing writes, listings, and versioned JSON, on a disk or in a bucket."""

import contextlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from reformer_jax.errors import UserError


def in_bucket(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(name: epath.PathLike) -> epath.Path:
    """A path that a user gave, on a disk or in a bucket."""
    if os.fspath(name).startswith("gs://") and importlib.util.find_spec("gcsfs") is None:
        raise UserError(f"{name} is in a bucket, which needs gcsfs. Install the [gcs] extra.")
    return epath.Path(os.path.expanduser(name))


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
        return [path for path in folder.iterdir() if path != folder]
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: epath.Path) -> None:
    """A file or a folder, if it is there."""
    with _writing(path):
        refresh(path)
        if path.is_dir():
            path.rmtree(missing_ok=True)
        else:
            path.unlink(missing_ok=True)


def write_whole(path: epath.Path, content: bytes) -> None:
    """Readers see the old content or the new, even if the process is killed."""
    with _writing(path):
        if in_bucket(path):  # An upload appears at once or not at all.
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: epath.Path) -> Iterator[None]:
    failures = Exception if in_bucket(path) else OSError  # gcsfs has kinds of its own.
    try:
        yield
    except failures as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(
            f"Cannot write {path}: {reason}. Check the free space and the permissions."
        ) from error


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
                write_whole(self._folder / path.relative_to(self.local).as_posix(), path.read_bytes())


def write_json(path: epath.Path, content: Any) -> None:
    write_whole(path, (json.dumps(content, indent=1, ensure_ascii=False) + "\n").encode())


def read_json(path: epath.Path, remedy: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). {remedy}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged: it holds no JSON object. {remedy}")
    return content


def check_version(path: epath.PathLike, content: dict[str, Any], newest: int) -> None:
    """Refuses what a later release wrote."""
    version = content.get("format_version")
    if not isinstance(version, int):
        raise UserError(
            f"{path} has no format version, so reformer-jax did not write it. Name another folder."
        )
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade reformer-jax."
        )
