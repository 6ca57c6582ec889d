"""Makes one `Scene` of the `Piece`s of one image, and refuses pieces that contradict each other."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from reformer_jax.errors import UserError
from reformer_jax.formats import photos, scene_file
from reformer_jax.formats.parsing import arrays
from reformer_jax.formats.parsing.piece import Piece
from reformer_jax.formats.parsing.report import Report
from reformer_jax.scene import Phrase, Scene

Size = tuple[float, float]
_Boxes = Float[np.ndarray, "... 4"]
_NOMINAL_SIZE = (1000, 1000)


def choose_size(regions: Sequence[Piece], others: Sequence[Piece], report: Report) -> Size:
    """The size that came with the boxes, or else any other file's."""
    fractions, pixels = (
        [p.boxes for p in regions if p.boxes is not None and p.box_count and p.relative == relative]
        for relative in (True, False)
    )
    if sized := [(piece.size, piece) for piece in (*regions, *others) if piece.size]:
        if other := next((entry for entry in sized if entry[0] != sized[0][0]), None):
            case = " and ".join(f"{_show(size)} at {piece.place}" for size, piece in (sized[0], other))
            report.note("images with two sizes, of which the first is kept", f"{other[1].id}: {case}")
        size, photo = sized[0][0], sized[0][1].photo
        if photo and any(_fit_swapped(boxes, size) for boxes in pixels):
            size = photos.photo_size(photo, upright=False)
            if size != sized[0][0]:
                report.note("photographs left unturned, as their boxes are", photo)
        return size
    if fractions and pixels:  # Oscar's features and labels hold the same boxes both ways.
        with np.errstate(all="ignore"):
            width, height = (pixels[0].max(axis=0) / fractions[0].max(axis=0))[2:].round().tolist()
        return width, height
    if pixels:
        raise UserError(
            "no file gives its width and height. Add --sizes with COCO's annotations, Visual Genome's "
            "image_data.json, a CSV of image,width,height, or the folder of photographs."
        )
    if regions:
        report.note(f"images taken as {_show(_NOMINAL_SIZE)}; --sizes gives their true shape", regions[0].id)
    return _NOMINAL_SIZE


def combine(pieces: Sequence[Piece], size: Size, report: Report) -> Piece | None:
    """One set of regions out of files that each hold a part, such as features here and boxes there."""
    if not pieces:
        return None
    # Relations that come alone count the boxes of another file.
    whole, *rest = (_in_pixels(piece, size) for piece in sorted(pieces, key=_has_only_relations))
    for piece in rest:
        if piece.box_count != whole.box_count and not _has_only_relations(piece):
            counts = f"{whole.box_count} boxes at {whole.place} but {piece.box_count} at {piece.place}"
            raise UserError(f"it has {counts}. Leave one file out, or give detections with --detections.")
        added = False
        for name in ("boxes", "labels", "scores", "features", "relations", "truth"):
            ours, theirs = getattr(whole, name), getattr(piece, name)
            if ours is None and theirs is not None:
                setattr(whole, name, theirs)
                added = True
            elif theirs is not None and not _agree(name, ours, theirs, size):
                raise UserError(f"it has different {name} at {whole.place} and {piece.place}. Keep one.")
        whole.feature_source = whole.feature_source or piece.feature_source
        if not added:
            report.note("repeated images kept once", f"{piece.id} at {piece.place}")
    if whole.boxes is None:
        remedy = "Name the files with the boxes too, as in --regions cocobu_att cocobu_box."
        raise UserError(f"it has features, labels or relations but no boxes. {remedy}")
    return whole


def _has_only_relations(piece: Piece) -> bool:
    return piece.boxes is None and piece.relations is not None


def onto_graph(graph: Piece, regions: Piece, size: Size) -> Piece:
    """The true graph with the features that were extracted on its boxes, in whichever order."""
    true, given = np.asarray(graph.boxes), np.asarray(regions.boxes)
    remedy = "If they are a detector's, give them with --detections rather than as regions."
    if len(true) != len(given):
        raise UserError(f"it has {len(given)} regions, but {len(true)} true boxes at {graph.place}. {remedy}")
    rows = np.arange(len(true))
    for row in np.flatnonzero(_distance(true, given) > _tolerance(size)):
        distances = _distance(true[row], given)
        if distances.min() > _tolerance(size):
            raise UserError(f"none of its regions is on {true[row].tolist()} of {graph.place}. {remedy}")
        rows[row] = distances.argmin()
    if regions.features is None:
        return graph
    features = np.asarray(regions.features)[rows]
    return dataclasses.replace(graph, features=features, feature_source=regions.feature_source)


def phrases_onto(true: Piece, piece: Piece, size: Size, report: Report) -> Sequence[list[Phrase] | None]:
    """For each of the piece's captions, its phrases with their boxes numbered as `true`'s are."""
    unlinked = [None] * len(piece.captions)
    if piece.phrases is None or piece.linked is None:
        return unlinked
    ours = np.zeros((0, 4)) if true.boxes is None else np.asarray(_in_pixels(true, size).boxes)
    rows = {}
    for box, corners in enumerate(np.asarray(_in_pixels(piece.linked, size).boxes)):
        near = np.flatnonzero((distances := _distance(corners, ours)) <= _tolerance(size))
        if near.size:  # Boxes may be alike, so one that kept its number is preferred.
            rows[box] = box if box in near and distances[box] == distances.min() else int(distances.argmin())

    def renumbered(phrase: Phrase) -> Phrase:
        return phrase._replace(boxes=tuple(dict.fromkeys(rows[box] for box in phrase.boxes)))

    kept = [[renumbered(phrase) for phrase in own if {*phrase.boxes} <= {*rows}] for own in piece.phrases]
    lost = sum(map(len, piece.phrases)) - sum(map(len, kept))
    report.note(
        "phrases left out with their boxes, which --graphs beside --detections keeps", piece.place, lost
    )
    return unlinked if lost and not any(kept) else kept


def to_scene(piece: Piece, size: Size, **fields: Any) -> Scene:
    piece = _in_pixels(piece, size)
    names = ("boxes", "labels", "scores", "features", "feature_source", "relations")
    own = {name: getattr(piece, name) for name in names if getattr(piece, name) is not None}
    return scene_file.check_boxes(Scene(width=size[0], height=size[1], **own, **fields))


def check_fit(piece: Piece, size: Size) -> None:
    """Refuses a detector's boxes that lie far outside the image. True boxes often stray, and are let be."""
    if piece.features is None or piece.relations is not None or not piece.box_count:
        return
    reach, swapped = np.asarray(piece.boxes)[:, 2:].max(axis=0), _fit_swapped(np.asarray(piece.boxes), size)
    if swapped or (reach > 2 * np.array(size)).any():
        cause = "Width and height look swapped" if swapped else "The size is another copy's or image's"
        raise UserError(f"it is {_show(size)}, but its boxes reach {_show(tuple(reach))}. {cause}: mend it.")


def _fit_swapped(boxes: _Boxes, size: Size) -> bool:
    reach, sides = boxes[:, 2:].max(axis=0), np.array(size)
    return bool((reach > 1.1 * sides + 2).any() and (reach <= sides[::-1] + 1).all())


def _in_pixels(piece: Piece, size: Size) -> Piece:
    """A copy with its boxes in pixels and its features loaded."""
    piece = dataclasses.replace(piece)
    if piece.relative and piece.boxes is not None:
        piece.boxes, piece.relative = np.asarray(piece.boxes) * np.tile(size, 2), False
    elif piece.size and piece.boxes is not None:
        across, down = np.divide(size, piece.size)
        # Its boxes are on a resized copy, unless the sides are only given in the other order.
        if max(abs(across - 1), abs(down - 1)) > 0.02 and piece.size != size[::-1]:
            piece.boxes, piece.size = np.asarray(piece.boxes) * [across, down, across, down], size
    if piece.features_file:
        piece.features, piece.features_file = arrays.load_npy(piece.features_file), None
        piece.checked()
    return piece


def _agree(name: str, ours: np.ndarray, theirs: np.ndarray, size: Size) -> bool:
    if name == "boxes":
        return bool((_distance(ours, theirs) <= _tolerance(size)).all())
    if name in ("scores", "features"):
        return np.array_equal(ours, theirs)
    return name != "truth" and tuple(ours) == tuple(theirs)


def _distance(first: _Boxes, second: _Boxes) -> Float[np.ndarray, "..."]:
    return np.abs(first - second).max(axis=-1)


def _tolerance(size: Size) -> float:
    """Extractors round boxes as they rescale the image."""
    return max(2, max(size) / 200)


def _show(size: tuple[float, ...]) -> str:
    return " x ".join(f"{side:g}" for side in size)
