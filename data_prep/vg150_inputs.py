"""What `extract` needs for VG150: boxes.jsonl, classes.txt, and in photos/ links to the photographs in use."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from data_prep import coco_overlap, recipe, vg150
from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.scene_file import write_scenes
from reformer_jax.runtime import outputs
from reformer_jax.scene import Scene


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", metavar="OUT", type=Path, help="the local folder to write")
    parser.add_argument(
        "downloads", metavar="DOWNLOADS", type=Path, help="the folder with the downloaded files"
    )
    return coco_overlap.with_splits(parser)


@recipe.command(_parser())
def main(args: argparse.Namespace) -> None:
    report, classes = Report(), set[str]()
    if not (photos := vg150.photographs(args.downloads, report)):
        raise UserError(f"{args.downloads} has no photographs in VG_100K or VG_100K_2. Unpack them there.")

    def with_photographs() -> Iterator[Scene]:
        for scene in vg150.graphs(args, photos, report):
            if photo := photos.get(image_key(scene.id)):
                _link(photo.path, args.out / "photos" / photo.path.name)
                classes.update(scene.labels or ())
                yield scene
            else:
                report.note("images left out that have no readable photograph", scene.id)

    write_scenes(args.out / "boxes.jsonl", with_photographs())
    outputs.write(args.out / "classes.txt", f"{','.join(sorted(classes))}\n".encode())
    report.log()


def _link(photo: Path, link: Path) -> None:
    """The boxes are on the pixels as stored, so a photograph that a viewer would turn is copied without its tag."""
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.is_symlink():
        link.unlink()
    if link.exists():
        return
    with Image.open(photo) as image:
        if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            link.symlink_to(photo.resolve())
        else:
            Image.fromarray(np.asarray(image.convert("RGB"))).save(link, quality=95)


if __name__ == "__main__":
    sys.exit(main())
