"""Which code is running: for work folders and bug reports."""

import contextlib
import hashlib
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from reformer_jax import __version__

_PACKAGE = Path(__file__).parents[1]


# Read now. By the time that a program is traced, the files may no longer be the code that runs.
_SOURCES = {
    path.relative_to(_PACKAGE).as_posix(): path.read_bytes()
    for path in sorted(_PACKAGE.rglob("*.py"))
    if path.parent.name != "configs" and path.is_file()  # Only a wheel has those here.
}


def source_digest(prefix: str = "") -> str:
    """Of the package's files whose paths begin so."""
    return hashlib.sha256(
        b"".join(text for name, text in _SOURCES.items() if name.startswith(prefix))
    ).hexdigest()[:12]


def code_version() -> dict[str, str | None]:
    """`source` is a digest of the package's code, which tells apart copies that have no `revision`."""
    return {
        "release": __version__,
        "revision": _revision(),
        "source": source_digest(),
        "python": platform.python_version(),
        **{name: installed_version(name) for name in ("jax", "flax", "optax", "orbax-checkpoint")},
    }


def installed_version(name: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def _revision() -> str | None:
    """The commit of the clone that the package runs from, or that pip took it from."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, KeyError):
        if (_PACKAGE.parent / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=_PACKAGE, stderr=subprocess.DEVNULL).decode().strip()
        origin = json.loads(metadata.distribution("reformer-jax").read_text("direct_url.json") or "{}")
        return origin["vcs_info"]["commit_id"]
    return None
