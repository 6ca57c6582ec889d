"""Several packed data sets, read as one."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import SupportsIndex

import numpy as np
from jaxtyping import Bool, Int

from reformer_jax.data.dataset import Dataset, Split
from reformer_jax.errors import UserError
from reformer_jax.runtime.caches import digest
from reformer_jax.runtime.files import as_path
from reformer_jax.scene import Scene


def parse_mixture(text: str) -> list[tuple[str, float]]:
    """The folders and weights of "FOLDER[@WEIGHT],...". A folder whose own name reads so is just itself."""
    if not {",", "@"} & set(text) or as_path(text).exists():
        return [(text, 1.0)]
    parts = []
    for part in map(str.strip, text.split(",")):
        folder, at, weight = part.rpartition("@")
        if not at or "/" in weight or as_path(part).exists():
            folder, weight = part, "1"
        try:
            if not folder or not 0 < float(weight) < math.inf:
                raise ValueError
        except ValueError:
            raise UserError(
                f"{part!r} in {text!r} is no folder, and no FOLDER@WEIGHT with a weight above 0. "
                "Write it as in data/coco,data/mine@2.5."
            ) from None
        parts.append((folder, float(weight)))
    return parts


class Mixture(Dataset):
    """Its train split is that of every part, end to end. Any other split is the first part's that has it.

    Parts may lack features. Those that have them must share an extractor.
    """

    def __init__(self, parts: Sequence[Dataset]) -> None:
        self.parts = parts
        featured = [part for part in parts if part.feature_dim] or parts
        self.path, self.notes = featured[0].path, ()
        self.feature_dim = featured[0].feature_dim
        self.feature_source = next((part.feature_source for part in featured if part.feature_source), None)
        self.fingerprint = digest([part.fingerprint for part in parts])
        self.splits = tuple(dict.fromkeys(name for part in parts for name in part.splits))

    def split(self, name: str) -> Split:
        if name == "train":
            return Joined(self, [part.split(name) for part in self.parts])
        return next((part for part in self.parts if name in part.splits), self.parts[0]).split(name)


class Joined(Split):
    def __init__(self, dataset: Mixture, parts: Sequence[Split]) -> None:
        super().__init__(dataset, "train", sum(map(len, parts)))
        self._parts = parts
        self._starts: Int[np.ndarray, " parts"] = np.cumsum([0, *map(len, parts[:-1])])

    def read(self, indices: Iterable[SupportsIndex], regions_only: bool = False) -> list[Scene]:
        images = np.array([range(len(self))[index] for index in indices], np.int64)
        owners = np.searchsorted(self._starts, images, side="right") - 1
        scenes = [
            iter(part.read(images[owners == number] - self._starts[number], regions_only))
            for number, part in enumerate(self._parts)
        ]
        return [next(scenes[owner]) for owner in owners]

    def __iter__(self) -> Iterator[Scene]:
        return itertools.chain.from_iterable(self._parts)

    def annotations(self) -> Iterator[Scene]:
        return itertools.chain.from_iterable(part.annotations() for part in self._parts)

    @property
    def has_features(self) -> Bool[np.ndarray, " images"]:
        return np.concatenate([part.has_features for part in self._parts])

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        return np.concatenate([part._counts for part in self._parts])
