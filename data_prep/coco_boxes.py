"""COCO captions with COCO's own labelled boxes as the regions. It needs neither photographs nor features."""

import argparse
import sys

from data_prep import recipe
from reformer_jax.data.packing import pack
from reformer_jax.formats.parsing.piece import Context
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers import recognise


@recipe.command(recipe.parser(__doc__))
def main(args: argparse.Namespace) -> None:
    captions = recipe.need(args.downloads, "captions_*.json")
    args.regions = args.regions or recipe.need(args.downloads, "instances_*.json")
    lists = {name: recipe.find(args.downloads, f"{name}.txt") for name in ("train", "val", "test")}
    splits: dict[str, list] = {name: files for name, files in lists.items() if files}
    for file in () if splits else captions:  # Without lists, COCO's own split.
        ids = dict.fromkeys(
            piece.id for piece in recognise(file).read(file, Context(Report())) if piece.captions
        )
        splits.setdefault("val" if file.name.startswith("captions_val") else "train", []).extend(ids)
    pack(args.out, captions=captions, splits=splits, **recipe.options(args))


if __name__ == "__main__":
    sys.exit(main())
