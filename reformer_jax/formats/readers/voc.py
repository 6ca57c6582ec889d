"""Pascal VOC's XML, and Flickr30k Entities, which adds sentences whose phrases name its boxes."""

import collections
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from reformer_jax.errors import UserError
from reformer_jax.formats import photos
from reformer_jax.formats.parsing import text
from reformer_jax.formats.parsing.ids import id_from_text, split_of_folders
from reformer_jax.formats.parsing.piece import Context, Piece, number
from reformer_jax.scene import Phrase

_MARKED = re.compile(r"\[/EN#([0-9]+)\S*\s([^\]]*)\]")  # [/EN#283585/people A young boy]


def is_in(path: Path) -> bool:
    for file in itertools.islice(_files(path), 20):
        with open(file, "rb") as opened:
            if re.search(rb"<annotation[\s>]", opened.read(2000).replace(b"\0", b"")):
                return True
    return False


def read(path: Path, context: Context) -> Iterator[Piece]:
    """A file, or those in a folder. A file's own name counts, since its `filename` is often out of date."""
    for file in sorted(_files(path)):
        parts = file.relative_to(path).parts or [file.name]
        name = Path(*(part for part in parts if part.lower() != "annotations"))
        with context.report.guard(str(file)):
            if (root := _parsed(file, context)).tag != "annotation":
                context.report.note("XML files passed over, since they are not VOC's", file)
                continue
            piece, names = _boxes(root, file, id_from_text(name.with_suffix("").as_posix()))
            photo = Path(root.findtext("filename", "").strip().replace("\\", "/"))
            if photo.stem == file.stem and photos.PHOTO_SUFFIX.search(photo.name):
                piece.id = name.with_name(photo.name).as_posix()
            piece.labels, piece.split = [each[0] for each in names], split_of_folders(name)
            yield piece.checked()


def entities_folder(path: Path) -> Path | None:
    """The one with `Annotations` and `Sentences` in it, if `path` is that or one of those."""
    folder = path.absolute().parent if path.absolute().name in ("Annotations", "Sentences") else path
    return folder if (folder / "Annotations").is_dir() and (folder / "Sentences").is_dir() else None


def read_entities(folder: Path, _named: Path, context: Context) -> Iterator[Piece]:
    """A box's label is the commonest last word of its phrases. Phrases without a box are left out."""
    for file in sorted(file for file in photos.files_in(folder / "Sentences") if file.suffix == ".txt"):
        with context.report.guard(str(file)):
            xml = folder / "Annotations" / f"{file.stem}.xml"
            piece, chains = _boxes(_parsed(xml, context), file, f"{file.stem}.jpg")
            piece.boxes = np.maximum(np.asarray(piece.boxes) - 1, 0)  # As the authors' own code does.
            linked = [_linked(line.strip(), chains) for _, line in text.filled_lines(file, context.report)]
            nouns = [collections.Counter[str]() for _ in chains]
            for caption, phrases in linked:
                for start, end, boxes in phrases:
                    for box in boxes:
                        nouns[box][caption[start:end].split()[-1].lower()] += 1
            piece.labels = [max(counts, key=counts.__getitem__, default="object") for counts in nouns]
            piece.captions, piece.phrases = [caption for caption, _ in linked], [own for _, own in linked]
            piece.linked = Piece(piece.id, piece.place, piece.size, piece.checked().boxes)
            yield piece


def _linked(line: str, chains: list[list[str]]) -> tuple[str, list[Phrase]]:
    phrases = []
    while marked := _MARKED.search(line):
        start, words = marked.start(), marked[2].strip()
        line = line[:start] + words + line[marked.end() :]
        if words and (boxes := tuple(box for box, names in enumerate(chains) if marked[1] in names)):
            phrases.append(Phrase(start, start + len(words), boxes))
    if "[/EN#" in line:
        raise UserError(f"{line[:80]!r} has a phrase that is not closed. Download the file again.")
    return line, phrases


def _files(path: Path) -> Iterator[Path]:
    files = photos.files_in(path) if path.is_dir() else [path]
    return (file for file in files if file.suffix.lower() == ".xml")


def _parsed(file: Path, context: Context) -> ElementTree.Element:
    with text.reading(file, ElementTree.ParseError):
        return ElementTree.fromstring(text.whole(file, context.report).strip())


def _boxes(root: ElementTree.Element, file: Path, image_id: str | int) -> tuple[Piece, list[list[str]]]:
    """The size and the boxes, and each box's names. Tools write a size of 0 when they do not know it."""
    width, height = (number(root.findtext(f"size/{side}") or 0, side) for side in ("width", "height"))
    things = root.findall("object[bndbox]")
    sides = ("xmin", "ymin", "xmax", "ymax")
    boxes = np.array([[number(thing.findtext(f"bndbox/{side}"), side) for side in sides] for thing in things])
    names = [[(name.text or "").strip() for name in thing.findall("name")] for thing in things]
    if not all(each and each[0] for each in names):
        raise UserError("an object has no name. Give it one.")
    return Piece(image_id, str(file), (width, height) if width and height else None, boxes), names
