"""JSON of any size, one item at a time, each with its place. ijson does the parsing."""

import itertools
import json
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import ijson

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import text
from reformer_jax.formats.parsing.report import Report

MAX_NESTING = 500  # Visual Genome has 6 levels.
_TOO_DEEP = f"the JSON is nested deeper than the limit of {MAX_NESTING}. Is this the right file?"
_NOT_FINITE = re.compile("NaN|-?Infinity")
_BEGUN = re.compile(r"((?<!Na)Na?|-|-?I[nfit]*)\Z")


def items(
    path: Path, report: Report | None = None, lists: Container[str] = (), *, whole: bool = True
) -> Iterator[tuple[str, Any, str]]:
    """The key, value and place of each member of the outermost object. An outermost list's key is "".

    A member named in `lists` is not loaded whole: its elements, or pairs of key and value, come under its key.
    Numbers with a point are `Decimal`s, which keeps integers of any length exact. Unless `whole`, the
    first object of JSON Lines will do.
    """
    line = length = depth = count = 0

    def fed() -> Iterator[bytes]:
        nonlocal line, length, depth
        for line, part in _strict(text.parts(path, report)):
            length += len(part)
            depth += part.count("[") + part.count("{") - part.count("]") - part.count("}")
            if length > text.MAX_LINE:
                raise text.too_long(f"{path}, line {line}: one JSON item")
            if depth > MAX_NESTING:
                raise UserError(f"{path}, line {line}: {_TOO_DEEP}")
            if part:
                yield part.encode()

    source, is_list = ijson.from_iter(fed()), text.start(path)[:1] == "["
    found = (("", x) for x in ijson.items(source, "item")) if is_list else _members(source, lists, whole)
    try:
        last = None
        for key, value in found:
            length, depth, count, last = 0, 0, count + 1 if key == last else 1, key
            detail = f", item {count}" if is_list else f", item {count} of {key}" if key in lists else ""
            yield key, value, f"{path}, line {line}{detail}"
    except (ijson.JSONError, UnicodeDecodeError, ArithmeticError) as error:
        problem = " ".join(str(error).split("(right here)")[0].split())
        remedy = "Mend it, or download it again."
        raise UserError(f"{path}, line {line}: the JSON is broken or cut off ({problem}). {remedy}") from None


def _strict(parts: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Python writes NaN and reads raw tabs, though JSON has neither. As null, NaN spoils only its own item."""
    quotes, held = 0, ""
    for line, new in parts:
        part = (held + new).replace("\\\\", "\\u005c").replace('\\"', "\\u0022")
        begun = new and _BEGUN.search(part, len(part) - 8)
        cut = begun.start() if begun else len(part.removesuffix("\\"))
        part, held = part[:cut], part[cut:]
        if "NaN" in part or "Infinity" in part or "\t" in part:
            part = '"'.join(
                span.replace("\t", "\\t") if index % 2 else _NOT_FINITE.sub("null", span)
                for index, span in enumerate(part.split('"'), quotes)
            )
        quotes += part.count('"')
        yield line, part


def _members(source: Any, lists: Container[str], whole: bool) -> Iterator[tuple[str, Any]]:
    events = ijson.parse(source)
    for _, event, key in events:
        if event == "map_key" and key not in lists:
            yield key, next(ijson.items(events, key))
        elif event == "map_key" and (opening := next(events)[1]).startswith("start_"):
            closing = (key, opening.replace("start", "end"), None)
            inside = itertools.chain(iter(events.__next__, closing), [closing])
            walk = ijson.kvitems(inside, key) if "map" in opening else ijson.items(inside, f"{key}.item")
            yield from ((key, item) for item in walk)
        elif event == "end_map" and not whole:
            return


def parse(line: str) -> Any:
    """The value of a line, or of a cell, that is JSON."""
    try:
        return json.loads(line, strict=False)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"the JSON is broken or cut off at column {error.colno} ({error.msg}). "
            "Each line must hold one whole value."
        ) from None
