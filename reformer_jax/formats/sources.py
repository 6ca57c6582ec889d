"""Recognises each file by its content, and pairs it with its reader."""

import dataclasses
import functools
import itertools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reformer_jax.errors import UserError
from reformer_jax.formats import (
    arrays,
    by_image,
    coco,
    json_stream,
    numpy_files,
    region_tsv,
    scene_file,
    tables,
    text,
    visual_genome,
    vrd,
)
from reformer_jax.formats.context import Context
from reformer_jax.formats.piece import Piece
from reformer_jax.scene import Scene

PathLike = str | os.PathLike[str]
Inputs = PathLike | Iterable[PathLike] | Iterable[Scene] | None


@dataclasses.dataclass(frozen=True)
class Format:
    """A layout and its reader.

    Attributes:
        bulky: It holds features, so it is streamed rather than set aside where that is possible.
        sparse: An image that it does not mention has no boxes, rather than being missing.
        companion: It may come with the files of any role, which need it or ignore it.
        has_file_names: It gives each image a file name beside its id.
    """

    name: str
    read: Callable[[Any, Context], Iterator[Piece]]
    bulky: bool = False
    sparse: bool = False
    companion: bool = False
    has_file_names: bool = False


@dataclasses.dataclass(frozen=True)
class Source:
    """An input, ready to be read."""

    name: str
    format: Format
    data: Any

    def pieces(self, context: Context) -> Iterator[Piece]:
        return self.format.read(self.data, context)


SCENE_FILE = Format("a scene file", by_image.read_scene_file)
_COCO = Format("COCO or Karpathy JSON", coco.read, has_file_names=True)
_COCO_SIZES = dataclasses.replace(_COCO, read=functools.partial(coco.read, annotations=False))
ID_LIST = Format("a list of images", tables.read_ids)
_VISUAL_GENOME = Format("Visual Genome JSON", visual_genome.read_graphs)
_NAMES = Format("a list of names", lambda path, context: iter(()), companion=True)
_COCO_KEYS = {*coco.LISTS, "info", "licenses", "dataset"}
_VG150_KEYS = re.compile(r"idx_to_\w+|\w+_to_idx|(object|predicate|attribute)_count")
_SNIFFED_LINES = 20


def paths_in(inputs: Inputs) -> list[Any]:
    """One path or several, as a list. Scenes in memory stay one unread item."""
    if inputs is None or isinstance(inputs, str | os.PathLike):
        return [] if inputs is None else [Path(inputs)]
    items: Iterator[Any] = iter(inputs)
    first = list(itertools.islice(items, 1))
    if first and isinstance(first[0], Scene):
        return [itertools.chain(first, items)]
    return list(dict.fromkeys(map(Path, itertools.chain(first, items))))


def open_sources(inputs: Sequence[Any]) -> list[Source]:
    """A source for each of `paths_in`. Visual Genome's files make one together."""
    sources = [
        Source(str(item), recognise(item), item)
        if isinstance(item, Path)
        else Source(
            "the scenes", Format("scenes", lambda data, _: by_image.read_scenes(data, "the scenes")), item
        )
        for item in inputs
    ]
    genome = [source.data for source in sources if source.format is _VISUAL_GENOME]
    sources = [source for source in sources if source.format is not _VISUAL_GENOME]
    return [*sources, Source(" and ".join(map(str, genome)), _VISUAL_GENOME, genome)] if genome else sources


def open_sizes(inputs: Sequence[Any]) -> list[Source]:
    """Sources of which only the image sizes are wanted."""
    return [
        dataclasses.replace(s, format=_COCO_SIZES) if s.format is _COCO else s for s in open_sources(inputs)
    ]


def recognise(path: Path) -> Format:
    """The format of a file or folder. Raises `UserError` if it has none that is read here."""
    try:
        if path.is_dir():
            return _folder(path)
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a pipe or a device, and inputs are read twice. Save it to a file.")
        with open(path, "rb") as file:
            magic = file.read(8)
        if magic.startswith(text.ZIP_MAGIC):
            with zipfile.ZipFile(path) as archive:
                if all(name.endswith(".npy") and "/" not in name for name in archive.namelist()):
                    return Format("NumPy features", numpy_files.read, bulky=True)
    except text.UNREADABLE as error:
        raise text.unreadable(path, error) from None
    if magic.startswith(arrays.NPY_MAGIC):
        return Format("a NumPy array", numpy_files.read)
    if magic == b"\x89HDF\r\n\x1a\n":
        from reformer_jax.formats import hdf5

        if hdf5.is_vg150(path):
            return Format("VG150", hdf5.read_vg150)
        return Format("Meshed-Memory HDF5", hdf5.read_meshed_memory, bulky=True)
    start = text.start(path)
    if not start:
        raise UserError(f"{path} is empty. Write or download it again.")
    found = _json(path, start) if start[0] in "[{" else _rows(path)
    if found is None:
        raise UserError(
            f"{path}, line 1: {start[:60]!r} starts no format that is read here; docs/formats.md lists them. "
            "A table needs a header that names its columns, such as image,caption or image,width,height."
        )
    return found


def _folder(path: Path) -> Format:
    if first := next(numpy_files.files_in(path), None):
        return Format("a folder of NumPy files", numpy_files.read, bulky=first.suffix.lower() == ".npz")
    if (path / "reformer_jax.json").exists():
        raise UserError(f"{path} is a packed data set. Name the files that it was packed from.")
    return Format("a folder without .npz or .npy files", by_image.read_photo_sizes)


def _json(path: Path, start: str) -> Format | None:
    if start[0] == "[":
        for _, item, _ in json_stream.items(path):
            return _json_list(path, item)
        return Format("an empty list", coco.read, sparse=True, companion=True)
    first_line = start.partition("\n")[0]
    keys = [key.strip().lower() for key in re.findall(r'"([^"\\]{1,40})"\s*:', first_line[:4096])]
    if keys[:1] and keys[0] in scene_file.KEYS and "image_id" not in keys:
        return SCENE_FILE
    if keys[:1] in (["image_id"], ["caption"]) and "caption" in keys:
        return Format("JSON Lines of captions", by_image.read_caption_lines)
    values = []
    for key, value, _ in itertools.islice(json_stream.items(path, lists=coco.LISTS), 1000):
        if key in _COCO_KEYS:
            return _COCO
        if key.strip().lower() in ("id", "width", "height"):
            return SCENE_FILE
        if _VG150_KEYS.fullmatch(key):
            return _NAMES
        values.append(value)
        if isinstance(value, list) and value and isinstance(value[0], dict) and "predicate" in value[0]:
            return Format("VRD", vrd.read)
    return Format("JSON keyed by image", by_image.read_mapping) if any(values) else None


def _json_list(path: Path, item: Any) -> Format | None:
    if isinstance(item, str):
        return _NAMES
    keys = item.keys() if isinstance(item, dict) else set()
    if keys & {"objects", "relationships"}:
        return _VISUAL_GENOME
    if keys & {"bbox", "caption"} and "image_id" in keys:
        return Format("COCO results", coco.read, sparse=True)
    if keys >= {"image_id", "width"}:
        return Format("Visual Genome image data", visual_genome.read_image_data, companion=True)
    if keys >= {"id", "width"}:
        raise UserError(f"{path}, line 1: scenes are in a JSON list. Write one a line, without the brackets.")
    return None


def _rows(path: Path) -> Format | None:
    lines = []
    for number, line in itertools.islice(text.filled_lines(path), _SNIFFED_LINES):
        if region_tsv.is_oscar(line):
            return Format("an Oscar or VinVL TSV", region_tsv.read_oscar, bulky=_holds_features(line))
        if region_tsv.is_bottom_up(line[:2000]) and not re.search(r"\w \w+ \w", line[-40:]):
            return Format("a bottom-up TSV", region_tsv.read_bottom_up, bulky=True)
        if tables.is_token_line(line):
            return Format("a Flickr token file", tables.read_tokens)
        lines.append((number, line[:10_000]))
    table = tables.find_table(lines)
    return Format("a table", functools.partial(tables.read_table, table)) if table else None


def _holds_features(line: str) -> bool:
    return bool(re.search(r'"features?"|^[^\t]*\t[0-9]', line))
