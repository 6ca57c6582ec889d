"""Half of Visual Genome's images are COCO's. Those that captions are scored on must not be trained on."""

import argparse
from pathlib import Path

from data_prep import recipe
from reformer_jax.formats.parsing import json_stream
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.parsing.report import Report


def coco_splits(args: argparse.Namespace) -> dict[str, str | None]:
    """For every Visual Genome image "val" or "test", if the Karpathy split has it there, or else None."""
    karpathy = args.karpathy or recipe.need(args.downloads, "dataset_coco.json")[0]
    held_out, splits, report = {}, {}, Report()
    for key, image, place in json_stream.items(karpathy, lists=["images"]):
        with report.guard(place):
            if key == "images" and image["split"] in ("val", "test"):
                held_out[image["cocoid"]] = image["split"]
    if not held_out:
        report.bad(f"{karpathy} has no validation or test image. Give Karpathy's dataset_coco.json.")
    for _, image, place in json_stream.items(recipe.need(args.downloads, "image_data.json")[0]):
        with report.guard(place):
            splits[image_key(image["image_id"])] = held_out.get(image["coco_id"])
    return splits


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments of both Visual Genome recipes."""
    return with_splits(recipe.parser(description, graphs=True))


def with_splits(result: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the arguments that decide which split an image is in."""
    add = result.add_argument
    add("--karpathy", metavar="F", type=Path, help="dataset_coco.json (default: in DOWNLOADS)")
    add(
        "--held-out",
        metavar="N",
        type=int,
        default=5000,
        help="images a held-out split (default: %(default)s)",
    )
    return result
