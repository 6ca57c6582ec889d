"""What the recipes share: their arguments, finding downloads, and packing graphs."""

import argparse
import functools
import hashlib
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from reformer_jax.data.packing import pack
from reformer_jax.errors import UserError
from reformer_jax.formats import readers
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.scene_file import write_scenes
from reformer_jax.scene import Scene


def parser(
    description: str | None, *, graphs: bool = False, regions: bool = False
) -> argparse.ArgumentParser:
    """The arguments of every recipe. `regions` makes that one required."""
    result = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = result.add_argument
    add("out", metavar="OUT", help="the folder to write, local or gs://")
    add("downloads", metavar="DOWNLOADS", type=Path, help="the folder with the downloaded files")
    what = "features on the true boxes" if graphs else "region features, or the scene file of `extract`"
    add("--regions", metavar="F", nargs="+", required=regions, help=what)
    if graphs:
        add("--detections", metavar="F", nargs="+", help="a detector's regions, for SGDet or to train on")
        add("--write-boxes", metavar="F", help="also write the graphs as a scene file, for `extract --boxes`")
    add("--sizes", metavar="F", nargs="+", help="image sizes, or the folder of photographs")
    add("--labels", metavar="F", help="names for the class numbers of the features")
    add("--feature-source", metavar="NAME", help="the extractor (default: from the format)")
    add("--skip-bad", action="store_true", help="leave bad input out, and list it")
    return result


def command(
    arguments: argparse.ArgumentParser,
) -> Callable[[Callable[[argparse.Namespace], None]], Callable[..., int]]:
    """Makes a recipe a command, which takes `argv` and returns an exit status."""
    return lambda recipe: functools.partial(_run, recipe, arguments)


def _run(
    recipe: Callable[[argparse.Namespace], None],
    arguments: argparse.ArgumentParser,
    argv: Sequence[str] | None = None,
) -> int:
    logger = logging.getLogger("reformer_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        recipe(arguments.parse_args(argv))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments that go to `pack` as they are."""
    names = ("regions", "detections", "sizes", "labels", "feature_source", "skip_bad")
    return {name: getattr(args, name, None) for name in names}


def find(folder: Path, pattern: str) -> list[Path]:
    """The matching files in `folder` or one level down, also if they are still compressed."""
    found: dict[str, Path] = {}
    for suffix in ("", ".gz", ".zip"):
        for file in sorted(folder.glob(pattern + suffix)) + sorted(folder.glob(f"*/{pattern}{suffix}")):
            found.setdefault(file.name.removesuffix(suffix), file)
    return list(found.values())


def need(folder: Path, *patterns: str) -> list[Path]:
    """The files of the first pattern that has any."""
    for pattern in patterns:
        if found := find(folder, pattern):
            return found
    raise UserError(f"{folder} has no {' or '.join(patterns)}. docs/reproducing.md says what to download.")


def shuffled(keys: Iterable[str]) -> Sequence[str]:
    """An order that looks random, and is the same on every machine and for every order of the input."""
    return sorted(keys, key=lambda key: hashlib.sha256(key.encode()).digest())


def _refuse_input(path: Path, args: argparse.Namespace) -> None:
    """Only a scene file that this run does not read may be replaced."""
    named = [*(args.regions or ()), *(args.detections or ()), *(args.sizes or ())]
    if path.is_file() and (
        any(Path(name).resolve() == path.resolve() for name in named)
        or (path.stat().st_size and readers.recognise(path) is not readers.SCENE_FILE)
    ):
        raise UserError(f"{path} is an input, and --write-boxes would overwrite it. Name another file.")


def pack_graphs(args: argparse.Namespace, graphs: Iterable[Scene], report: Report) -> None:
    """Packs graphs, which have their sizes and splits, with the regions and detections that `args` names."""
    if args.write_boxes:
        _refuse_input(Path(args.write_boxes), args)
        write_scenes(args.write_boxes, graphs)
    pack(args.out, graphs=args.write_boxes or graphs, report=report, **options(args))
