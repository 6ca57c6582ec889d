"""Flickr8k (Hodosh et al. 2013) with its 6,000/1,000/1,000 split."""

import argparse
import sys
from collections.abc import Sequence

from data_prep import recipe
from reformer_jax.data.packing import pack


def prepare(args: argparse.Namespace) -> None:
    lists = {"train": "train", "val": "dev", "test": "test"}
    splits = {
        split: recipe.need(args.downloads, f"Flickr_8k.{name}Images.txt") for split, name in lists.items()
    }
    captions = recipe.need(args.downloads, "Flickr8k.token.txt")
    pack(args.out, captions=captions, splits=splits, **recipe.options(args))


def main(argv: Sequence[str] | None = None) -> int:
    return recipe.run(prepare, recipe.parser(__doc__, regions=True).parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
