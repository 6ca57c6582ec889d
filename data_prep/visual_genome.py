"""Visual Genome (Krishna et al. 2017) as ReFormer has it: 1,600 classes, the top 50 predicates, 98K/5K/5K."""

import argparse
import collections
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from data_prep import coco_overlap, recipe
from reformer_jax.data.packing import joined_scenes, new_report
from reformer_jax.errors import UserError
from reformer_jax.formats.parsing import text
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.scene_file import read_scenes, write_scenes
from reformer_jax.scene import Scene


def _parser() -> argparse.ArgumentParser:
    parser = coco_overlap.parser(__doc__)
    parser.add_argument(
        "--predicates", metavar="N", type=int, default=50, help="to keep (default: %(default)s)"
    )
    return parser


@recipe.command(_parser())
def main(args: argparse.Namespace) -> None:
    report, splits = new_report(args.skip_bad), _splits(args)
    classes = _classes(recipe.need(args.downloads, "objects_vocab.txt")[0])
    inputs = {
        "graphs": [recipe.need(args.downloads, name)[0] for name in ("objects.json", "relationships.json")],
        "sizes": [*(args.sizes or ()), *recipe.need(args.downloads, "image_data.json")],
    }
    counts: collections.Counter[str] = collections.Counter()

    def counted() -> Iterator[Scene]:
        for place, scene in joined_scenes(inputs, report):
            if image_key(scene.id) not in splits:
                report.bad(
                    f"{place}: image {scene.id} is not in image_data.json. Use the files of one release."
                )
                continue
            scene = _keep_classes(scene, classes, report).replace(split=splits[image_key(scene.id)])
            counts.update(edge.predicate for edge in scene.relations or () if scene.split == "train")
            yield scene

    # The commonest predicates are known only after one pass, and the graphs do not fit in memory.
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "graphs.jsonl"), counted())
        kept = set(sorted(counts, key=lambda name: (-counts[name], name))[: args.predicates])
        recipe.pack_graphs(
            args, _keep_predicates(read_scenes(Path(folder, "graphs.jsonl")), kept, report), report
        )


def _splits(args: argparse.Namespace) -> dict[str, str]:
    """COCO's validation and test images keep their split, and others fill each up."""
    splits = coco_overlap.coco_splits(args)
    free = iter(recipe.shuffled(key for key, split in splits.items() if split is None))
    for name in ("val", "test"):
        wanted = args.held_out - list(splits.values()).count(name)
        splits.update((key, name) for _, key in zip(range(wanted), free, strict=False))
    if None not in splits.values():
        raise UserError(
            f"Holding out twice {args.held_out:,} images leaves none to train on. Lower --held-out."
        )
    return {key: split or "train" for key, split in splits.items()}


def _classes(path: Path) -> dict[str, str]:
    """Each name's class. A line of the bottom-up vocabulary lists synonyms, and the first names the class."""
    rows = [[name.strip() for name in line.lower().split(",")] for _, line in text.filled_lines(path)]
    return {name: row[0] for row in rows for name in row} | {row[0]: row[0] for row in rows}


def _keep_classes(scene: Scene, classes: Mapping[str, str], report: Report) -> Scene:
    labels, edges = scene.labels or (), scene.relations or ()
    rows = {old: new for new, old in enumerate(i for i, label in enumerate(labels) if label in classes)}
    relations = [(rows[s], predicate, rows[o]) for s, predicate, o, _ in edges if s in rows and o in rows]
    report.note("objects outside the classes left out", f"image {scene.id}", len(labels) - len(rows))
    report.note("relations of those objects left out", f"image {scene.id}", len(edges) - len(relations))
    return scene.replace(
        boxes=scene.boxes[list(rows)], labels=[classes[labels[row]] for row in rows], relations=relations
    )


def _keep_predicates(scenes: Iterable[Scene], kept: set[str], report: Report) -> Iterator[Scene]:
    for scene in scenes:
        edges = scene.relations or ()
        relations = [edge for edge in edges if edge.predicate in kept]
        report.note(
            "relations with rarer predicates left out", f"image {scene.id}", len(edges) - len(relations)
        )
        yield scene.replace(relations=relations)


if __name__ == "__main__":
    sys.exit(main())
