"""From a detector's guesses to an image's regions, and a feature for each. Boxes here are fractions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from reformer_jax.boxes import areas
from reformer_jax.detector.classes import BACKDROPS

Boxes = Float[np.ndarray, "regions 4"]
Features = Float[np.ndarray, "regions channels"]
FeatureMap = Float[np.ndarray, "y x channels"]

MIN_REGIONS, MAX_REGIONS = 10, 50

_CONFIDENT = 0.5
# DETR was trained on larger inputs. Most of its middling guesses at a box of a cell or two are wrong.
_SMALL_AREA, _CONFIDENT_IF_SMALL = 0.01, 0.9
_DUPLICATE_OVERLAP = 0.7
_DOUBTFUL_OVERLAP = 0.5

# Without doubtful boxes to fill up with: the least score, and the most boxes kept.
FLOOR, _BACKDROP_FLOOR = 0.7, 0.45
_MOST_OF_A_CLASS, _MOST_OF_A_DETECTOR = 6, 13
_SAME_THING, _INSIDE, _SAME_PLACE = 0.55, 0.85, 0.8


class Guesses(NamedTuple):
    boxes: Float[np.ndarray, "guesses 4"]
    labels: Shaped[np.ndarray, " guesses"]
    scores: Float[np.ndarray, " guesses"]

    def take(self, indices: Sequence[int] | np.ndarray) -> "Guesses":
        return Guesses(*(field[np.asarray(indices, int)] for field in self))

    def confident(self) -> "Guesses":
        """Those that reach `FLOOR`, best first."""
        ranking = np.argsort(-self.scores, kind="stable")
        return self.take(ranking[self.scores[ranking] >= FLOOR])


def without_nested(guesses: Guesses) -> Guesses:
    """OWL-ViT also boxes parts of a thing, and groups of things, under the thing's own name."""
    found = guesses.confident()
    sizes = areas(found.boxes)
    nested = _intersections(found.boxes) > _INSIDE * np.minimum.outer(sizes, sizes)
    return found.take(np.flatnonzero(~np.tril(nested & (found.labels[:, None] == found.labels), -1).any(1)))


def distinct_detections(by_detector: Sequence[Guesses]) -> Guesses:
    """The confident guesses, one for each thing. An earlier detector's outrank a later one's."""
    confident = [guesses.confident() for guesses in by_detector]
    found = Guesses(*map(np.concatenate, zip(*confident, strict=True)))
    detectors = np.repeat(np.arange(len(confident)), [len(guesses.scores) for guesses in confident])
    overlaps, alike = _overlaps(found.boxes), found.labels[:, None] == found.labels
    doubles = (overlaps > _SAME_PLACE) | (alike & (overlaps > _SAME_THING))
    chosen: list[int] = []
    for guess, detector in enumerate(detectors):
        if (
            not doubles[guess, chosen].any()
            and alike[guess, chosen].sum() < _MOST_OF_A_CLASS
            and (detectors[chosen] == detector).sum() < _MOST_OF_A_DETECTOR
        ):
            chosen.append(guess)
    return found.take(chosen)


def with_backdrop(found: Guesses, guesses: Guesses) -> Guesses:
    """Things of one kind make no graph, so they get the best guess at what lies around them."""
    if len(set(found.labels)) != 1:
        return found
    count = len(found.boxes)
    is_elsewhere = _overlaps(np.vstack([found.boxes, guesses.boxes]))[:count, count:].max(0) <= _SAME_PLACE
    is_other = np.isin(guesses.labels, BACKDROPS) & (guesses.labels != found.labels[0]) & is_elsewhere
    if (scores := np.where(is_other, guesses.scores, 0)).max() < _BACKDROP_FLOOR:
        return found
    return Guesses(*map(np.concatenate, zip(found, guesses.take([int(scores.argmax())]), strict=True)))


def choose_detections(boxes: Boxes, classes: np.ndarray, scores: np.ndarray) -> Int[np.ndarray, " chosen"]:
    """Every distinct confident detection, then doubtful ones of new places if too few; best first.

    One region is left free for the whole image.
    """
    least, most = MIN_REGIONS - 1, MAX_REGIONS - 1
    overlaps = _overlaps(boxes)
    duplicates = (overlaps > _DUPLICATE_OVERLAP) & (classes[:, None] == classes)
    small = areas(boxes) < _SMALL_AREA
    confident = scores >= np.where(small, _CONFIDENT_IF_SMALL, _CONFIDENT)
    ranking = np.argsort(-scores, kind="stable")
    chosen: list[int] = []
    for query in ranking[confident[ranking]]:
        if len(chosen) < most and not duplicates[query, chosen].any():
            chosen.append(query)
    for query in ranking[~confident[ranking]]:
        if len(chosen) < least and not (overlaps[query, chosen] > _DOUBTFUL_OVERLAP).any():
            chosen.append(query)
    # On a blank picture all the guesses may be one box.
    chosen += [query for query in ranking if query not in chosen][: max(least - len(chosen), 0)]
    return ranking[np.isin(ranking, chosen)]


def pool_features(feature_map: FeatureMap, boxes: Boxes) -> Features:
    """Each channel's root mean square over each box, scaled so that a feature's own is 1.

    Squaring keeps what fills only part of a box, such as a shirt's colour, better than a mean does.
    """
    energy = _box_means(feature_map**2, boxes)
    return np.sqrt(energy / (energy.mean(axis=1, keepdims=True) + 1e-12))


def pool_tokens(patches: FeatureMap, class_token: Float[np.ndarray, " channels"], boxes: Boxes) -> Features:
    """The mean of a vision transformer's tokens over each box, then its summary of the whole image."""
    means = _box_means(patches, boxes)
    return np.hstack([means, np.broadcast_to(class_token, means.shape)])


def _box_means(feature_map: FeatureMap, boxes: Boxes) -> Features:
    rows, columns, channels = feature_map.shape
    return cell_shares(boxes, rows, columns) @ feature_map.reshape(-1, channels)


def cell_shares(boxes: Boxes, rows: int, columns: int) -> Float[np.ndarray, "regions cells"]:
    """A cell counts by the area that it shares with the box, so a feature changes smoothly with its box."""
    shares = _shares(boxes[:, 1::2], rows)[:, :, None] * _shares(boxes[:, 0::2], columns)[:, None, :]
    return shares.reshape(-1, rows * columns).astype(np.float32)


def _shares(spans: Float[np.ndarray, "regions 2"], cells: int) -> Float[np.ndarray, "regions cells"]:
    """How much of each span lies in each cell. One that is empty or outside takes the nearest cell."""
    sliver = 1e-3
    starts = np.clip(spans[:, :1].astype(np.float64) * cells, 0, cells - sliver)
    ends = np.clip(spans[:, 1:].astype(np.float64) * cells, starts + sliver, cells)
    return np.diff(np.clip(np.arange(cells + 1), starts, ends), axis=1) / (ends - starts)


def _overlaps(boxes: Boxes) -> Float[np.ndarray, "regions regions"]:
    """Intersection over union."""
    shared, sizes = _intersections(boxes), areas(boxes)
    return shared / (sizes[:, None] + sizes - shared + 1e-12)


def _intersections(boxes: Boxes) -> Float[np.ndarray, "regions regions"]:
    starts, ends = boxes[:, :2], boxes[:, 2:]
    return (np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)).clip(0).prod(axis=-1)
