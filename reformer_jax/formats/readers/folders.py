"""Folders of photographs: their sizes, and the captions that lie beside them."""

from collections.abc import Callable, Iterator
from pathlib import Path

from reformer_jax.errors import UserError
from reformer_jax.formats import photos
from reformer_jax.formats.parsing import text
from reformer_jax.formats.parsing.ids import spelling
from reformer_jax.formats.parsing.piece import Context, Piece
from reformer_jax.formats.readers import yolo
from reformer_jax.scene import names_a_split


def read(
    read_file: Callable[[Path, Context], Iterator[Piece]], folder: Path, context: Context
) -> Iterator[Piece]:
    """Hugging Face's metadata, in the folder or in one for each split, or else a text beside each photograph."""
    names = [f"{level}metadata.{kind}" for level in ("", "*/") for kind in ("jsonl", "csv", "parquet")]
    metadata: list[Path | None] = [file for name in names for file in sorted(folder.glob(name))]
    for file in metadata or [None]:
        for piece in read_file(file, context) if file else _captions(folder, context):
            if file and (inner := file.parent.relative_to(folder).name):
                piece.id = f"{inner}/{piece.id}"
            first, slash, _ = spelling(piece.id).partition("/")
            if slash and names_a_split(first):
                piece.split = piece.split or first.lower()
            yield piece


def read_sizes(folder: Path, context: Context) -> Iterator[Piece]:
    for file in photos.photos_in(folder):
        with context.report.guard(str(folder)):
            yield Piece(file.relative_to(folder).as_posix(), str(file), photos.photo_size(file), photo=file)


def _captions(folder: Path, context: Context) -> Iterator[Piece]:
    for piece in read_sizes(folder, context):
        photo = Path(piece.place)
        beside = [
            Path(f"{stem}{end}") for stem in (photo.with_suffix(""), photo) for end in (".txt", ".caption")
        ]
        if file := next(filter(Path.is_file, beside), None):
            piece.captions = [line.strip() for _, line in text.filled_lines(file, context.report)] or [""]
            if yolo.ROW.fullmatch(piece.captions[0]):
                raise UserError(f"{file} holds YOLO's boxes, not a caption. Give its folder with --regions.")
            if len(piece.captions) > 1:
                context.report.note("text files read as a caption a line", file)
            yield piece
