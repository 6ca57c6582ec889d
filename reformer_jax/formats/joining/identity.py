"""The one rule by which entries of any files are the same image. docs/data.md states it for users.

An image is its file name. An id beside a name only stands for that name: firmly in a COCO file, whose
annotations refer to it, and loosely in a table or a list, where it is often a counter. Folders count only
where several images have one name.
"""

import collections
import contextlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.groups import Groups
from reformer_jax.formats.parsing.ids import image_key, name_different_files, spelling, split_in
from reformer_jax.formats.parsing.piece import Piece
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.photos import PHOTO_SUFFIX


class Entry(NamedTuple):
    """A piece, with the role and the name of the source that it came from."""

    role: str
    source: str
    piece: Piece


class _Mention(NamedTuple):
    source: str
    id: str | int
    name: str | None = None
    firm: bool = False

    @property
    def path(self) -> str:
        return spelling(self.name or self.id)


class Images(contextlib.ExitStack):
    """Entries by image, on disk. `add` all that may name files, `settle`, and then look images up.

    Args:
        scoring: Then a source's numbers are all ids or all names.
        by_file_name: Whether an image takes its file name as its id even where its number would do.
    """

    def __init__(self, report: Report, *, scoring: bool = False, by_file_name: bool = False) -> None:
        super().__init__()
        self._report, self._scoring, self._by_file_name = report, scoring, by_file_name
        self._entries, self._known, self.keys = (self.enter_context(Groups()) for _ in range(3))
        self._shared: set[str] = set()  # Names and paths that one source gives to several images.
        self._renumbered: set[str] = set()  # Sources with a firm id that is also another image's.
        self._counters: set[str] = set()  # Sources with a loose id that is another image's name.
        # For each source, whether its numbers can only be ids or names.
        self._clues: dict[str, set[str]] = collections.defaultdict(set)

    def add(self, entry: Entry) -> None:
        self._entries.add(json.dumps(self._mention(entry)), entry)

    def settle(self) -> None:
        """Fills `keys`, in the order of first mention. The order of the files decides nothing else."""
        for _, mention in self._mentions():
            if mention.name or _is_path(mention.path):
                self._learn_name(mention)
        for _, mention in self._mentions() if self._shared else ():
            if tail := f"name {image_key(mention.path)}" in self._shared and self._tail(mention.path):
                self._learn_tail(mention.path, tail)
        for _, mention in self._mentions():
            if mention.name and mention.id != "":
                self._learn_id(mention)
        for _, mention in self._mentions() if self._scoring else ():
            kinds = {kind for kind in ("id", "name") if f"{kind} {image_key(mention.id)}" in self._known}
            if len(kinds) == 1 and not mention.name:
                self._clues[mention.source] |= kinds
        for text, mention in self._mentions():
            try:
                self.keys.add(self._key(mention), text)
            except UserError as error:
                self._report.bad(f"{self._entries[text][0].piece.place}: {error}")

    def key(self, entry: Entry) -> str:
        """The image of an entry that was not added."""
        return self._key(self._mention(entry))

    def __getitem__(self, key: str) -> list[Entry]:
        """An image's entries. Its file name replaces a number that does not tell it from the others."""
        entries = [entry for text in self.keys[key] for entry in self._entries[text]]
        name = next((piece.file_name for *_, piece in entries if piece.file_name), None)
        for _, source, piece in entries:
            if name and (self._by_file_name or source in self._renumbered) and image_key(piece.id) != key:
                piece.id = name
        return entries

    def _mention(self, entry: Entry) -> _Mention:
        piece = entry.piece
        if piece.alias is not None:
            return _Mention(entry.source, piece.alias, str(piece.id))
        if piece.file_name:
            return _Mention(entry.source, piece.id, piece.file_name, firm=True)
        is_path = self._scoring and _is_path(spelling(piece.id))
        return _Mention(entry.source, "", str(piece.id)) if is_path else _Mention(entry.source, piece.id)

    def _mentions(self) -> Iterator[tuple[str, _Mention]]:
        return ((text, _Mention(*json.loads(text))) for text in self._entries)

    def _learn_name(self, new: _Mention) -> None:
        key = image_key(new.path)
        if new.name:
            self._known.add(f"name {key}", None)
        for label, shared in ((f"file {key}", f"name {key}"), (f"path {new.path}",) * 2):
            known = self._known[label]
            first = next((old for old in known if (old.source, old.firm) == (new.source, new.firm)), None)
            if first is None:
                self._known.add(label, new)
            if any(_lie_apart(old, new) for old in known) or (first and _are_two(first, new)):
                self._shared.add(shared)

    def _tail(self, path: str) -> str | None:
        """The longest end of a path that other sources give as a whole path: a/1.jpg of photos/a/1.jpg."""
        sources = {old.source for old in self._known[f"path {path}"]}
        while path := path.partition("/")[2]:
            if known := self._known[f"path {path}"]:
                return path if sources.isdisjoint(old.source for old in known) else None
        return None

    def _learn_tail(self, path: str, tail: str) -> None:
        if not (owners := self._known[f"tail {tail}"]):
            self._known.add(f"tail {tail}", path)
        elif owners != [path]:
            self._shared.add(f"tail {tail}")

    def _learn_id(self, new: _Mention) -> None:
        number, key = image_key(new.id), self._key(new)
        owners = self._known[f"id {number}"]
        own = [other for other, old in owners if old.source == new.source]
        if key not in own and len(own) < 2:  # Two show that the id is ambiguous.
            self._known.add(f"id {number}", (key, new))
        for other, old in owners:
            if other != key and old.firm and new.firm:
                self._renumbered |= {old.source, new.source}
        if not new.firm and number != key and f"name {number}" in self._known:
            self._counters.add(new.source)

    def _key(self, mention: _Mention) -> str:
        key, path = image_key(mention.name or mention.id), mention.path
        if not mention.name and (owner := self._owner(mention, key, path)):
            return owner
        if f"name {key}" not in self._shared:
            return key
        if mention.name and f"path {path}" in self._shared:
            return f"/{path} {spelling(mention.id)}"
        while (tail := self._tail(path)) and f"tail {tail}" not in self._shared:
            path = tail
        is_clear = f"path {path}" in self._known and self._shared.isdisjoint((f"path {path}", f"tail {path}"))
        if is_clear or mention.firm:
            return f"/{path}"
        example = next(iter(self._known[f"tail {path}"]), self._known[f"file {key}"][0].path)
        raise UserError(f"several images are named like {path!r}, as {example!r} is. Give its whole path.")

    def _owner(self, mention: _Mention, key: str, path: str) -> str | None:
        """The image that some file gives this id to, unless the id is better read as a name."""
        if not (owners := self._known[f"id {key}"]):
            return None
        has_suffix, is_name = PHOTO_SUFFIX.search(path), f"name {key}" in self._known
        can_be_id = not (has_suffix or is_name)
        firm = [(image, old) for image, old in owners if old.firm and (can_be_id or spelling(old.id) == path)]
        own = [(image, old) for image, old in firm if old.source == mention.source]
        loose = [(image, old) for image, old in owners if can_be_id and old.source not in self._counters]
        clues = self._clues[mention.source]
        found = dict(own or firm or (owners if clues == {"id"} else loose))
        if len(found) > 1:
            both = " and ".join(f"{old.name!r} in {old.source}" for old in found.values())
            raise UserError(f"the id {mention.id!r} is that of {both}. Give each its own, or use file names.")
        if is_name and not (own or has_suffix) and any(image_key(old.name) != key for _, old in owners):
            if self._scoring and not found and clues != {"name"} and spelling(owners[0][1].id) == path:
                raise UserError(
                    f"{path} is the id of {owners[0][1].name!r}, and a file's name. Use file names."
                )
            kind = f"ids that are also another image's file name, read as {'ids' if found else 'names'}"
            self._report.note(kind, f"{mention.id} in {mention.source}")
        return next(iter(found), None)


def _is_path(text: str) -> bool:
    return bool("/" in text or PHOTO_SUFFIX.search(text))


def _are_two(old: _Mention, new: _Mention) -> bool:
    """Whether one source means two images. To it, 1.jpg and a/1.jpg are two files."""
    has_own_id = new.firm and spelling(old.id) != spelling(new.id)
    are_files = PHOTO_SUFFIX.search(old.path) and PHOTO_SUFFIX.search(new.path)
    lie_deeper = bool(are_files) and old.path.count("/") != new.path.count("/")
    return has_own_id or lie_deeper or name_different_files(old.path, new.path)


def _lie_apart(old: _Mention, new: _Mention) -> bool:
    """Whether two sources hold one file name in two folders, with other ids or for other splits."""
    first, second = f"/{old.path}", f"/{new.path}"
    (*folders, name), (*others, other) = first.split("/"), second.split("/")
    if name != other or first.endswith(second) or second.endswith(first):
        return False
    splits = {split_in(folders[-1]), split_in(others[-1])} - {None}
    return len(splits) == 2 or (old.firm and new.firm and spelling(old.id) != spelling(new.id))
