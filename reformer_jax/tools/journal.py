"""A scene file that grows a line at a time, so that a stopped extraction can go on where it was."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reformer_jax.detector.bottom_up import ClassifiedScene
from reformer_jax.errors import UserError
from reformer_jax.formats.scene_file import scene_to_json
from reformer_jax.runtime import outputs
from reformer_jax.scene import Scene

_REMEDY = "Name another file with --out, or delete this one to start again"
_KEPT = ("id", "width", "height", "boxes", "labels", "scores", "feature_source")
_HEADS = ("class_scores", "attribute_scores", "refined_boxes")


class Journal:
    """`finished` has the boxes, labels and scores that earlier runs wrote, by id. Use `open_journal`."""

    def __init__(self, path: Path, feature_source: str) -> None:
        self.finished: dict[str | int, Scene] = {}
        self._path = path
        self._features = path.with_name(f"{path.name}.features")
        self._count = 0
        if path.exists():
            self._resume(feature_source)
        self._features.mkdir(exist_ok=True)
        path.touch()

    def append(self, scene: Scene, with_heads: bool = False) -> None:
        """Saves the arrays first, so that a whole line never names a file that is not whole."""
        line = scene_to_json(scene)
        for part, fields, suffix in ((scene, line, ""), (scene.truth, line.get("truth", {}), "-truth")):
            if part is not None and part.features is not None:
                fields["features"] = self._next_features(suffix)
                np.save(self._path.parent / fields["features"], part.features)
                if with_heads and isinstance(part, ClassifiedScene):
                    fields["class_scores"] = fields["features"].removesuffix(".npy") + ".npz"
                    heads = {name: getattr(part, name) for name in _HEADS}
                    np.savez(self._path.parent / fields["class_scores"], **heads)
        with self._path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(line) + "\n")
        self._count += 1

    def _next_features(self, suffix: str = "") -> str:
        return f"{self._features.name}/{self._count:06}{suffix}.npy"

    def _resume(self, feature_source: str) -> None:
        whole_bytes = 0
        with self._path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and (self._path.parent / self._next_features()).exists():
                    break  # The run was stopped while it wrote this line.
                self._take(line, feature_source)
                whole_bytes += len(line)
        os.truncate(self._path, whole_bytes)

    def _take(self, line: bytes, feature_source: str) -> None:
        place = f"{self._path}, line {self._count + 1}"
        try:
            fields = json.loads(line)
            source, features = fields["feature_source"], fields["features"]
            kind = ClassifiedScene if "class_scores" in fields else Scene
            scene = kind(**{key: fields.get(key) for key in _KEPT})
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{place} was not written by extract. {_REMEDY}.") from error
        if source != feature_source:
            raise UserError(
                f"{place} has features from {source!r}, and this run makes {feature_source!r}. {_REMEDY}."
            )
        if features != self._next_features() or not (self._path.parent / features).is_file():
            raise UserError(f"{place}: the file or its features were changed after extract ran. {_REMEDY}.")
        self.finished[scene.id] = scene
        self._count += 1


@contextlib.contextmanager
def open_journal(path: Path, feature_source: str) -> Iterator[Journal]:
    """Holds `path` against other runs, with a lock that ends with the process."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a file. Give --out a name such as scenes.jsonl.")
        outputs.refuse_precious(path)
        with outputs.claimed(path.resolve() if path.is_symlink() else path):
            yield Journal(path, feature_source)
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror or error}. Make room and run again, or name another."
        ) from error
