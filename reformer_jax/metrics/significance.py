"""Scores as sums over images, and how much of a score or of a difference the choice of images explains."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy import sparse, special

_AT_ONCE = 1000  # Images.
_ROUNDING = 1e-9
_UNMATCHED_BLEU = 0.02  # The most that BLEU-4 gives without a matching 4-gram.


class Tally(NamedTuple):
    """A score as a function of counts that are summed over images, so that any can be left out."""

    counts: Float[np.ndarray, "images counts"] | sparse.csr_array
    score: Callable[[Float[np.ndarray, "... counts"]], Float[np.ndarray, "..."]]

    @classmethod
    def of_ratio(cls, above: Shaped[np.ndarray, " images"], below: Shaped[np.ndarray, " images"]) -> "Tally":
        """The sum of `above` over the sum of `below`, or 0."""
        return cls(np.column_stack([above, below]).astype(float), sum_of_ratios)

    @classmethod
    def of_mean(cls, values: Float[np.ndarray, " images"]) -> "Tally":
        """Over the images that are not NaN."""
        return cls.of_ratio(np.nan_to_num(values), ~np.isnan(values))


@dataclasses.dataclass(frozen=True)
class ScoreSheet:
    """Scores times 100, by metric. `|` joins two sheets of the same images.

    Attributes:
        corpus: What papers report. BLEU and METEOR pool counts, so theirs is not the mean over images.
        per_image: A value for each image, in the order given, or NaN where the metric does not apply.
        tallies: What confidence intervals are made from.
    """

    corpus: dict[str, float] = dataclasses.field(default_factory=dict)
    per_image: dict[str, Float[np.ndarray, " images"]] = dataclasses.field(default_factory=dict)
    tallies: dict[str, Tally] = dataclasses.field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, tallies: dict[str, Tally]) -> "ScoreSheet":
        corpus = {name: float(score(counts.sum(axis=0))) for name, (counts, score) in tallies.items()}
        return cls(corpus, {name: score(counts) for name, (counts, score) in tallies.items()}, tallies)

    def of_image(self, image: int) -> dict[str, float]:
        return {name: float(each[image]) for name, each in self.per_image.items() if np.isfinite(each[image])}

    def interval(self, metric: str) -> tuple[float, float] | None:
        """The 95% confidence interval, within the metric's range."""
        ends, highest = estimate(self.tallies[metric]).interval, 1000.0 if metric == "CIDEr-D" else 100.0
        return ends and (max(ends[0], 0.0), min(ends[1], max(highest, self.corpus[metric])))

    def minus(self, other: "ScoreSheet", metric: str) -> "Estimate":
        """A difference has no test if it does not show in two decimals, or if BLEU's small constants made it."""
        found = estimate(self.tallies[metric], minus=other.tallies[metric])
        ours, theirs = self.corpus[metric], other.corpus[metric]
        are_unmatched = metric.startswith("BLEU") and max(ours, theirs) < _UNMATCHED_BLEU
        is_hidden = are_unmatched or round(ours, 2) == round(theirs, 2)
        return found._replace(error=None) if found.value and is_hidden else found

    def __or__(self, other: "ScoreSheet") -> "ScoreSheet":
        per_image = self.per_image | other.per_image
        return ScoreSheet(self.corpus | other.corpus, per_image, self.tallies | other.tallies)


def sum_of_ratios(sums: Float[np.ndarray, "... counts"]) -> Float[np.ndarray, "..."]:
    """The first half of the counts are numerators, and the second half their denominators."""
    above, below = np.split(sums, 2, axis=-1)
    return (above / np.where(below > 0, below, 1)).sum(axis=-1)


class PairedTest(NamedTuple):
    """A paired two-tailed t-test. `t` and `p` are None where too few images or no spread leave them open."""

    images: int
    mean_difference: float
    t: float | None
    p: float | None


class Estimate(NamedTuple):
    """A score or a difference with its standard error, from which come both its interval and its test."""

    images: int
    value: float
    error: float | None

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.error is None:
            return None
        reach = self.error * float(special.stdtrit(self.images - 1, 0.975))
        return self.value - reach, self.value + reach

    @property
    def test(self) -> PairedTest:
        images, value, error = self
        if error is None:
            return PairedTest(images, value, t=None, p=None)
        if error == 0:  # Every image moves alike, so t is 0/0 or infinite, and JSON can hold neither.
            return PairedTest(images, value, t=None if value else 0.0, p=0.0 if value else 1.0)
        t = value / error
        return PairedTest(images, value, t, p=float(2 * special.stdtr(images - 1, -abs(t))))


def estimate(first: Tally, minus: Tally | None = None) -> Estimate:
    """The error comes from leaving out each image in turn: the jackknife. For a mean it is Student's exactly."""
    value, without_each, counted = np.zeros(()), np.zeros(()), np.zeros((), bool)
    for sign, (counts, score) in zip((1, -1), filter(None, (first, minus)), strict=False):
        total, starts = counts.sum(axis=0), range(0, counts.shape[0], _AT_ONCE)
        value = value + sign * score(total)
        parts = [score(total - counts[start : start + _AT_ONCE]) for start in starts]
        without_each = without_each + sign * np.hstack(parts)
        counted = counted | (abs(counts).sum(axis=1) > 0)
    images = int(counted.sum())
    error = _unless_tiny(np.sqrt(images - 1) * without_each[counted].std()) if images > 1 else None
    return Estimate(images, _unless_tiny(value), error)


def _unless_tiny(value: Float[np.ndarray, ""]) -> float:
    return float(value) if abs(value) > _ROUNDING else 0.0
