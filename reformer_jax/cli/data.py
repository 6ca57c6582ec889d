"""The commands that prepare data."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from reformer_jax.cli import flags
from reformer_jax.errors import UserError
from reformer_jax.feature_source import NAMES_VARIABLE

if TYPE_CHECKING:
    from reformer_jax.detector import Detector

_DETECTORS = ("detr", "owl-vit", "detr+owl-vit", "faster-rcnn")
_DETECTOR_OPTIONS = ("size", "features", "detector", "regions", "overlap", "refine", "labels")
_INPUTS = {
    "regions": "boxes with features or labels, YOLO or VOC folders too; beside --graphs, they must be the true boxes",
    "captions": "Karpathy or COCO JSON, Flickr token files, or a table with image and caption columns",
    "graphs": "true graphs: Visual Genome, VG150, VRD, Open Images, Flickr30k Entities or scene files",
    "detections": "a detector's regions, kept beside the true graph",
    "sizes": "image sizes: COCO annotations, image_data.json, a CSV, or a folder of photographs",
}


def pack_flags(parser: argparse.ArgumentParser) -> None:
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
    about = "put this share of the training images in val, chosen by their ids"
    parser.add_argument("--hold-out", metavar="FRACTION", type=float, default=0, help=about)
    about = "give images without a graph the relations that their English captions state"
    parser.add_argument("--parse-graphs", action="store_true", help=about)
    parser.add_argument("--labels", metavar="F", help="names for class numbers, such as objects_vocab.txt")
    parser.add_argument("--feature-source", metavar="NAME", help="the extractor (default: from the format)")
    parser.add_argument("--skip-bad", action="store_true", help="leave bad input out, and list it")


def run_pack(args: argparse.Namespace) -> None:
    from reformer_jax.data.packing import pack

    splits: dict[str, list[Path]] = {}
    for name, path in args.split or ():
        splits.setdefault(name, []).append(path)
    names = (*_INPUTS, "labels", "feature_source", "hold_out", "parse_graphs", "skip_bad")
    pack(args.out, args.scenes, splits=splits, **flags.values(args, *names))


def _split(argument: str) -> tuple[str, Path]:
    name, _, path = argument.partition("=")
    if not path:
        raise argparse.ArgumentTypeError(f"{argument!r} is not NAME=LIST, as in val=val_images.txt")
    return name, Path(path)


def inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="a folder that `pack` wrote")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run_inspect(args: argparse.Namespace) -> None:
    from reformer_jax.data.dataset import Dataset
    from reformer_jax.data.summary import as_text, summarise

    summary = summarise(Dataset(args.dataset))
    print(json.dumps(summary) if args.json else as_text(summary))


def extract_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "photos",
        nargs="+",
        metavar="PHOTOS",
        help="photographs, or folders, archives or Parquet files of them",
    )
    add("--out", required=True, metavar="SCENES.jsonl", help="is resumed if it exists")
    add("--boxes", metavar="F", help="a file of boxes to pool features for, in place of detections")
    add("--sizes", metavar="F", help="image sizes, or the folder of photographs, if --boxes has none")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do part I of N, counting from 0")
    add("--like", metavar="MODEL", help="extract as that model's training data was; may be `pretrained`")
    add(
        "--detector",
        choices=_DETECTORS,
        help="what finds boxes (default: both; detr with detr or dinov2 features)",
    )
    add("--classes", metavar="A,B", help="what to look for; OWL-ViT finds the names that DETR lacks")
    add("--features", metavar="NAME", help="siglip (default), detr, dinov2, or a function from --code")
    flags.add_code(parser)
    add("--size", type=int, help="resize to about SIZE x SIZE pixels (default: 384; see the manual)")
    add("--batch-size", type=int, metavar="N", help="default: 1 on a CPU, otherwise 16")
    add("--weights", metavar="FOLDER", help="a local copy of the detector")
    flags.add_precision(parser, "auto is the quicker on a CPU")
    about = "The papers' detector. It has its own features, and --size is its short side (default: 600)."
    add = parser.add_argument_group("with --detector faster-rcnn", about).add_argument
    add("--regions", metavar="N|A-B", help="36 (default), 10-100 by confidence, or `paper` for 10-50")
    add("--overlap", type=float, metavar="IOU", help="suppress boxes that overlap more (default: 0.3)")
    add("--refine", action="store_const", const=True, help="move boxes by the box head, as the ports do")
    add("--labels", metavar="F", help="the class names (default: objects_vocab.txt beside the weights)")


def run_extract(args: argparse.Namespace) -> int:
    from reformer_jax.formats.joining import read_regions
    from reformer_jax.formats.photo_files import find_photos
    from reformer_jax.runtime import devices, files, outputs
    from reformer_jax.runtime.caches import enable_compilation_cache
    from reformer_jax.tools.extract import extract

    devices.take_gpus(args.shard[0])
    devices.keep_freed_memory()
    enable_compilation_cache()
    photos = find_photos(args.photos)
    outputs.check(files.local_path(args.out), {photo.path for photo in photos})
    boxes = read_regions(args.boxes, args.sizes, by_file_name=True) if args.boxes else None
    detector = _detector(args)
    skipped = extract(detector, photos, args.out, boxes=boxes, shard=args.shard, batch_size=args.batch_size)
    return 2 if skipped else 0


def _detector(args: argparse.Namespace) -> "Detector":
    from reformer_jax.config_files import named_code
    from reformer_jax.detector import Detector

    code = named_code(args.code)
    chosen = {name: value for name in _DETECTOR_OPTIONS if (value := getattr(args, name)) is not None}
    if not args.like:
        if args.features not in ("detr", "dinov2", "siglip") and callable(code.get(args.features)):
            chosen["features"] = code[args.features]
        return Detector(args.weights, classes=args.classes, precision=args.precision, **chosen)
    if args.labels:
        raise UserError(f"--like takes no --labels. Name that file in {NAMES_VARIABLE}, as for predict.")
    if chosen:
        raise UserError(f"--like takes --{next(iter(chosen))} from the model. Leave one of the two out.")

    from reformer_jax.inference.folder import read_card
    from reformer_jax.inference.photographs import detector_for

    return detector_for(read_card(args.like), args.weights, args.classes, precision=args.precision, code=code)


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard. Of four, write 0/4, 1/4, 2/4 or 3/4")
    return int(index), int(count)
