"""Recognises each file by its content, and pairs it with its reader."""

import itertools
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from reformer_jax.errors import UserError
from reformer_jax.formats import photos, scene_file
from reformer_jax.formats.parsing import json_stream, records, text
from reformer_jax.formats.parsing.piece import CLASS_CODE, Context, PathLike, Piece
from reformer_jax.formats.readers import coco, folders, graphs, numpy_files, region_tsv, tables, voc, yolo
from reformer_jax.runtime.files import local_path
from reformer_jax.scene import Scene

Inputs = PathLike | Iterable[PathLike] | Iterable[Scene] | None
_Reader = Callable[[Any, Context], Iterator[Piece]]


class Format(NamedTuple):
    name: str
    read: _Reader
    by_role: Mapping[str, _Reader] = {}  # Reads something else, where only the sizes or captions are wanted.
    bulky: bool = False  # It holds features, so it is streamed rather than set aside where that is possible.
    sparse: bool = False  # An image that it does not mention has no boxes, rather than being missing.
    companion: bool = False  # It may come with the files of any role, which need it or ignore it.


class InputFile(NamedTuple):
    name: str
    format: Format
    data: Any

    def pieces(self, context: Context, role: str = "") -> Iterator[Piece]:
        return self.format.by_role.get(role, self.format.read)(self.data, context)


SCENE_FILE = Format("a scene file", scene_file.read_pieces)
COCO = Format("COCO or Karpathy JSON", coco.read, {"sizes": partial(coco.read, annotations=False)})
ID_LIST = Format("a list of images", tables.read_ids)
PIECES = Format("scenes", lambda pieces, _: iter(pieces))  # Made in memory.
_VISUAL_GENOME = Format("Visual Genome JSON", graphs.read_visual_genome)
_NAMES = Format("a list of names", lambda path, context: iter(()), companion=True)
_VOC, _YOLO = Format("Pascal VOC", voc.read), Format("YOLO's labels", yolo.read)
_VG150_KEYS = re.compile(r"idx_to_\w+|\w+_to_idx|(object|predicate|attribute)_count")
_SNIFFED_LINES = 20


def open_sources(inputs: Inputs) -> list[InputFile]:
    """A source for each path, or one for scenes in memory. Visual Genome's files make one together."""
    given: Any = [inputs] if isinstance(inputs, str | os.PathLike | Scene | dict) else inputs
    items = iter(() if given is None else given)
    first = list(itertools.islice(items, 1))
    if first and isinstance(first[0], Scene):
        numbered = enumerate(itertools.chain(first, items), 1)
        return [InputFile("the scenes", PIECES, (Piece.of(s, f"the scenes, item {n}") for n, s in numbered))]
    if first and not isinstance(first[0], str | os.PathLike):
        raise UserError(f"A {type(first[0]).__name__} is no input. Give paths, or `Scene`s.")
    formats = {path: recognise(path) for path in map(local_path, [*first, *items])}
    genome = [path for path, kind in formats.items() if kind is _VISUAL_GENOME]
    alone = [InputFile(str(path), kind, path) for path, kind in formats.items() if path not in genome]
    return [*alone, InputFile(" and ".join(map(str, genome)), _VISUAL_GENOME, genome)] if genome else alone


def recognise(path: Path) -> Format:
    """The format of a file or folder. Raises `UserError` if it has none that is read here."""
    with text.reading(path):
        if found := _folder(path) if path.is_dir() else _binary(path):
            return found
        if yolo.is_settings(path):
            return _YOLO
        if voc.is_in(path):
            return _VOC
    if not (start := text.start(path)):
        raise UserError(f"{path} is empty. Write or download it again.")
    if found := {"[": _json_list, "{": _json_object}.get(start[0], _rows)(path):
        return found
    raise UserError(
        f"{path}, line 1: {start[:60]!r} starts no format that is read here; docs/formats.md lists them. "
        "A table's header, or JSON's keys, must name such fields as image,caption or image,width,height."
    )


def _folder(path: Path) -> Format:
    if first := next(numpy_files.files_in(path), None):
        return Format("a folder of NumPy files", numpy_files.read, bulky=first.suffix.lower() == ".npz")
    if (path / "reformer_jax.json").exists():
        raise UserError(f"{path} is a packed data set. Name the files that it was packed from.")
    read = partial(folders.read, lambda file, context: recognise(file).read(file, context))
    if entities := voc.entities_folder(path):
        return Format("Flickr30k Entities", partial(voc.read_entities, entities))
    by_role: dict[str, _Reader] = {"captions": read, "sizes": folders.read_sizes}
    if boxes := _VOC if voc.is_in(path) else _YOLO if yolo.is_in(path) else None:
        has_photos = any(photos.PHOTO_SUFFIX.search(file.name) for file in photos.files_in(path))
        return boxes._replace(by_role=by_role) if has_photos else boxes
    return Format("a folder without NumPy files, VOC's XML or YOLO's labels", read, by_role)


def _binary(path: Path) -> Format | None:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and inputs are read twice. Save it to a file.")
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic == text.ZIP_MAGIC:
        with zipfile.ZipFile(path) as archive:
            if all(name.endswith(".npy") and "/" not in name for name in archive.namelist()):
                return Format("NumPy features", numpy_files.read, bulky=True)
    if magic == b"\x89HDF":
        from reformer_jax.formats.readers import hdf5

        meshed_memory = Format("Meshed-Memory HDF5", hdf5.read_meshed_memory, bulky=True)
        return Format("VG150", hdf5.read_vg150) if hdf5.is_vg150(path) else meshed_memory
    if magic == b"PAR1":
        return Format("a Parquet table", tables.read_parquet)
    return Format("a NumPy array", numpy_files.read) if magic == b"\x93NUM" else None


def _json_object(path: Path) -> Format | None:
    if re.match(r'\{\s*"id".*"boxes"', text.start(path)):  # Even if this line is broken.
        return SCENE_FILE
    fields: dict[str, Any] = {}
    members = json_stream.items(path, lists=(*coco.LISTS, "data", *records.SPLITS), whole=False)
    for key, value, _ in itertools.islice(members, 1000):
        if found := _json_member(key, value):
            return found
        fields[key.strip().lower()] = value
    # A scene has `id`, and so may a line of captions, beside a file name or without a size.
    keys, columns = fields.keys(), records.columns(*fields)
    is_scene = keys & {"boxes", "features", "truth", "relations"} or keys >= {"width", "captions"}
    is_record = columns.usable and (columns.has_text or len(columns.images) > 1 or "id" not in keys)
    if is_record and not ("id" in keys and is_scene):
        return Format("JSON Lines of captions or sizes", tables.read_lines)
    if keys & {"id", "width", "boxes"}:
        return SCENE_FILE
    is_mapping = any(fields.values()) and not columns.images
    return Format("JSON keyed by image", tables.read_mapping) if is_mapping else None


def _json_member(key: str, value: Any) -> Format | None:
    """The format that one member of the outermost object gives away."""
    match key, value:
        case _, dict() if key in coco.LISTS:
            return COCO
        case "data", {"annotations": _, "relations": _}:
            return Format("OpenPSG", graphs.read_psg)
        case _, dict() if key in ("data", *records.SPLITS):
            return Format("a JSON list", tables.read_list)
        case ("rel_categories", str()) | ("train" | "val" | "test", (str(), list())):
            return Format("RelTR's relations", coco.read_reltr)
        case _, {"objects": dict()}:
            return Format("GQA", graphs.read_gqa)
        case _, [{"predicate": _}, *_]:
            return Format("VRD", graphs.read_vrd)
    return _NAMES if _VG150_KEYS.fullmatch(key) else None


def _json_list(path: Path) -> Format | None:
    if not (first := list(itertools.islice(json_stream.items(path), 1))):
        return Format("an empty list", coco.read, sparse=True, companion=True)
    match first[0][1]:
        case str():
            return _NAMES
        case {"image_id": _, "bbox": _} as item if "caption" not in item:
            return Format("COCO results", coco.read, sparse=True)
        case {"id": _, "boxes": _}:
            raise UserError(f"{path}, line 1: scenes are in a JSON list. Write one a line, without brackets.")
        case {"objects": _} | {"relationships": _} as item if not records.columns(*item).captions:
            return _VISUAL_GENOME
        case dict() as item if (columns := records.columns(*item)).usable:
            return Format("a JSON list", tables.read_list, companion=not columns.has_text)
    return None


def _rows(path: Path) -> Format | None:
    lines = []
    for number, line in itertools.islice(text.filled_lines(path), _SNIFFED_LINES):
        if region_tsv.OSCAR_ROW.match(line):
            has_features = re.search(r'"features?"|^[^\t]*\t[0-9]', line)
            return Format("an Oscar or VinVL TSV", region_tsv.read_oscar, bulky=bool(has_features))
        if region_tsv.BOTTOM_UP_ROW.match(line) and not re.search(r"\w \w+ \w", line[-40:]):
            return Format("a bottom-up TSV", region_tsv.read_bottom_up, bulky=True)
        if tables.TOKEN_LINE.match(line):
            return Format("a Flickr token file", partial(tables.read_tokens, tables.TOKEN_LINE))
        if CLASS_CODE.match(line):
            return _NAMES
        lines.append((number, line[:10_000]))
    if table := tables.find_table(lines):
        if tables.has_class_codes(table.header):
            return Format("Open Images' CSV", partial(graphs.read_open_images, table))
        return Format("a table", partial(tables.read_table, table))
    spaced = lines and all(tables.SPACED_LINE.match(line) for _, line in lines[len(lines) // 2 :])
    return Format("a list of captions", partial(tables.read_tokens, tables.SPACED_LINE)) if spaced else None
