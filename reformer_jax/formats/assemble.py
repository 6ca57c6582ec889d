"""Decides what the files' `Piece`s of one image add up to: its split, regions, truth and captions."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import merge
from reformer_jax.formats.ids import name_different_files
from reformer_jax.formats.piece import Piece
from reformer_jax.formats.report import Report
from reformer_jax.formats.sources import Source
from reformer_jax.scene import Scene

REGION_ROLES = ("detections", "scenes", "regions", "graphs")
_RANKS = {role: rank for rank, role in enumerate((*REGION_ROLES, "captions"))}
_NAMED = 5


class Entry(NamedTuple):
    """A piece, with the role and the name of the source that it came from."""

    role: str
    source: str
    piece: Piece


class Assembler:
    """Makes scenes, and keeps count of the images that lack something.

    Attributes:
        has_splits: Whether any file names a split, in which case an image without one is left out.
    """

    def __init__(self, inputs: Mapping[str, Sequence[Source]], report: Report) -> None:
        self.has_splits = False
        self._inputs, self._report = inputs, report
        self._missing: dict[str, list[str]] = collections.defaultdict(list)
        self._missing_counts: collections.Counter[str] = collections.Counter()
        self._detected_splits: set[str | None] = set()
        self._detected_graphs = False

    def observe_detections(self, entries: Sequence[Entry]) -> None:
        """Must see every image with detections before `scene` is asked for one without."""
        roles = {entry.role for entry in entries if entry.piece.has_regions}
        if "detections" in roles:
            self._detected_splits.add(next((e.piece.split for e in entries if e.piece.split), None))
            self._detected_graphs |= "graphs" in roles

    def scene(self, entries: Sequence[Entry]) -> tuple[str, Scene] | None:
        """The image's scene, after a place to name in messages. None if it is left out."""
        if all(role == "sizes" or (role == "graphs" and not p.has_regions) for role, _, p in entries):
            return None
        entries = sorted(entries, key=lambda entry: _RANKS.get(entry.role, len(_RANKS)))
        lead = next((entry.piece for entry in entries if entry.piece.has_regions), entries[0].piece)
        parts = {role: [p for r, _, p in entries if r == role and p.has_regions] for role in REGION_ROLES}
        with self._report.guard(lead.place, lead.id):
            _check_spellings(entries)
            split = _split(entries)
            if split is None and self.has_splits:
                self._report.note("images in no split left out", lead.id)
            elif lack := self._lack({entry.role for entry in entries}, parts):
                self._note_missing(lack, lead)
            else:
                return lead.place, self._scene(entries, parts, lead, split)
        return None

    def refuse_missing(self) -> None:
        """Raises, once every image has been seen, if some were not in the files that should hold them."""
        if self._missing:
            lines = [
                f"Images that {lack} ({count:,}): {', '.join(self._missing[lack])}"
                + (", ..." if count > _NAMED else ".")
                for lack, count in self._missing_counts.items()
            ]
            self._report.bad(
                " ".join([*lines, "Add the files that hold them, and check that the ids agree."])
            )
        detections, graphs = self._given("detections"), self._given("graphs")
        if detections and graphs and not self._detected_graphs:
            raise UserError(
                f"No image of {_names(detections)} has a graph in {_names(graphs)}. "
                "Check that both use the same image ids."
            )

    def _scene(
        self, entries: Sequence[Entry], parts: Mapping[str, list[Piece]], lead: Piece, split: str | None
    ) -> Scene:
        report, pieces = self._report, [entry.piece for entry in entries]
        size = merge.choose_size([p for role in REGION_ROLES for p in parts[role]], pieces, report)
        regions = merge.combine(parts["scenes"] + parts["regions"], size, report)
        graph, detections = (merge.combine(parts[role], size, report) for role in ("graphs", "detections"))
        if regions and regions.truth and (graph or detections):
            raise UserError("its scene has a truth already. Leave out --graphs and --detections.")
        true = merge.onto_graph(graph, regions, size) if graph and regions else graph or regions
        if detections is None and true and split in self._detected_splits:
            report.note("images without detections, which keep only their true graph", lead.id)
            detections = Piece(lead.id, lead.place, boxes=np.zeros((0, 4)), labels=(), scores=np.zeros(0))
        if not (detections or true):
            report.note("images for which no file gives regions", lead.id)
        main = detections or true or Piece(lead.id, lead.place)
        truth = (true if detections else None) or main.truth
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

    def _given(self, *roles: str) -> list[Source]:
        return [source for role in roles for source in self._inputs.get(role, ())]

    def _lack(self, roles: set[str], parts: Mapping[str, list[Piece]]) -> str | None:
        """What an image needs and no file gave it."""
        if not roles & _RANKS.keys():
            return "are listed in a split but are in no other file"
        if parts["detections"] or (parts["graphs"] and not any(p.box_count for p in parts["graphs"])):
            return None
        own = parts["scenes"] + parts["regions"]
        if own:
            bulky = [source for source in self._given("regions") if source.format.bulky]
            lacking = bulky and all(piece.box_count and not piece.has_features for piece in own)
            return f"have no features in {_names(bulky)}" if lacking else None
        expected = self._given("regions")
        if not parts["graphs"] and "scenes" not in roles:
            expected = self._given(*REGION_ROLES)
        expected = [source for source in expected if not source.format.sparse]
        return f"have no regions in {_names(expected)}" if expected else None

    def _note_missing(self, lack: str, piece: Piece) -> None:
        case = f"{piece.id!r} ({piece.place})"
        if self._report.skip_bad:
            self._report.note(f"images left out that {lack}", case)
            return
        self._missing_counts[lack] += 1
        if len(self._missing[lack]) < _NAMED:
            self._missing[lack].append(case)


def _names(listed: Sequence[Source]) -> str:
    return ", ".join(source.name for source in listed[:3]) + ", ..." * (len(listed) > 3)


def _check_spellings(entries: Sequence[Entry]) -> None:
    spellings: dict[str, dict[str | int, Piece]] = collections.defaultdict(dict)
    for _, source, piece in entries:
        if piece.id not in spellings[source]:
            for other in spellings[source].values():
                if name_different_files(piece.id, other.id):
                    raise UserError(
                        f"{other.id!r} ({other.place}) and {piece.id!r} ({piece.place}) clash: "
                        "ids are compared without folder and suffix. Rename one."
                    )
            spellings[source][piece.id] = piece


def _split(entries: Sequence[Entry]) -> str | None:
    splits = {piece.split: piece.place for *_, piece in entries if piece.split is not None}
    if len(splits) > 1:
        both = " and ".join(f"{name} ({place})" for name, place in splits.items())
        raise UserError(f"it is in more than one split: {both}. Keep it in one.")
    return next(iter(splits), None)


def _captions(entries: Sequence[Entry], report: Report) -> list[str]:
    """All of them. Two people may write the same caption, but a second file's copy is no new one."""
    captions: list[str] = []
    first_source: dict[str, tuple[str, str]] = {}
    for role, source, piece in entries:
        for caption in piece.captions:
            if not caption.strip():
                report.note("empty captions left out", f"{piece.id} at {piece.place}")
            elif first_source.setdefault(" ".join(caption.split()), (role, source)) != (role, source):
                report.note("captions that two files hold, kept once", f"{piece.id} at {piece.place}")
            else:
                captions.append(caption)
    return captions
