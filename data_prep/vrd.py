"""Visual Relationship Detection (Lu et al. 2016): 4,000 training and 1,000 test images with scene graphs."""

import argparse
import sys
from collections.abc import Iterator

from data_prep import recipe
from reformer_jax.data.packing import joined_scenes, new_report
from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.parsing.piece import Context
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers.tables import read_ids
from reformer_jax.scene import Scene


@recipe.command(recipe.parser(__doc__, graphs=True))
def main(args: argparse.Namespace) -> None:
    report = new_report(args.skip_bad)
    if not args.detections and not args.regions:
        args.detections = recipe.find(args.downloads, "*detections*.json")
        args.labels = args.labels or recipe.need(args.downloads, "objects.json")[0]
    recipe.pack_graphs(args, list(_graphs(args, report)), report)


def _graphs(args: argparse.Namespace, report: Report) -> Iterator[Scene]:
    sizes = args.sizes or recipe.need(args.downloads, "*_image_metadata.json", "sg_*_images")
    for split in ("train", "test"):
        inputs = {"graphs": recipe.need(args.downloads, f"annotations_{split}.json"), "sizes": sizes}
        scenes = {image_key(scene.id): scene for _, scene in joined_scenes(inputs, report)}
        val = _validation(args, set(scenes)) if split == "train" else set()
        yield from (scene.replace(split="val" if key in val else split) for key, scene in scenes.items())


def _validation(args: argparse.Namespace, train: set[str]) -> set[str]:
    """VRD has no validation split: `val_images.txt` names one, or else it is a tenth of train."""
    for path in recipe.find(args.downloads, "val_images.txt"):
        keys = {image_key(piece.id) for piece in read_ids(path, Context(Report()))}
        if (strays := sorted(keys - train)) and not args.skip_bad:
            raise UserError(
                f"{path} lists {len(strays)} images that are not training images, such as {strays[0]}."
            )
        return keys
    return set(recipe.shuffled(train)[: len(train) // 10])


if __name__ == "__main__":
    sys.exit(main())
