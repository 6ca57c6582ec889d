"""Working ahead, so that the devices never wait for the host."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

_Key = TypeVar("_Key")
_Item = TypeVar("_Item")
_MOST_READERS = 16  # Each holds a batch on the devices.


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetch(
    make: Callable[[_Key], _Item], keys: Sequence[_Key], from_bucket: bool = False
) -> Generator[_Item, None, None]:
    """`make(key)` for each key in order, computed ahead by a thread for each core.

    A bucket answers slowly, but answers many requests at once, so it gets all threads on any host.
    """
    import grain  # Slow to import, and describing a photograph does without.

    if not keys:
        return
    threads = _MOST_READERS if from_bucket else min(cores(), _MOST_READERS)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads + 2)
    iterator = iter(grain.MapDataset.source(keys).map(make).to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()


def one_behind(started: Iterable[_Item]) -> Iterator[_Item]:
    """Each item once the next has been started, so the devices work on that while the host reads this."""
    waiting: list[_Item] = []
    try:
        for item in started:
            yield from waiting
            waiting = [item]
    except Exception:  # The item that has started is not lost with the next.
        yield from waiting
        raise
    yield from waiting
