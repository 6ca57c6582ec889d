"""Walks JSON of any size one item at a time, and knows each item's line.

Items go through the standard decoder. Unlike the streaming libraries, that gives a position, and takes the
NaN that Python writes, so that a message can name the image that has it.
"""

import json
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from reformer_jax.errors import UserError
from reformer_jax.formats import limits, text
from reformer_jax.formats.report import Report

_DECODER = json.JSONDecoder(strict=False)
_BLANKS = re.compile(r"\s*")
_TOO_DEEP = (
    f"the JSON is nested deeper than the limit of {limits.MAX_NESTING}. Check that this is the right file."
)
_LONGEST_TOKEN = 16


class Item(NamedTuple):
    """A member of the outermost object, or an element of a list. The outermost list's have the key ""."""

    key: str
    value: Any
    place: str


def items(path: Path, report: Report | None = None, lists: Container[str] = ()) -> Iterator[Item]:
    """The items of a file. Members named in `lists` are walked too, rather than loaded whole."""
    cursor = _Cursor(path, report)
    if cursor.peek() == "[":
        yield from cursor.elements("")
    else:
        for _ in cursor.between("{", "}"):
            key = cursor.value()
            if not isinstance(key, str):
                cursor.refuse("a name in double quotes is expected")
            cursor.take(":")
            if cursor.peek() == "[" and key in lists:
                yield from cursor.elements(key)
            else:
                yield cursor.item(key, "")
    if cursor.peek():
        cursor.refuse("more follows the end of the JSON")


def parse(line: str) -> Any:
    """The value of a line, or of a cell, that is JSON."""
    try:
        value = _DECODER.decode(line)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise UserError(
            f"the JSON is broken or cut off at column {error.colno} ({error.msg}). "
            "Each line must hold one whole value."
        ) from None
    if _too_deep(value, line, 0, len(line)):
        raise UserError(_TOO_DEEP)
    return value


def _too_deep(value: Any, source: str, start: int, end: int) -> bool:
    if source.count("[", start, end) + source.count("{", start, end) <= limits.MAX_NESTING:
        return False
    level = [value]
    for _ in range(limits.MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


class _Cursor:
    """A position in a window of the text."""

    def __init__(self, path: Path, report: Report | None) -> None:
        self._path = str(path)
        self._chunks = text.chunks(path, report)
        self._window = ""
        self._at = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._move(_BLANKS.match(self._window, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._widen():
                return self._window[self._at : self._at + 1]

    def take(self, expected: str) -> str:
        found = self.peek()
        if not found or found not in expected:
            self.refuse(f"{' or '.join(map(repr, expected))} is expected")
        self._at += 1
        return found

    def between(self, opening: str, closing: str) -> Iterator[int]:
        """Stops before each comma-separated part, and counts them from 1."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        count = 1
        yield count
        while self.take("," + closing) == ",":
            count += 1
            yield count

    def elements(self, key: str) -> Iterator[Item]:
        for count in self.between("[", "]"):
            yield self.item(key, f", item {count}" + (f" of {key}" if key else ""))

    def item(self, key: str, detail: str) -> Item:
        self.peek()
        place = f"{self._path}, line {self._line}{detail}"
        return Item(key, self.value(), place)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except RecursionError:
                raise UserError(f"{self._path}, line {self._line}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                at_edge = error.pos + _LONGEST_TOKEN > len(self._window) or "Unterminated" in error.msg
                if at_edge and self._widen():
                    continue
                self._move(error.pos)
                self.refuse(error.msg)
            except ValueError:
                self.refuse("a number has thousands of digits")
            # A number at the window's edge may go on.
            if end + _LONGEST_TOKEN > len(self._window) and self._widen():
                continue
            if _too_deep(value, self._window, self._at, end):
                raise UserError(f"{self._path}, line {self._line}: {_TOO_DEEP}")
            self._move(end)
            return value

    def refuse(self, problem: str) -> NoReturn:
        near = self._window[max(self._at - 20, 0) : self._at + 20]
        raise UserError(
            f"{self._path}, line {self._line}: the JSON is broken or cut off near {near!r} ({problem}). "
            "Mend it, or download it again."
        ) from None

    def _move(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Doubles what lies ahead, so that a long item is decoded only a few times. False at the end."""
        ahead = self._window[self._at :]
        if len(ahead) > limits.MAX_LINE:
            raise UserError(
                f"{self._path}, line {self._line}: one JSON item is longer than the limit of "
                f"{limits.MAX_LINE:,} characters. Check that this is the right file."
            )
        parts, added = [ahead], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > min(len(ahead), limits.MAX_LINE - len(ahead)):
                break
        if added:
            self._window, self._at = "".join(parts), 0
        return added > 0
