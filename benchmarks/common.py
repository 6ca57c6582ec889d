"""What the benchmarks share: their size, their flags, and measuring time and memory."""

import argparse
import contextlib
import multiprocessing
import os
import resource
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from reformer_jax.config_files import parse_value

# COCO with bottom-up features, as the peers are usually run.
IMAGES, CAPTIONS, REGIONS, FEATURE = 10, 5, 36, 2048
WORDS, MAX_WORDS, SHORTEST, LONGEST = 9488, 16, 8, 13
_side: "Side"  # In a process of `time_in_turns`.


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
    return _summary([_round(call, period) for _ in range(1 + repeats)], period)


class Side(NamedTuple):
    """One of those that `time_in_turns` compares. `facts` is asked after each round."""

    call: Callable[[], Any]
    period: int = 1
    facts: Callable[[], dict[str, Any]] = dict


def time_in_turns(makers: Sequence[Callable[[], Side]], repeats: int) -> list[dict[str, Any]]:
    """As `time_calls`, each side in a new process. Their rounds take turns, so a changing load meets them alike."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_new_process()) for _ in makers]
        for process, make in zip(processes, makers, strict=True):
            process.submit(_begin, make).result()
        rounds = [[process.submit(_take_turn).result() for process in processes] for _ in range(1 + repeats)]
    return [
        _summary([turn["round"] for turn in turns], turns[-1]["period"]) | turns[-1]
        for turns in zip(*rounds, strict=True)
    ]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with _new_process() as process:
        return process.submit(function, *arguments).result()


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _begin(make: Callable[[], Side]) -> None:
    global _side
    from reformer_jax.runtime.devices import keep_freed_memory

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The sides share a GPU.
    keep_freed_memory()  # As the commands do. PyTorch gains from it too.
    _side = make()


def _take_turn() -> dict[str, Any]:
    return {"round": _round(_side.call, _side.period), "period": _side.period, **_side.facts()}


def _round(call: Callable[[], Any], period: int) -> float:
    start = time.perf_counter()
    for _ in range(period):
        call()
    return (time.perf_counter() - start) / period


def _summary(rounds: list[float], period: int) -> dict[str, float]:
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
