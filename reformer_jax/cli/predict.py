"""`reformer-jax predict`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="photographs, folders, scene files or region files",
    )
    add("--model", metavar="MODEL", help="a model folder (default: the Flickr8k model in the package)")
    add("--beam", type=int, metavar="K", help="1 is greedy (default: the model's own)")
    add("--batch-size", type=int, default=32, metavar="N")
    add(
        "--sizes",
        type=Path,
        nargs="+",
        default=[],
        metavar="F",
        help="image sizes, for regions that lack them",
    )
    add("--labels", type=Path, metavar="F", help="names for the class numbers in region files")
    add("--out", type=Path, metavar="F.jsonl", help="write a scene file")
    add("--coco", type=Path, metavar="F.json", help="write captions in the COCO server's format")


def run(args: argparse.Namespace) -> int:
    from reformer_jax.inference.describer import Describer, open_model
    from reformer_jax.inference.predicting import predict_files

    options = {name: getattr(args, name) for name in ("sizes", "labels", "beam", "batch_size", "out", "coco")}
    return 2 if predict_files(Describer(*open_model(args.model)), args.inputs, **options) else 0
