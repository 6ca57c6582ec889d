"""Joins any number of files by image id into `Scene`s, in constant memory.

The files that hold the input features are streamed, once. Everything else is first set aside on disk.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from reformer_jax.errors import UserError
from reformer_jax.formats import merge, sources
from reformer_jax.formats.context import Context
from reformer_jax.formats.groups import Groups
from reformer_jax.formats.ids import PHOTO_SUFFIX, image_key, name_different_files
from reformer_jax.formats.piece import Piece
from reformer_jax.formats.report import Report
from reformer_jax.formats.sources import Source
from reformer_jax.scene import Scene

REGION_ROLES = ("detections", "scenes", "regions", "graphs")
_Entry = tuple[str, str, Piece]  # A role, the name of a source, and a piece from it.


def join(inputs: Mapping[str, Sequence[Source]], context: Context) -> Iterator[tuple[str, Scene]]:
    """Each image's scene, and a place to name in messages about it.

    `inputs` maps roles to sources. The roles are "scenes", "regions", "detections", "graphs", "captions",
    "sizes", and "split NAME" for each split.
    """
    with Groups() as aside, Groups() as names, Groups() as done:
        yield from _Join(inputs, context, aside, names, done).run()


class _Join:
    def __init__(
        self,
        inputs: Mapping[str, Sequence[Source]],
        context: Context,
        aside: Groups,
        names: Groups,
        done: Groups,
    ) -> None:
        self._inputs = [(role, source) for role, listed in inputs.items() for source in listed]
        self._context, self._report = context, context.report
        self._aside, self._names, self._done = aside, names, done
        self._has_splits = False
        self._missing: dict[str, list[str]] = collections.defaultdict(list)
        self._missing_counts: collections.Counter[str] = collections.Counter()
        self._detected_splits: set[str | None] = set()
        self._detected_graphs = 0

    def run(self) -> Iterator[tuple[str, Scene]]:
        bulky = [
            (role, source) for role, source in self._inputs if source.format.bulky and role in REGION_ROLES
        ]
        main = next((role for role in REGION_ROLES if role in dict(bulky)), None)
        streamed = [(role, source) for role, source in bulky if role == main]
        # COCO files go first: they tie file names to ids, and name the classes of detection results.
        rest = [entry for entry in self._inputs if not any(entry[1] is source for _, source in streamed)]
        rest.sort(key=lambda entry: entry[1].format.name != sources.COCO.name)
        for role, source in rest:
            self._set_aside(role, source)
        if self._given("detections") and main != "detections":
            for key in self._aside:
                self._count_detections(self._aside[key])
        for role, source in streamed:
            for piece in self._pieces(role, source):
                yield from self._streamed((role, source.name, piece))
        for key in self._aside:
            if key not in self._done:
                yield from self._finish(self._aside[key])
        self._refuse_missing()

    def _given(self, *roles: str) -> list[Source]:
        return [source for role, source in self._inputs if role in roles]

    def _pieces(self, role: str, source: Source) -> Iterator[Piece]:
        """The source's pieces, cut down to what its role asks of it."""
        useful = source.format is sources.NAMES or source.format.name == "an empty list"
        before = self._report.counts.total()
        for piece in source.pieces(self._context):
            if role == "graphs" and piece.truth:
                piece = dataclasses.replace(piece.truth, captions=piece.captions, split=piece.split)
            if role.startswith("split "):
                piece.split = role.removeprefix("split ")
            elif role == "sizes":
                piece = Piece(piece.id, piece.place, piece.size, file_name=piece.file_name)
            elif role == "captions":
                kept = {name: getattr(piece, name) for name in ("size", "captions", "split", "file_name")}
                piece = Piece(piece.id, piece.place, **kept)
            useful = (
                useful or _serves(role, piece) or (role == "graphs" and "image data" in source.format.name)
            )
            yield piece
        if not useful and not (self._report.skip_bad and self._report.counts.total() > before):
            wanted = "images" if role.startswith("split ") else role
            raise UserError(
                f"{source.name} is {source.format.name}, with no {wanted} in it. "
                "Check the file, and the option that it follows."
            )

    def _set_aside(self, role: str, source: Source) -> None:
        pieces = self._pieces(role, source)
        for piece in tqdm(
            pieces, f"Reading {source.name[-40:]}", unit=" items", leave=False, disable=None, delay=1
        ):
            if piece.file_name:
                self._names.add(f"id {image_key(piece.id)}", None)
                if image_key(piece.file_name) != image_key(piece.id):
                    self._names.add(f"file {image_key(piece.file_name)}", image_key(piece.id))
            self._has_splits |= piece.split is not None
            own = source.format.name == sources.COCO.name
            self._aside.add(image_key(piece.id) if own else self._key(piece.id), (role, source.name, piece))

    def _key(self, image_id: str | int) -> str:
        """A COCO file may call the photograph cat.jpg image 7. Other files may then use either."""
        key = image_key(image_id)
        owners = set(self._names[f"file {key}"])
        if len(owners) == 1 and (PHOTO_SUFFIX.search(str(image_id)) or f"id {key}" not in self._names):
            return owners.pop()
        return key

    def _streamed(self, entry: _Entry) -> Iterator[tuple[str, Scene]]:
        piece = entry[2]
        key, digest = self._key(piece.id), _digest(piece)
        for place, earlier in self._done[key]:
            if digest == earlier:
                self._report.note("repeated images kept once", f"{piece.id} at {piece.place}")
            else:
                self._report.bad(
                    f"{piece.place}: image {piece.id!r} was already given, with other regions, at {place}. "
                    "Keep one of them, or give them different ids."
                )
            return
        self._done.add(key, (piece.place, digest))
        entries = [entry, *self._aside[key]]
        self._count_detections(entries)
        yield from self._finish(entries)

    def _count_detections(self, entries: Sequence[_Entry]) -> None:
        if any(role == "detections" and piece.has_regions for role, _, piece in entries):
            self._detected_splits.add(next((piece.split for *_, piece in entries if piece.split), None))
            self._detected_graphs += any(role != "detections" and p.has_regions for role, _, p in entries)

    def _finish(self, entries: Sequence[_Entry]) -> Iterator[tuple[str, Scene]]:
        rank = {role: index for index, role in enumerate((*REGION_ROLES, "captions"))}
        entries = sorted(entries, key=lambda entry: rank.get(entry[0], len(rank)))
        lead = next((p for role, _, p in entries if role in REGION_ROLES and p.has_regions), entries[0][2])
        if all(role == "sizes" or (role == "graphs" and not p.has_regions) for role, _, p in entries):
            return
        with self._report.guard(lead.place, lead.id):
            if scene := self._scene(entries, lead):
                yield lead.place, scene

    def _scene(self, entries: Sequence[_Entry], lead: Piece) -> Scene | None:
        report, pieces = self._report, [piece for *_, piece in entries]
        _check_spellings(entries)
        split = _split(pieces)
        if split is None and self._has_splits:
            report.note("images in no split left out", lead.id)
            return None
        parts = {role: [p for r, _, p in entries if r == role and p.has_regions] for role in REGION_ROLES}
        if lack := self._lack(entries, parts):
            self._note_missing(lack, lead)
            return None
        boxed = [piece for role in REGION_ROLES for piece in parts[role]]
        size = merge.choose_size(boxed, pieces, report)
        regions = merge.combine(parts["scenes"] + parts["regions"], size, report)
        graph, detections = (merge.combine(parts[role], size, report) for role in ("graphs", "detections"))
        if regions and regions.truth and (graph or detections):
            raise UserError("its scene has a truth already. Leave out --graphs and --detections.")
        true = merge.onto_graph(graph, regions, size) if graph and regions else graph or regions
        if detections is None and true and split in self._detected_splits:
            report.note("images without detections, which keep only their true graph", lead.id)
            detections = Piece(lead.id, lead.place, boxes=np.zeros((0, 4)), labels=(), scores=np.zeros(0))
        main = detections or true or Piece(lead.id, lead.place)
        truth = (true if detections else None) or main.truth
        if not boxed and self._given("regions", "detections"):
            report.note("images without detections", lead.id)
        merge.check_fit(main, size)
        captions = _captions(entries, report)
        if not captions and self._given("captions"):
            report.note("images without captions", lead.id)
        # COCO's tools want the integer, whichever file had it.
        image_id = next((piece.id for piece in pieces if isinstance(piece.id, int)), lead.id)
        return merge.to_scene(
            main,
            size,
            id=image_id,
            captions=captions,
            split=split,
            caption=next((piece.caption for piece in pieces if piece.caption is not None), None),
            truth=truth and merge.to_scene(truth, size, id=image_id),
        )

    def _lack(self, entries: Sequence[_Entry], parts: Mapping[str, Sequence[Piece]]) -> str | None:
        """What an image needs and no file gave it."""
        roles = {role for role, *_ in entries}
        if not roles & {*REGION_ROLES, "captions"}:
            return "are listed in a split, but are in no other file"
        complete = [s for s in self._given("scenes", "regions") if not s.format.sparse]
        if complete and not ("scenes" in roles or parts["regions"] or parts["detections"]):
            return f"have no regions in {_names(complete)}"
        bulky = [source for source in self._given("regions") if source.format.bulky]
        if (
            bulky
            and parts["regions"]
            and all(p.features is None and np.size(p.boxes) for p in parts["regions"])
        ):  # type: ignore[arg-type]
            return f"have no features in {_names(bulky)}"
        complete = [s for s in self._given("graphs", "detections") if not s.format.sparse]
        if complete and not any(parts.values()) and "scenes" not in roles:
            return f"have no boxes in {_names(complete)}"
        return None

    def _note_missing(self, lack: str, piece: Piece) -> None:
        if self._report.skip_bad:
            self._report.note(f"images left out that {lack}", f"{piece.id} ({piece.place})")
            return
        self._missing_counts[lack] += 1
        if len(self._missing[lack]) < 5:
            self._missing[lack].append(f"{piece.id!r} ({piece.place})")

    def _refuse_missing(self) -> None:
        if self._missing:
            lines = [
                f"{count:,} images {lack}: {', '.join(self._missing[lack])}{', ...' * (count > 5)}."
                for lack, count in self._missing_counts.items()
            ]
            self._report.bad(
                " ".join([*lines, "Add the files that hold them, and check that the ids agree."])
            )
        if self._given("detections") and self._given("graphs") and not self._detected_graphs:
            raise UserError(
                f"No image of {_names(self._given('detections'))} has a graph in {_names(self._given('graphs'))}. "
                "Check that both use the same image ids."
            )


def _serves(role: str, piece: Piece) -> bool:
    needs = {"captions": piece.captions, "sizes": piece.size, "graphs": piece.relations is not None}
    return bool(needs.get(role, piece.has_regions or role not in ("regions", "detections")))


def _names(listed: Sequence[Source]) -> str:
    return ", ".join(source.name for source in listed[:3]) + ", ..." * (len(listed) > 3)


def _digest(piece: Piece) -> bytes:
    digest = hashlib.sha256(repr((piece.size, piece.labels)).encode())
    for array in (piece.boxes, piece.scores, piece.features):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.digest()


def _check_spellings(entries: Iterable[_Entry]) -> None:
    spellings: dict[str, dict[str | int, Piece]] = collections.defaultdict(dict)
    for _, source, piece in entries:
        if piece.id not in spellings[source]:
            for other in spellings[source].values():
                if name_different_files(piece.id, other.id):
                    raise UserError(
                        f"{other.id!r} ({other.place}) and {piece.id!r} ({piece.place}) clash: ids are compared "
                        "without folder and suffix. Rename one."
                    )
            spellings[source][piece.id] = piece


def _split(pieces: Sequence[Piece]) -> str | None:
    splits = {piece.split: piece.place for piece in pieces if piece.split is not None}
    if len(splits) > 1:
        both = " and ".join(f"{name} ({place})" for name, place in splits.items())
        raise UserError(f"it is in more than one split: {both}. Keep it in one.")
    return next(iter(splits), None)


def _captions(entries: Iterable[_Entry], report: Report) -> list[str]:
    """All of them. People do write the same caption twice, but a second file's copy is the same caption."""
    captions: list[str] = []
    first_source: dict[str, str] = {}
    for _, source, piece in entries:
        for caption in piece.captions:
            if not caption.strip():
                report.note("empty captions left out", f"{piece.id} at {piece.place}")
            elif first_source.setdefault(" ".join(caption.split()), source) != source:
                report.note("captions that two files hold, kept once", f"{piece.id} at {piece.place}")
            else:
                captions.append(caption)
    return captions
