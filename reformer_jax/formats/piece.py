"""`Piece`: what one file says about one image. Readers yield these, and `join` makes `Scene`s of them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats import arrays
from reformer_jax.scene import Scene


@dataclasses.dataclass
class Piece:
    """Any part of a `Scene`, with the same field names.

    Attributes:
        place: The file and line, for messages.
        size: Width and height.
        relative: Whether `boxes` are fractions of the image rather than pixels.
        features_file: An `.npy` that becomes `features` at the last moment.
        file_name: Of the photograph, where a format has that beside the id.
    """

    id: str | int
    place: str
    size: tuple[float, float] | None = None
    boxes: Float[np.ndarray, "regions 4"] | None = None
    relative: bool = False
    labels: Sequence[str] | None = None
    scores: Float[np.ndarray, " regions"] | None = None
    features: Float[np.ndarray, "regions feature"] | None = None
    features_file: Path | None = None
    feature_source: str | None = None
    captions: Sequence[str] = ()
    relations: Sequence[Any] | None = None
    truth: "Piece | None" = None
    split: str | None = None
    caption: str | None = None
    file_name: str | None = None

    @classmethod
    def of(cls, scene: Scene, place: str) -> "Piece":
        """All of a scene. One that says nothing of regions leaves them to other files."""
        fields = {name: value for name, value in vars(scene).items() if name not in ("width", "height")}
        fields["truth"] = scene.truth and cls.of(scene.truth, place)
        piece = cls(place=place, size=(scene.width, scene.height), **fields)
        if not len(scene.boxes) and all(
            fields[n] is None for n in ("labels", "features", "relations", "truth")
        ):
            piece.boxes = None
        return piece

    def checked(self) -> "Piece":
        """Puts the piece through `Scene`'s checks, so that a fault is named where it was read."""
        width, height = self.size or (1, 1)
        arrays.check_box_count(self.box_count)
        boxes = np.zeros((self.box_count, 4)) if self.boxes is None else self.boxes
        names = ("id", "labels", "scores", "features", "captions", "relations", "split")
        scene = Scene(
            width=width, height=height, boxes=boxes, **{name: getattr(self, name) for name in names}
        )
        vars(self).update({name: getattr(scene, name) for name in names})
        self.size = self.size and (scene.width, scene.height)
        self.boxes = None if self.boxes is None else scene.boxes
        return self

    @property
    def box_count(self) -> int:
        return next((len(part) for part in (self.boxes, self.labels, self.features) if part is not None), 0)

    @property
    def has_features(self) -> bool:
        return self.features is not None or self.features_file is not None

    @property
    def has_regions(self) -> bool:
        return self.boxes is not None or self.labels is not None or self.has_features


def number(value: Any, name: str) -> float:
    """A number that may have been written as text."""
    try:
        if not isinstance(value, bool):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise UserError(f"its {name} is {str(value)[:40]!r}. Give a plain number.")


def size_in(fields: Any, width: str = "width", height: str = "height") -> tuple[float, float] | None:
    """The image size in a mapping, if it has one."""
    if width not in fields and height not in fields:
        return None
    return number(fields[width], width), number(fields[height], height)
