"""Whole-or-nothing writes, and versioned JSON, on a disk or in a bucket."""

import json
import os
from typing import Any

from etils import epath

from reformer_jax.errors import UserError


def in_bucket(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def write_whole(path: epath.Path, content: bytes) -> None:
    """Readers see the old content or the new, even if the process is killed."""
    try:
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
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Check the free space and the permissions."
        ) from error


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
