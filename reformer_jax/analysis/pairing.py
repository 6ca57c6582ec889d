"""Reads results and references from files, packed data sets or lists of scenes, and pairs their images."""

import collections
import dataclasses
import itertools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from reformer_jax.data import layout
from reformer_jax.errors import UserError
from reformer_jax.formats import readers, scene_file
from reformer_jax.formats.joining.identity import Entry, Images
from reformer_jax.formats.names import read_names
from reformer_jax.formats.parsing.ids import image_key, name_different_files, spelling
from reformer_jax.formats.parsing.piece import Context, Piece
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.photo_files import find_photos
from reformer_jax.formats.photos import PhotoFile
from reformer_jax.metrics import graphs
from reformer_jax.runtime import files
from reformer_jax.scene import Renaming, Scene, split_name
from reformer_jax.text import words_of

if TYPE_CHECKING:
    from reformer_jax.data.dataset import Dataset

_logger = logging.getLogger(__name__)

Given = str | os.PathLike[str] | Iterable[Scene]
NO_SIZE = (1, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class ScoredFile:
    """A file, a packed data set or scenes in memory. `name` is for messages."""

    name: str
    path: Path | None = None
    dataset: "Dataset | None" = None
    scenes: Sequence[Scene] = ()

    @classmethod
    def of(cls, given: Given, role: str) -> "ScoredFile":
        if not isinstance(given, str | os.PathLike):
            scenes = list(given) if isinstance(given, Iterable) else [given]
            if not scenes or not all(isinstance(scene, Scene) for scene in scenes):
                raise UserError(
                    f"{role} is {given!r:.80}. Give a path, or a list of `Scene`s. "
                    "`score_captions` takes plain strings."
                )
            return cls(role, scenes=scenes)
        if files.in_bucket(given) or layout.is_packed(files.as_path(given)):
            from reformer_jax.data.dataset import Dataset  # Slow to import.

            return cls(os.fspath(given), dataset=Dataset(given))
        return cls(os.fspath(given), path=files.local_path(given))

    def pieces(self, report: Report, splits: Iterable[str] = ()) -> Iterator[tuple[readers.Format, Piece]]:
        """Of a packed data set, only `splits` are read, if there are any."""
        if self.path:
            for source in readers.open_sources([self.path]):
                for piece in source.pieces(Context(report, files=[self.path])):
                    yield source.format, piece
        elif self.dataset:
            for split in map(self.dataset.split, splits or self.dataset.splits):
                yield from self._of_scenes(split.annotations(), split=split.name)
        else:
            yield from self._of_scenes(self.scenes)

    def _of_scenes(self, scenes: Iterable[Scene], **fields: Any) -> Iterator[tuple[readers.Format, Piece]]:
        for number, scene in enumerate(scenes, 1):
            piece = Piece.of(scene, f"{self.name}, item {number}")
            yield readers.SCENE_FILE, dataclasses.replace(piece, features=None, vouched=True, **fields)


class Paired(NamedTuple):
    """The scored images, in one order: their references, each system's results, and their photographs' names."""

    truths: list[Scene]
    predictions: list[list[Scene]]
    file_names: list[list[str]]


def read_paired(
    results: Sequence[ScoredFile], references: Sequence[ScoredFile], split: str | None = None
) -> Paired:
    """All results must cover the same images. The references may have more."""
    report, roles = Report(), {str(number): given for number, given in enumerate([*results, *references])}
    found: dict[ScoredFile, dict[str, Scene]] = {given: {} for given in results}
    truth_of, names_of, referenced = dict[str, Scene](), dict[str, list[str]](), 0
    with Images(report, scoring=True) as images:
        ids: list[str | int] = []
        unread: dict[ScoredFile, set[str]] = {given: set() for given in results}
        for role, given in roles.items():
            splits = [split] if split else _splits_with(ids, given) if given in references else []
            read = given.pieces(report, splits)
            for piece in _as_results(given, list(read)) if given in results else (p for _, p in read):
                if given in results:
                    ids.append(piece.id)
                    unread[given].update(piece.unread)
                images.add(Entry(role, given.name, piece))
        images.settle()
        for key in images.keys:
            entries = images[key]
            pieces = {given: [e.piece for e in entries if e.role == role] for role, given in roles.items()}
            for given in results:
                if scene := _result(given, pieces[given], report):
                    found[given][key] = scene
            if _is_reference(by_file := [pieces[given] for given in references], split):
                referenced += 1
                if key in found[results[0]]:
                    truth_of[key] = _reference(by_file, report)
                    names_of[key] = [str(entry.piece.file_name or entry.piece.id) for entry in entries]
    report.log()
    _check_images(found, references, split, truth_of, referenced)
    for given in results:
        _check_column(given, unread[given], [(scene, truth_of[key]) for key, scene in found[given].items()])
    keys = found[results[0]]
    predictions = [[scenes[key] for key in keys] for scenes in found.values()]
    return Paired([truth_of[key] for key in keys], predictions, [names_of[key] for key in keys])


def match_photos(folder: str | os.PathLike[str], file_names: Sequence[Sequence[str]]) -> dict[int, PhotoFile]:
    """A photograph that several images might own goes to the one that spells its path, or else to none."""
    by_key: dict[str, list[PhotoFile]] = {}
    for path in find_photos([folder]):
        by_key.setdefault(image_key(path.id), []).append(path)
    owners = collections.Counter(key for names in file_names for key in set(map(image_key, names)))
    found = {}
    for image, names in enumerate(file_names):
        # A number beside a file name may be only a counter.
        names = [name for name in names if not name.isdecimal()] or names
        alike = {path for name in names for path in by_key.get(image_key(name), ())}
        endings = tuple(f"/{spelling(name).lstrip('/')}" for name in names)
        exact = {path for path in alike if f"/{spelling(os.path.abspath(str(path)))}".endswith(endings)}
        if len(fitting := exact or {path for path in alike if owners[image_key(path.id)] == 1}) == 1:
            (found[image],) = fitting
    if not found:
        raise UserError(
            f"{folder} has no photograph of these images, such as {file_names[0][0]!r}. "
            "Name a folder whose files are named after their ids, each once."
        )
    _logger.info("%s has photographs of %d of the %d images.", folder, len(found), len(file_names))
    return found


def read_training(given: ScoredFile, names: graphs.Names) -> collections.Counter[graphs.Triplet]:
    """How often each triplet is in the training split, or in every image if none is marked as such."""
    report, by_split = Report(), dict[bool, collections.Counter[graphs.Triplet]]()
    splits = {"train"}.intersection(given.dataset.splits) if given.dataset else ()
    for _, piece in given.pieces(report, splits):
        counts = by_split.setdefault(split_name(piece.split or "") == "train", collections.Counter())
        graph = piece.truth or piece
        if graph.relations and (graph.labels or not given.dataset):
            counts.update(graphs.triplets(names.scene(_scene(graph, (), report))))
    return by_split.get(True, by_split.get(False, collections.Counter()))


def read_renamings(source: str | os.PathLike[str]) -> Sequence[Renaming]:
    """Of a name table, or of the model that was trained with one."""
    if os.fspath(source).lower().endswith(".csv") or os.path.isfile(source):
        return read_names(source)
    from reformer_jax.inference.folder import read_card  # Imports JAX, which scoring does without.

    return read_card(source).names


def some(names: Sequence[str | int]) -> str:
    return ", ".join(map(repr, names[:3])) + (", ..." if len(names) > 3 else "")


def some_images(ids: Sequence[str | int]) -> str:
    return f"{len(ids)} {'images' if len(ids) > 1 else 'image'} ({some(ids)})"


def _splits_with(ids: Iterable[str | int], given: ScoredFile) -> list[str]:
    """The splits of a packed data set that hold these images. The large one is read only if it has to be."""
    if given.dataset is None:
        return []
    wanted, splits = {image_key(image): image for image in ids}, []
    for name in sorted(given.dataset.splits, key=lambda name: (name == "train", name != "test")):
        before = len(wanted)
        for scene in given.dataset.split(name).annotations() if wanted else ():
            if (key := image_key(scene.id)) in wanted and not name_different_files(wanted[key], scene.id):
                del wanted[key]
        if len(wanted) < before:
            splits.append(name)
    return splits


def _check_images(
    found: dict[ScoredFile, dict[str, Scene]],
    references: Sequence[ScoredFile],
    split: str | None,
    truths: Collection[str],
    referenced: int,
) -> None:
    where = " and ".join(given.name for given in references) + (f" (split {split})" if split else "")
    empty = [given for given in found if not found[given]]
    if split and not (empty or referenced):
        raise UserError(f"{where} has no captions or relations. Name another split, or leave --split out.")
    if empty or not referenced:
        given = empty[0] if empty else references[0]
        kind = f"is {readers.recognise(given.path).name}, with" if given.path else "has"
        raise UserError(f"{given.name} {kind} no captions or relations in it. Name another.")

    def check_within(given: ScoredFile, other: str, keys: Collection[str], remedy: str) -> None:
        if absent := [scene.id for key, scene in found[given].items() if key not in keys]:
            raise UserError(f"{given.name} has {some_images(absent)} that {other} lacks. {remedy}")

    check_within(next(iter(found)), where, truths, "Name the references of the same split.")
    for other, one in itertools.permutations(found, 2):
        check_within(one, other.name, found[other], "A paired test needs results for the same images.")
    if len(truths) < referenced:
        message = "Only %d of the %d images in %s have a result, and only those are scored."
        _logger.warning(message, len(truths), referenced, where)


def _check_column(given: ScoredFile, unread: Collection[str], pairs: Sequence[tuple[Scene, Scene]]) -> None:
    """A table may hold each reference beside a prediction, under a heading such as the model's name."""
    copies = (words_of(ours.caption or "") in map(words_of, theirs.captions) for ours, theirs in pairs)
    if unread and sum(copies) > 0.9 * len(pairs):
        raise UserError(
            f"{given.name} has the references themselves as its captions. If the "
            f"predictions are in one of {some(sorted(unread))}, name that column, and no other, 'prediction'."
        )


def _as_results(given: ScoredFile, pieces: Sequence[tuple[readers.Format, Piece]]) -> Iterator[Piece]:
    """Where any row has a prediction, the file's captions are references, and stand in for none."""
    has_predictions = any(piece.caption is not None for _, piece in pieces)
    for kind, piece in pieces:
        if kind is not readers.SCENE_FILE and piece.captions and not has_predictions:
            if len(piece.captions) > 1:
                raise _several(given, piece)
            piece.caption = piece.captions[0]
        # A result that lacks its caption is an error, but COCO's list of images may be longer.
        piece.vouched |= kind is not readers.COCO
        yield piece


def _counts(piece: Piece) -> bool:
    """Whether this says more than that the image exists, as COCO's list of images does."""
    return bool(piece.captions or piece.vouched) or piece.relations is not None


def _result(given: ScoredFile, pieces: Sequence[Piece], report: Report) -> Scene | None:
    results = list(filter(_counts, pieces))
    if len(results) > 1:
        raise _several(given, results[1])
    if not results:
        return None
    return _scene(results[0], pieces, report, caption=results[0].caption, renamings=results[0].renamings)


def _several(given: ScoredFile, piece: Piece) -> UserError:
    return UserError(
        f"{given.name} has more than one result for image {piece.id!r}. Keep one an image; "
        "a file of reference captions goes after --references."
    )


def _is_reference(by_file: Sequence[Sequence[Piece]], split: str | None) -> bool:
    pieces = [piece for file in by_file for piece in file]
    in_split = not split or any(split_name(piece.split or "") == split_name(split) for piece in pieces)
    return in_split and any(map(_counts, pieces))


def _reference(by_file: Sequence[Sequence[Piece]], report: Report) -> Scene:
    """Captions, which may be spread over several entries, come from the first file with any. So do boxes."""

    def first(lists: Iterable[list[Any]]) -> list[Any]:
        return next(filter(None, lists), [])

    pieces = [piece for file in by_file for piece in file]
    regions = [[piece.truth or piece for piece in file] for file in by_file]
    with_graph = first([piece for piece in file if piece.relations] for file in regions)
    if len(with_graph) > 1:
        raise UserError(f"{with_graph[1].place}: image {pieces[0].id!r} has a second graph here. Keep one.")
    labelled = first([p for p in file if p.labels is not None and p.boxes is not None] for file in regions)
    given = first([caption for piece in file for caption in piece.captions] for file in by_file)
    captions = list(filter(str.strip, given))
    report.note("empty reference captions left out", pieces[0].id, len(given) - len(captions))
    chosen = (with_graph or labelled or pieces)[0]
    # Another file's boxes may be at another scale, so the size of the boxes' own file comes first.
    own = first([*file] if any(chosen is (p.truth or p) for p in file) else [] for file in by_file)
    return _scene(chosen, [*own, *pieces], report, captions=captions)


def _scene(piece: Piece, others: Sequence[Piece], report: Report, **fields: Any) -> Scene:
    """Without features, which scoring does not need."""
    size = next((other.size for other in (piece, *others) if other.size), NO_SIZE)
    for name in ("boxes", "labels", "scores", "relations"):
        if (value := getattr(piece, name)) is not None:
            fields[name] = value
    with report.guard(piece.place, piece.id):
        scene = Scene(id=piece.id, width=size[0], height=size[1], **fields)
        graphs.triplets(scene)  # Refuses relations without labels while their line is known.
    if size != NO_SIZE and scene.relations:
        scene_file.note_stray_boxes(scene, report)
    return scene
