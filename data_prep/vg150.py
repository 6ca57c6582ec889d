"""VG150 (Xu et al. 2017) split as in Neural Motifs, with COCO's held-out images removed from train."""

import argparse
import json
import logging
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from data_prep import coco_overlap, recipe
from reformer_jax.data.packing import joined_scenes, new_report
from reformer_jax.formats.parsing import json_stream
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.parsing.piece import size_in
from reformer_jax.formats.parsing.report import Report
from reformer_jax.runtime.streams import progress
from reformer_jax.scene import Scene

_logger = logging.getLogger("reformer_jax")


class Photograph(NamedTuple):
    path: Path
    size: tuple[int, int]


@recipe.command(coco_overlap.parser(__doc__))
def main(args: argparse.Namespace) -> None:
    report = new_report(args.skip_bad)
    recipe.pack_graphs(args, graphs(args, photographs(args.downloads, report), report), report)


def photographs(downloads: Path, report: Report) -> dict[str, Photograph]:
    """The readable ones in VG_100K and VG_100K_2, by image."""
    found = {}
    files = [*downloads.glob("VG_100K*/*.jpg"), *downloads.glob("*/VG_100K*/*.jpg")]
    for file in progress(sorted(files), "Measuring", "photographs"):
        try:
            with Image.open(file) as photo:
                found[image_key(file.name)] = Photograph(file, photo.size)
        except (OSError, ValueError):
            report.note("unreadable photographs passed over", file)
    if not files:
        _logger.info("%s has no VG_100K, so the sizes in image_data.json go unchecked.", downloads)
    return found


def _with_true_sizes(image_data: Path, photos: Mapping[str, Photograph], out: Path, report: Report) -> Path:
    """Some sizes in Visual Genome's list are wrong, and VG150's boxes are fractions of the true ones."""
    images = []
    for _, image, place in json_stream.items(image_data):
        with Report().guard(place):  # Rows are matched by position, so none can be skipped.
            listed, photo = size_in(image), photos.get(image_key(image["image_id"]))
            width, height = photo.size if photo else listed or (None, None)
            if photo and photo.size != listed:
                report.note("sizes in image_data.json replaced by the photograph's", photo.path)
            images.append({"image_id": image["image_id"], "width": width, "height": height})
    out.write_text(json.dumps(images))
    return out


def _every_graph(downloads: Path, photos: Mapping[str, Photograph], report: Report) -> Iterator[Scene]:
    patterns = ("VG-SGG*.h5", "VG-SGG-dicts*.json", "image_data.json")
    boxes, names, image_data = (recipe.need(downloads, pattern)[0] for pattern in patterns)
    with tempfile.TemporaryDirectory() as folder:
        if photos:
            image_data = _with_true_sizes(image_data, photos, Path(folder, "image_data.json"), report)
        for _, scene in joined_scenes({"graphs": [boxes, names, image_data]}, report):
            yield scene


def graphs(args: argparse.Namespace, photos: Mapping[str, Photograph], report: Report) -> Iterator[Scene]:
    """Those of the three splits, at the sizes of their photographs."""
    in_coco, val_left = coco_overlap.coco_splits(args), args.held_out
    for scene in _every_graph(args.downloads, photos, report):
        if not scene.relations:
            report.note("images without relations left out, as the benchmark does", scene.id)
        elif scene.split != "train":
            yield scene
        elif val_left > 0:
            val_left -= 1
            yield scene.replace(split="val")
        elif in_coco[image_key(scene.id)]:
            report.note("COCO validation and test images removed from train", scene.id)
        else:
            yield scene


if __name__ == "__main__":
    sys.exit(main())
