"""Users' outputs: `check` refuses one that would destroy something, and `replacing` makes one appear whole.

Both work on a disk and in a bucket. On a disk an output also has one writer at a time.
"""

import contextlib
import itertools
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from etils import epath

from reformer_jax.errors import UserError
from reformer_jax.runtime import files, locks

# One result, a folder for several, a new model folder, or a packed data set.
Kind = Literal["file", "folder", "model", "data"]
SOFTWARE = "reformer-jax"  # The "Software" of the PNGs written here, which may be replaced.


class _Owner(NamedTuple):
    """A kind of folder that we write."""

    title: str
    marker: str  # The versioned file that shows what the folder is. It is written last.
    own_paths: str


_MODEL = _Owner("a model", "model.json", r"model\.json|weights\.safetensors|README\.md")
_DATA = _Owner(
    "a packed data set",
    "reformer_jax.json",
    r"(reformer_jax|dataset_info|features)\.json|notes\.txt|scenes_[0-9a-f]{12}[-.].+",
)
_RUN = _Owner(
    "a training run",
    "run.json",
    r"(run|config|results)\.json|metrics\.jsonl|\w+/((origin|result)\.json|checkpoints/.+)",
)
_ARRAY_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".safetensors", ".pth", ".pkl")
# These look like plain files while a shell redirects them to one.
_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/\w+)/fd/[0-9]+")


def check(path: epath.PathLike, inputs: Iterable[epath.PathLike] = (), kind: Kind = "file") -> epath.Path:
    """The path to write to, unless it cannot be written, or only by destroying something. Creates nothing."""
    path = files.as_path(path)
    if not files.in_bucket(path):
        with files.writing(path):
            _check_place(Path(path), is_folder=kind != "file")
    with files.reading(path):
        if kind == "model" and {"model.json", "weights.safetensors"} & {*_names_in(path)}:
            raise UserError(f"{path} exists already. Name a new folder, or remove that one first.")
        if kind == "data" and not _may_become_data(_names_in(path)):
            remedy = "Name a new folder for the output, which comes first: reformer-jax pack OUT ..."
            raise UserError(f"{path} exists and is not a packed data set, so it is left alone. {remedy}")
        if kind == "file" and not _is_device(path) and (why := _precious(_real(path), inputs)):
            raise UserError(f"{path} {why}, and would be overwritten. Name another output file.")
    return path


def _check_place(path: Path, is_folder: bool) -> None:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if nearest == path and not is_folder:
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name a file in it.")
        if not _is_device(path):  # It is replaced, by a file made beside it.
            nearest = path.resolve().parent
    elif not nearest.is_dir():
        raise UserError(f"Cannot write {path}: {nearest} is not a folder. Name another.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {path}: {nearest} is read-only. Name another.")


def _may_become_data(names: list[str]) -> bool:
    """Whether a folder with these files is empty, a packed data set, or one whose packing was cut short."""
    if not names or _DATA.marker in names:
        return True
    has_records = any(name.startswith("scenes_") for name in names)
    return has_records and all(re.fullmatch(_DATA.own_paths, name) for name in names)


def _precious(real: epath.Path, inputs: Iterable[epath.PathLike]) -> str | None:
    """Why no result may replace this file."""
    if real in map(_real, inputs):
        return "is an input too"
    for folder, owner in itertools.product(real.parents, (_MODEL, _DATA, _RUN)):
        is_own = re.fullmatch(owner.own_paths, real.relative_to(folder).as_posix())
        if is_own and b'"format_version"' in _start(folder / owner.marker):
            return f"is part of {owner.title}"
    if real.suffix.lower() in _ARRAY_SUFFIXES and real.exists():
        return "holds features or weights"
    return "is a photograph or other binary data" if is_users_binary(real) else None


def is_users_binary(path: epath.PathLike) -> bool:
    """Whether a file is there that is no earlier result. Those are text, a PDF, or a PNG of ours."""
    start = _start(epath.Path(path))
    is_figure = start.startswith(b"%PDF") or b"tEXtSoftware\0" + SOFTWARE.encode() in start
    return b"\0" in start and not is_figure  # Git tells binary files in the same way.


def _start(path: epath.Path) -> bytes:
    if not path.exists() or path.is_dir():
        return b""
    with path.open("rb") as file:
        return file.read(8000)


def _real(path: epath.PathLike) -> epath.Path:
    return epath.Path(path if files.in_bucket(path) else os.path.realpath(os.path.expanduser(path)))


def _names_in(folder: epath.Path) -> list[str]:
    return [path.name for path in files.children(folder) if not path.name.startswith(".")]


def _is_device(path: epath.PathLike) -> bool:
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return is_special or bool(_STREAM.fullmatch(os.path.abspath(path)))


@contextlib.contextmanager
def claimed(path: epath.PathLike, *, wait: float = 0) -> Iterator[Path]:
    """Holds `path` against other writers, and gives an empty folder whose files can be published onto it.

    The lock ends with its process, and the next writer clears what a killed one left. A bucket is not locked.
    """
    if files.in_bucket(path):
        with files.writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)
        return
    local = Path(_real(path))
    # On the same disk, so that publishing is renaming. A folder may be a disk of its own.
    scratch = local / ".writing" if local.is_dir() else local.with_name(f".{local.name}.writing")
    refusal = f"another run is writing {path}. Wait for it, or give each its own output."
    # A name of its own, so that a writer which was suspended and replaced cannot publish its successor's files.
    stage = scratch / f"files-{uuid.uuid4().hex}"
    with files.writing(path):
        scratch.parent.mkdir(parents=True, exist_ok=True)
        # Beside the scratch folder, which goes while the next writer may be waiting.
        with locks.alone(f"{scratch}.lease", refusal, wait):
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                stage.mkdir(parents=True)
                yield stage
                files.confirm_locks()  # Or work that nobody will read is reported as written.
            except OSError:
                files.confirm_locks()  # A successor has cleared the stage, if that is the cause.
                raise
            finally:
                shutil.rmtree(stage, ignore_errors=True)
                with contextlib.suppress(OSError):
                    scratch.rmdir()


@contextlib.contextmanager
def replacing(path: epath.PathLike, kind: Kind = "file", *, wait: float = 0) -> Iterator[Path]:
    """A local file to write, or an empty folder to fill, which becomes `path` if the block ends well.

    A link stays a link, and a device such as /dev/stdout is written to directly.
    """
    path = check(path, kind=kind)
    if _is_device(path):
        with files.writing(path):
            yield Path(path)
        return
    target = _real(path)
    with claimed(path, wait=wait) as stage:
        if kind == "file":
            yield stage / target.name
            files.publish(stage / target.name, target)
        else:
            if kind == "model" and files.exists(readme := target / "README.md"):  # The writer may keep it.
                (stage / readme.name).write_bytes(readme.read_bytes())
            yield stage
            check(path, kind=kind)  # Another writer may have finished while this one waited.
            _publish_folder(stage, target, _MODEL if kind == "model" else _DATA)


def _publish_folder(stage: Path, folder: epath.Path, owner: _Owner) -> None:
    """Arrays first, their description after, the marker last. Until then readers see what was there."""
    if not files.in_bucket(folder) and not folder.exists():
        files.publish(stage, folder)
        return
    names = os.listdir(stage)
    for name in sorted(names, key=lambda name: (name == owner.marker, name.endswith((".json", ".txt")))):
        files.publish(stage / name, folder / name)
    for name in _names_in(folder):
        if re.fullmatch(owner.own_paths, name) and name not in names:
            files.remove(folder / name)


def write(path: epath.PathLike, content: bytes) -> None:
    with replacing(path, wait=30) as written:  # Such writers are brief, so they take turns.
        written.write_bytes(content)
