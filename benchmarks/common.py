"""What the benchmarks share: their size, their flags, and measuring time and memory."""

import argparse
import os
import resource
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reformer_jax.config_files import parse_value

# COCO with bottom-up features, as the peers are usually run.
IMAGES, CAPTIONS, REGIONS, FEATURE = 10, 5, 36, 2048
WORDS, MAX_WORDS, SHORTEST, LONGEST = 9488, 16, 8, 13


def parser(usage: str, *, with_settings: bool = False) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    made = argparse.ArgumentParser(description=usage, formatter_class=layout, allow_abbrev=False)
    if with_settings:
        made.add_argument(
            "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="config keys"
        )
    return made


def settings(args: argparse.Namespace) -> dict[str, Any]:
    return {key: parse_value(key, text) for key, _, text in (pair.partition("=") for pair in args.set)}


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
    median = statistics.median(rest)
    compiling = max(first - median, 0) * period
    return {"seconds": median, "least": min(rest), "most": max(rest), "compile": compiling}


def time_process(command: list[str], folder: Path | None = None) -> tuple[float, int]:
    """Its seconds and its peak memory, which counts what this process holds when it starts."""
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{shlex.join(command[:4])} ... failed with status {os.waitstatus_to_exitcode(status)}.")
    return time.perf_counter() - start, host_peak_bytes(usage)


def a_second(count: int, unit: str, times: dict[str, float]) -> str:
    median, least, most = (f"{count / times[key]:,.0f}" for key in ("seconds", "most", "least"))
    return f"{median} {unit} a second ({least} to {most})"


def host_peak_bytes(usage: resource.struct_rusage | None = None) -> int:
    """Of this process, unless another's usage is given."""
    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
