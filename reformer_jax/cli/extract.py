"""`reformer-jax extract`: photographs to a scene file of regions and features."""

import argparse
import logging
from pathlib import Path

_logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("photos", nargs="+", metavar="PHOTOS", help="JPEG, PNG or WebP files, or folders of them")
    add("--out", required=True, type=Path, metavar="SCENES.jsonl", help="is resumed if it exists")
    add("--boxes", metavar="F", help="a file of boxes to pool features for, in place of detections")
    add("--sizes", metavar="F", help="image sizes, or the folder of photographs, if --boxes has none")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do part I of N, counting from 0")
    add(
        "--features",
        choices=("detr", "dinov2"),
        help="the network to pool them from; the shipped model needs dinov2 (default: detr)",
    )
    add("--size", type=int, default=320, help="resize to about SIZE x SIZE pixels (default: %(default)s)")
    add("--batch-size", type=int, metavar="N", help="default: 1 on a CPU, otherwise 16")
    add("--weights", metavar="FOLDER", help="a local copy of facebook/detr-resnet-50")


def run(args: argparse.Namespace) -> int:
    from reformer_jax.detector import Detector
    from reformer_jax.detector.extraction import extract
    from reformer_jax.formats import read_regions
    from reformer_jax.formats.photos import find_photos
    from reformer_jax.runtime import enable_compilation_cache, keep_freed_memory

    keep_freed_memory()
    enable_compilation_cache()
    photos = find_photos(args.photos)
    boxes = read_regions(args.boxes, args.sizes) if args.boxes else None
    detector = Detector(args.weights, size=args.size, features=args.features or "detr")
    if not args.features:
        _logger.info("Pooling DETR's features. For the shipped model, stop and add --features dinov2.")
    skipped = extract(detector, photos, args.out, boxes=boxes, shard=args.shard, batch_size=args.batch_size)
    return 2 if skipped else 0


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard. Of four, write 0/4, 1/4, 2/4 or 3/4")
    return int(index), int(count)
