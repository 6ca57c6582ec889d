"""Decides what the files' `Piece`s of one image add up to: its split, regions, truth and captions."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import scene_file
from reformer_jax.formats.joining import merge
from reformer_jax.formats.joining.identity import Entry, Images
from reformer_jax.formats.parsing.ids import name_different_files, spelling, split_in
from reformer_jax.formats.parsing.piece import Piece
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers import InputFile
from reformer_jax.scene import Phrase, Scene, split_name

REGION_ROLES = ("detections", "scenes", "regions", "graphs")
_RANKS = {role: rank for rank, role in enumerate((*REGION_ROLES, "captions"))}


class Assembler:
    """Makes scenes, and keeps count of the images that lack something."""

    def __init__(self, inputs: Mapping[str, Sequence[InputFile]], report: Report) -> None:
        self.has_splits = False  # Whether any file names a split, so that an image without one is left out.
        self._inputs, self._report, self._missing = inputs, report, Report()
        self._detected_splits: set[str | None] = set()
        self._detected_graphs = False
        self._held_below = 0.0

    def hold_out(self, share: float, images: Images) -> None:
        """Sends the training images of lowest rank to "val". Files of features are not read ahead to count them."""
        ranks = []
        for key in images.keys:
            entries = [entry for entry in images[key] if entry.role != "sizes"]
            split = next((piece.split for *_, piece in entries if piece.split), None)
            if entries and (split == "train" if self.has_splits else split is None):
                ranks.append(_rank(key))
        if len(ranks) == 1:
            raise UserError("One training image is too few to hold some out. Add more, or hold none out.")
        count = min(max(round(share * len(ranks)), 1), len(ranks) - 1)
        self._held_below = sorted(ranks)[count] if ranks else share

    def observe_detections(self, entries: Sequence[Entry]) -> None:
        """Must see every image with detections before `scene` is asked for one without."""
        roles = {entry.role for entry in entries if entry.piece.has_regions}
        if "detections" in roles:
            self._detected_splits.add(next((e.piece.split for e in entries if e.piece.split), None))
            self._detected_graphs |= "graphs" in roles

    def scene(self, key: str, entries: Sequence[Entry]) -> tuple[str, Scene] | None:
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
                kind = f"images left out that {lack}" if self._report.skip_bad else f"Images that {lack}"
                tally = self._report if self._report.skip_bad else self._missing
                tally.note(kind, f"{lead.id!r} ({lead.place})")
            else:
                scene = self._scene(entries, parts, lead, split)
                is_held = split in (None, "train") and _rank(key) < self._held_below
                return lead.place, scene.replace(split="val") if is_held else scene
        return None

    def refuse_missing(self) -> None:
        """Raises, once every image has been seen, if some were not in the files that should hold them."""
        if lines := self._missing.summary():
            self._report.bad(
                ". ".join([*lines, "Add the files that hold them, and check the ids and file names."])
            )
        detections, graphs = self._given("detections"), self._given("graphs")
        if detections and graphs and not self._detected_graphs:
            problem = f"No image of {_names(detections)} has a graph in {_names(graphs)}"
            raise UserError(f"{problem}. Check that both use the same image ids.")

    def _scene(
        self, entries: Sequence[Entry], parts: Mapping[str, list[Piece]], lead: Piece, split: str | None
    ) -> Scene:
        report, pieces = self._report, [entry.piece for entry in entries]
        size = merge.choose_size([p for role in REGION_ROLES for p in parts[role]], pieces, report)
        if given := next((p.size for role, _, p in entries if role == "sizes"), None):
            for piece in parts["graphs"]:  # The regions may be on another copy than the graph is.
                piece.size = piece.size or given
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
        captions, phrases = _captions(entries, truth or main, size, report)
        if not captions and self._given("captions"):
            report.note("images without captions", lead.id)
        # COCO's tools want the integer, whichever file had it.
        image_id = next((piece.id for piece in pieces if isinstance(piece.id, int)), lead.id)
        fields: dict[str, Any] = {"id": image_id, "captions": captions, "phrases": phrases, "split": split}
        for name in ("caption", "candidates", "metrics"):
            fields[name] = next((getattr(p, name) for p in pieces if getattr(p, name) is not None), None)
        scene = merge.to_scene(main, size, truth=truth and merge.to_scene(truth, size, id=image_id), **fields)
        return scene_file.note_stray_boxes(scene, report)

    def _given(self, *roles: str) -> list[InputFile]:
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


def _rank(key: str) -> float:
    """From 0 to 1. It looks random, and is the same on every machine."""
    return int.from_bytes(hashlib.sha256(ascii(key).encode()).digest()[:6]) / 2**48


def _names(listed: Sequence[InputFile]) -> str:
    return ", ".join(source.name for source in listed[:3]) + (", ..." if len(listed) > 3 else "")


def _check_spellings(entries: Sequence[Entry]) -> None:
    """Refuses two images under one key: two files in one source, or one name in two splits' files."""
    seen: dict[tuple[str, str, str], Entry] = {}
    captions: dict[str, set[str]] = {}
    for entry in entries:
        seen.setdefault((entry.role, entry.source, _file_name(entry.piece)), entry)
        captions.setdefault(entry.source, set()).update(entry.piece.captions)
    for one, other in itertools.combinations(seen.values(), 2):
        first, second = one.piece, other.piece
        clash = one.source == other.source and name_different_files(first.id, second.id)
        if one.source != other.source and one.role == other.role != "sizes":
            ours, theirs = captions[one.source], captions[other.source]
            differ = bool(ours and theirs and ours.isdisjoint(theirs))
            splits = {_implied_split(entry, by_source_name=differ) for entry in (one, other)}
            clash = len(splits & {"train", "val", "test"}) == 2
        if clash:
            both = f"{first.id!r} ({first.place}) and {second.id!r} ({second.place})"
            raise UserError(f"{both} clash: ids are compared without folder and suffix. Rename one.")


def _file_name(piece: Piece) -> str:
    return spelling(piece.file_name or piece.id)


def _implied_split(entry: Entry, by_source_name: bool) -> str | None:
    """By folders alone unless `by_source_name`, as COCO's releases hold one image in several splits' files."""
    folder, source = Path(_file_name(entry.piece)).parent.name, Path(entry.source)
    if by_source_name:
        return split_in(folder, source.name, source.parent.name)
    return split_name(folder or source.parent.name)


def _split(entries: Sequence[Entry]) -> str | None:
    splits = {split_name(piece.split): piece for *_, piece in entries if piece.split is not None}
    if len(splits) > 1:
        both = " and ".join(f"{name} ({piece.place})" for name, piece in splits.items())
        raise UserError(f"it is in more than one split: {both}. Keep it in one.")
    return next((piece.split for piece in splits.values()), None)


def _captions(
    entries: Sequence[Entry], true: Piece, size: merge.Size, report: Report
) -> tuple[list[str], Any]:
    """All of them, and their phrases. Two people may write the same caption, but another file's copy is no new one."""
    captions: list[str] = []
    phrases: list[list[Phrase] | None] = []
    first: dict[str, tuple[str, str, int]] = {}
    for role, source, piece in entries:
        for caption, own in zip(piece.captions, merge.phrases_onto(true, piece, size, report), strict=True):
            if not caption.strip():
                report.note("empty captions left out", f"{piece.id} at {piece.place}")
                continue
            *origin, row = first.setdefault(" ".join(caption.split()), (role, source, len(captions)))
            if origin == [role, source]:
                captions.append(caption)
                phrases.append(own)
            else:
                report.note("captions that two files hold, kept once", f"{piece.id} at {piece.place}")
                if own and not phrases[row]:  # Its offsets count its own blanks.
                    captions[row], phrases[row] = caption, own
    return captions, None if all(own is None for own in phrases) else [own or [] for own in phrases]
