"""Whether one system's scores differ from another's by more than the choice of images explains."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special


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
