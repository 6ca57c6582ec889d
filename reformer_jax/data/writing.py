"""Streams scenes into a packed data set."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

from reformer_jax.data import example, layout
from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.report import Report
from reformer_jax.runtime import outputs
from reformer_jax.scene import Scene

_USUAL_ORDER = {"train": 0, "val": 1, "test": 2}


def write_dataset(folder: epath.PathLike, scenes: Iterable[Scene]) -> None:
    """Writes each scene to the split that it names, or to "train". Features become float16.

    A data set already in `folder` is replaced once the new one is whole.
    """
    write_placed(folder, ((str(folder), scene) for scene in scenes), Report())


def write_placed(folder: epath.PathLike, placed: Iterable[tuple[str, Scene]], report: Report) -> None:
    """The same for scenes that follow their place in the input. `report` gets the bad ones, and is saved."""
    features, writers = _FeatureKind(), dict[str, _SplitWriter]()
    with outputs.replacing(folder, "data") as stage, contextlib.ExitStack() as open_files:
        for scene in _all_storable(placed, features, report):
            split = scene.split or "train"
            if split not in writers:
                writers[split] = _SplitWriter(stage, split)
                open_files.callback(writers[split].abandon)
            writers[split].add(scene)
        if not writers:
            raise UserError(" ".join([f"There are no images to write to {folder}.", *report.summary()]))
        names = sorted(writers, key=lambda name: (_USUAL_ORDER.get(name, 3), name))
        _finish(stage, [writers[name] for name in names], features, report)


class _FeatureKind:
    """The width and source of the first features seen, which all others must share."""

    def __init__(self) -> None:
        self.dim = 0
        self.source: str | None = None

    def admit(self, scene: Scene) -> None:
        if scene.features is None:
            return
        dim = scene.features.shape[1] if len(scene.features) else self.dim or scene.features.shape[1]
        if self.dim and dim != self.dim:
            raise UserError(
                f"its features are {dim} wide, and those before it {self.dim}. "
                "The row is cut off, or comes from another extractor."
            )
        if len(scene.features) and not dim:
            raise UserError("its features are empty rows. Leave them out.")
        if self.source and scene.feature_source and scene.feature_source != self.source:
            raise UserError(
                f"its features come from {scene.feature_source!r}, and those before it from {self.source!r}. "
                "Pack each apart or, if they are one extractor's, name it with --feature-source."
            )
        self.dim, self.source = dim, self.source or scene.feature_source


def _all_storable(
    placed: Iterable[tuple[str, Scene]], features: _FeatureKind, report: Report
) -> Iterator[Scene]:
    for place, scene in placed:
        with report.guard(place, scene.id):
            yield _storable(scene, features)


def _storable(scene: Scene, features: _FeatureKind) -> Scene:
    """The scene as it will be read back. Raises `UserError` if it cannot be stored beside earlier ones."""
    if scene.split is not None:
        check_split_name(scene.split)
    names = [*(scene.labels or ()), *(edge.predicate for edge in scene.relations or ())]
    if re.search("[\ud800-\udfff]", "".join([str(scene.id), scene.caption or "", *scene.captions, *names])):
        raise UserError("its text holds half of a Unicode character. Mend or remove it.")
    changes: dict[str, object] = {}
    if scene.features is not None and scene.features.dtype != np.float16:
        if (sizes := np.abs(scene.features)).max(initial=0) >= 65520:  # The least that rounds to infinity.
            raise UserError(
                f"box {sizes.max(axis=1).argmax()} has a feature of size {sizes.max():.6g}, and float16 ends at "
                "65504. Scale the features down."
            )
        changes["features"] = scene.features.astype(np.float16)
    if scene.truth is not None and (truth := _storable(scene.truth, features)) is not scene.truth:
        changes["truth"] = truth
    features.admit(scene)
    return scene.replace(**changes) if changes else scene


def check_split_name(name: str) -> None:
    """Refuses a name that TFDS could not open."""
    if not re.fullmatch(r"\w{1,64}", name, re.ASCII) or name == "all":
        raise UserError(f"{name!r} cannot name a split. Use letters, digits and _, and not 'all'.")


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """ArrayRecord reports a full disk as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(str(error)) from error


class _SplitWriter:
    def __init__(self, stage: Path, name: str) -> None:
        self.name = name
        self.length = 0
        self.digest = hashlib.sha256(name.encode())
        self._stage = stage
        self._counts = bytearray()
        # Features hardly compress, and a group of one record is what makes random access quick.
        with _as_os_errors():
            self._records = ArrayRecordWriter(str(stage / f"{name}.records"), "group_size:1,uncompressed")
            self._annotations = ArrayRecordWriter(str(stage / f"{name}.index"), "group_size:1024,zstd:1")

    def add(self, scene: Scene) -> None:
        record = example.encode(scene)
        has_features = scene.features is not None or scene.annotated.features is not None
        with _as_os_errors():
            self._records.write(record)
            self._annotations.write(example.encode(scene, with_features=False) if has_features else record)
        self.digest.update(record)
        self.length += 1
        counts = len(scene.boxes), len(scene.annotated.boxes), len(scene.captions)
        optional = scene.annotated.relations, scene.truth, scene.labels, scene.features
        self._counts += np.array((*counts, *(part is not None for part in optional)), layout.COUNTS).tobytes()

    def finish(self, fingerprint: str) -> int:
        """Gives the files their final names, and returns the size of the records."""
        with _as_os_errors():
            self._records.close()
            self._annotations.close()
        records, annotations, counts = (
            self._stage / pattern.format(fingerprint, self.name)
            for pattern in (layout.RECORDS_FILE, layout.ANNOTATIONS_FILE, layout.COUNTS_FILE)
        )
        np.save(counts, np.frombuffer(self._counts, layout.COUNTS))
        (self._stage / f"{self.name}.index").rename(annotations)
        return (self._stage / f"{self.name}.records").rename(records).stat().st_size

    def abandon(self) -> None:
        for writer in (self._records, self._annotations):
            with contextlib.suppress(RuntimeError):
                writer.close()


def _finish(stage: Path, writers: list[_SplitWriter], features: _FeatureKind, report: Report) -> None:
    import tensorflow_datasets as tfds

    fingerprint = hashlib.sha256(b"".join(writer.digest.digest() for writer in writers)).hexdigest()
    splits = [
        tfds.core.SplitInfo(writer.name, [writer.length], num_bytes=writer.finish(fingerprint))
        for writer in writers
    ]
    tfds.folder_dataset.write_metadata(
        data_dir=stage,
        features=example.tfds_features(features.dim),
        split_infos=splits,
        version=f"{layout.FORMAT_VERSION}.0.0",
        check_data=False,
        description="Image regions with captions and scene graphs, packed by reformer-jax.",
    )
    if report.counts:
        with open(stage / layout.NOTES, "w", encoding="utf-8") as file:
            file.writelines(report.lines())
    manifest = {
        "format_version": layout.FORMAT_VERSION,
        "fingerprint": fingerprint,
        "splits": {writer.name: writer.length for writer in writers},
        "feature_dim": features.dim,
        "feature_source": features.source,
        "notes": report.summary(),
    }
    (stage / layout.MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
