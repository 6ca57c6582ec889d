"""Measuring time and memory."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np


def time_calls(call: Callable[[], Any], repeats: int, period: int = 1) -> dict[str, float]:
    """Seconds a call: the median, least and most over `repeats` rounds of `period` calls, after a first round.

    `call` returns once its work is done. What the first round took beyond the median is compiling.
    """
    rounds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        for _ in range(period):
            call()
        rounds.append((time.perf_counter() - start) / period)
    first, *rest = rounds
    median = float(np.median(rest))
    return {
        "seconds": median,
        "least": min(rest),
        "most": max(rest),
        "compile": max(first - median, 0) * period,
    }


def host_peak_bytes(usage: resource.struct_rusage | None = None) -> int:
    """Of this process, unless another's usage is given."""
    return (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
