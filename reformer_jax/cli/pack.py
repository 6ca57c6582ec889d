"""`reformer-jax pack`."""

import argparse
from pathlib import Path

_INPUTS = {
    "regions": "boxes with features or labels; beside --graphs, they must be the true boxes",
    "captions": "Karpathy or COCO JSON, Flickr token files, or a table with image and caption columns",
    "graphs": "true graphs: Visual Genome, VG150, VRD or scene files",
    "detections": "a detector's regions, kept beside the true graph",
    "sizes": "image sizes: COCO annotations, image_data.json, a CSV, or a folder of photographs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the folder to write, local or gs://")
    parser.add_argument("scenes", metavar="SCENES.jsonl", nargs="*", help="scene files")
    for name, summary in _INPUTS.items():
        parser.add_argument(f"--{name}", metavar="F", nargs="+", action="extend", help=summary)
    parser.add_argument(
        "--split",
        metavar="NAME=LIST",
        nargs="+",
        action="extend",
        type=_split,
        help="a split, and the file that lists its images (default: as the files say, or all in train)",
    )
    parser.add_argument("--labels", metavar="F", help="names for class numbers, such as objects_vocab.txt")
    parser.add_argument("--feature-source", metavar="NAME", help="the extractor (default: from the format)")
    parser.add_argument("--skip-bad", action="store_true", help="leave bad input out, and list it")


def run(args: argparse.Namespace) -> None:
    from reformer_jax.data.packing import pack

    splits: dict[str, list[Path]] = {}
    for name, path in args.split or ():
        splits.setdefault(name, []).append(path)
    options = {name: getattr(args, name) for name in (*_INPUTS, "labels", "feature_source", "skip_bad")}
    pack(args.out, args.scenes, splits=splits, **options)


def _split(argument: str) -> tuple[str, Path]:
    name, _, path = argument.partition("=")
    if not path:
        raise argparse.ArgumentTypeError(f"{argument!r} is not NAME=LIST, as in val=val_images.txt")
    return name, Path(path).expanduser()
