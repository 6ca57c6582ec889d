"""The checks that the scorers make of the lists that they are called with."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from reformer_jax.errors import UserError


def as_list(name: str, values: Iterable[Any]) -> list[Any]:
    """Refuses a string, which would be read letter by letter."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise UserError(f"{name} is {values!r:.80}. Give a list, even of one item.")
    return list(values)


def check_items(name: str, values: Iterable[Any], kind: type | Callable[[Any], bool], remedy: str) -> None:
    """`kind` is the type of each item, or a test of it."""
    for place, value in enumerate(values):
        if not (isinstance(value, kind) if isinstance(kind, type) else kind(value)):
            raise UserError(f"{name}[{place}] is {value!r:.80}. {remedy}")


def is_strings(values: object) -> bool:
    return isinstance(values, list | tuple | np.ndarray) and all(isinstance(value, str) for value in values)


def paired_lists(**arguments: Iterable[Any]) -> list[list[Any]]:
    """The arguments as lists, each with an item for every image."""
    for name, values in arguments.items():
        if isinstance(values, Mapping | Set):
            raise UserError(f"{name} is a {type(values).__name__}. Give a list, in the order of the images.")
    lists = {name: as_list(name, values) for name, values in arguments.items()}
    if len(set(map(len, lists.values()))) > 1:
        counts = " but ".join(f"{len(values)} {name}" for name, values in lists.items())
        raise UserError(f"There are {counts}. Give one item of each for every image, in the same order.")
    return list(lists.values())
