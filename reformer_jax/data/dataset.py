"""Packed data sets: TFDS ArrayRecord folders of `Scene`s, read without TFDS. `layout` lists their files."""

import copy
import functools
import io
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader
from etils import epath
from jaxtyping import Bool, Int

from reformer_jax.data import example, layout
from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file
from reformer_jax.runtime import files
from reformer_jax.scene import Scene, split_name

_REMEDY = "Copy the whole folder again, or pack it again."


class Dataset:
    """A folder that `pack` wrote. Opening it reads one small file.

    Its `fingerprint` is a hash of the content, and its `feature_dim` is 0 if it has no features.
    """

    def __init__(self, folder: epath.PathLike) -> None:
        self.path = files.as_path(folder)
        if not layout.is_packed(self.path):
            problem = "is not a packed data set" if files.exists(self.path) else "does not exist"
            raise UserError(f"{self.path} {problem}. Name a folder that `reformer-jax pack OUT ...` wrote.")
        manifest = files.read_json(self.path / layout.MANIFEST, _REMEDY)
        files.check_version(self.path, manifest, layout.FORMAT_VERSION)
        with files.expecting_whole(self.path / layout.MANIFEST, _REMEDY, ValueError, KeyError, TypeError):
            self._lengths: dict[str, int] = dict(manifest["splits"])
            self.fingerprint: str = manifest["fingerprint"]
            self.feature_dim: int = manifest["feature_dim"]
            self.feature_source: str | None = manifest["feature_source"]
            self.notes: tuple[str, ...] = tuple(manifest["notes"])
        self.splits = tuple(self._lengths)

    def split(self, name: str) -> "Split":
        """One of `splits`. Packing turns "dev" into "val", so that spelling finds it too."""
        name = name if name in self.splits or split_name(name) not in self.splits else split_name(name)
        if name not in self.splits:
            raise UserError(
                f"{self.path} has no split {name!r}, only {', '.join(self.splits)}. "
                f"Name one of those, or pack it again with --split {name}=LIST."
            )
        return Split(self, name, self._lengths[name])

    def without_features(self) -> "Dataset":
        """The same folder, read as if it had none."""
        view = copy.copy(self)
        view.feature_dim, view.feature_source = 0, None
        return view

    def __repr__(self) -> str:
        return f"Dataset({os.fspath(self.path)!r})"


class Split:
    """The scenes of one split, in the order they were written. A Grain source: picklable and thread-safe.

    The per-image arrays and `annotations` come from the index, and read no features.
    """

    def __init__(self, dataset: Dataset, name: str, length: int) -> None:
        self.dataset = dataset
        self.name = name
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: SupportsIndex) -> Scene:
        return self.read([index])[0]

    def read(self, indices: Iterable[SupportsIndex], regions_only: bool = False) -> list[Scene]:
        """The scenes at `indices`, in that order. `regions_only` is quicker, and leaves out captions and graphs."""
        every = range(self._length)
        return self._decode(self._records, [every[operator.index(index)] for index in indices], regions_only)

    def __iter__(self) -> Iterator[Scene]:
        return self._stream(self._records, step=16)

    def annotations(self) -> Iterator[Scene]:
        """Every scene in order, without its features."""
        return self._stream(self._open(layout.ANNOTATIONS_FILE), step=1024)

    @property
    def region_counts(self) -> Int[np.ndarray, " images"]:
        return self._counts["regions"]

    @property
    def true_region_counts(self) -> Int[np.ndarray, " images"]:
        """The boxes of each `scene.annotated`."""
        return self._counts["true_regions"]

    @property
    def caption_counts(self) -> Int[np.ndarray, " images"]:
        return self._counts["captions"]

    @property
    def has_graph(self) -> Bool[np.ndarray, " images"]:
        """Whether `scene.annotated` has known relations, even if there are none."""
        return self._counts["graph"]

    @property
    def has_truth(self) -> Bool[np.ndarray, " images"]:
        return self._counts["truth"]

    @property
    def has_labels(self) -> Bool[np.ndarray, " images"]:
        return self._counts["labels"]

    @property
    def has_features(self) -> Bool[np.ndarray, " images"]:
        return self._counts["features"] & (self.dataset.feature_dim > 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Split, (self.dataset, self.name, self._length)

    def __repr__(self) -> str:
        return f"Split({self.dataset.fingerprint}, {self.name!r})"

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        path = self.dataset.path / layout.COUNTS_FILE.format(self.dataset.fingerprint, self.name)
        with files.expecting_whole(path, _REMEDY, ValueError, EOFError):
            return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)

    @functools.cached_property
    def _records(self) -> ArrayRecordReader:
        return self._open(layout.RECORDS_FILE)

    def _open(self, pattern: str) -> ArrayRecordReader:
        path = self.dataset.path / pattern.format(self.dataset.fingerprint, self.name)
        with files.expecting_whole(path, _REMEDY, RuntimeError):
            options = "readahead_buffer_size:0,max_parallelism:0"
            reader = ArrayRecordReader(os.fspath(path), options, file_reader_buffer_size=2**15)
            # It tells why only on closing, and in a bucket not whether the file is there.
            if not reader.ok():
                path.stat()
                reader.close()
            if reader.num_records() != self._length:
                raise RuntimeError(f"it has {reader.num_records()} of {self._length} records")
        return reader

    def _stream(self, reader: ArrayRecordReader, step: int) -> Iterator[Scene]:
        for start in range(0, self._length, step):
            yield from self._decode(reader, list(range(start, min(start + step, self._length))))

    def _decode(
        self, reader: ArrayRecordReader, indices: list[int], regions_only: bool = False
    ) -> list[Scene]:
        with files.expecting_whole(f"{self.dataset.path} (split {self.name})", _REMEDY, RuntimeError):
            records = reader.read(indices) if indices else []
        return [example.decode(record, self.dataset.feature_dim, regions_only) for record in records]


def read_scenes(path: epath.PathLike, split: str | None = None) -> Iterator[Scene]:
    """The scenes of a scene file, or of a folder that `pack` wrote, in order and with their features.

    A folder's scenes all have their `split` set. Naming a split that is not there raises `UserError`.
    """
    path = files.as_path(path)
    if files.in_bucket(path) or os.path.isdir(path):
        return _packed(Dataset(path), split)
    return scene_file.read_scenes(path) if split is None else _split_of_file(path, split)


def _packed(dataset: Dataset, name: str | None) -> Iterator[Scene]:
    for split in map(dataset.split, dataset.splits if name is None else [name]):
        yield from (scene if scene.split else scene.replace(split=split.name) for scene in split)


def _split_of_file(path: epath.Path, name: str) -> Iterator[Scene]:
    seen = set()
    for scene in scene_file.read_scenes(path):
        if scene.split:
            seen.add(found := split_name(scene.split))
            if found == split_name(name):
                yield scene
    if split_name(name) not in seen:
        others = f"only {', '.join(sorted(seen))}. Name one of those" if seen else "nor any other. Name none"
        raise UserError(f"{path} has no split {name!r}, {others}.")
