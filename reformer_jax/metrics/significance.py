"""Scores as sums over images, and how much of a score or of a difference the choice of images explains."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy import sparse, special

RESAMPLES = 1000
_AT_ONCE = 100


class Tally(NamedTuple):
    """A score as a function of counts that are summed over images, so that images can be weighted."""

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

    def __or__(self, other: "ScoreSheet") -> "ScoreSheet":
        per_image = self.per_image | other.per_image
        return ScoreSheet(self.corpus | other.corpus, per_image, self.tallies | other.tallies)


def sum_of_ratios(sums: Float[np.ndarray, "... counts"]) -> Float[np.ndarray, "..."]:
    """The first half of the counts are numerators, and the second half their denominators."""
    above, below = np.split(sums, 2, axis=-1)
    return (above / np.where(below > 0, below, 1)).sum(axis=-1)


def resampled(tally: Tally) -> Float[np.ndarray, " resamples"]:
    """The score under random weights for the images: Rubin's Bayesian bootstrap.

    Unlike drawing with replacement, it drops no image, and so no rare predicate from mR@K. The weights depend
    only on the number of images, so the results of two systems are paired and may be subtracted.
    """
    random, shape = np.random.default_rng(0), (_AT_ONCE, tally.counts.shape[0])
    sums = [random.exponential(size=shape) @ tally.counts for _ in range(RESAMPLES // _AT_ONCE)]
    return tally.score(np.concatenate(sums))


def interval(resamples: Float[np.ndarray, " resamples"]) -> tuple[float, float]:
    """The central 95%."""
    low, high = np.percentile(resamples, [2.5, 97.5])
    return float(low), float(high)


class PairedTest(NamedTuple):
    """A paired two-tailed t-test. `t` and `p` are None where too few images or no spread leave them open."""

    images: int
    mean_difference: float
    t: float | None
    p: float | None


def paired_t_test(first: Float[np.ndarray, " images"], second: Float[np.ndarray, " images"]) -> PairedTest:
    """Tests `first - second`, over the images on which neither is NaN."""
    differences = first - second
    differences = differences[~np.isnan(differences)]
    images = len(differences)
    mean = float(differences.sum() / max(images, 1))
    if images < 2:
        return PairedTest(images, mean, t=None, p=None)
    if np.ptp(differences) == 0:
        # Every image moves alike, so t is 0/0 or infinite, and JSON can hold neither.
        return PairedTest(images, mean, t=None if mean else 0.0, p=0.0 if mean else 1.0)
    t = float(mean / differences.std(ddof=1) * np.sqrt(images))
    return PairedTest(images, mean, t, p=float(2 * special.stdtr(images - 1, -abs(t))))
