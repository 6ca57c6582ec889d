"""Times `reformer-jax predict` on photographs, as a whole and by part, beside its peers.

python -m benchmarks.photographs PHOTOS... [--references DATA] [--against CHECKOUT] [--repeats 3] [--only NAME ...]

Each command runs in a new process with warm caches, on the first photograph and then on all. The commands take
turns, so that a machine's changing load meets them alike. The peers need `pip install '.[benchmark]'`.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import reformer_jax
from benchmarks import common

_CHECKOUT = Path(__file__).parents[1]
_SMOLVLM = {"SmolVLM": [], "SmolVLM-no-tiles": ["--no-tiles"]}
_OURS = {"predict": [], **{f"predict-{kind}": [f"--precision={kind}"] for kind in ("float32", "bfloat16")}}
_NAMES = [*_OURS, *_SMOLVLM, "parts", "networks"]
Rows = list[Sequence[str]]


class Command(NamedTuple):
    """`python -m WORDS PHOTO... --out FILE`, run in `checkout`, whose code it therefore imports."""

    words: list[str]
    checkout: Path
    out: Path

    def run(self, photos: Sequence[Path]) -> tuple[float, int]:
        command = [sys.executable, "-m", *self.words, *map(str, photos), f"--out={self.out}"]
        return common.time_process(command, self.checkout)


def main() -> None:
    from reformer_jax.formats.photos import photos_in

    parser = common.parser(__doc__)
    add = parser.add_argument
    add("photos", nargs="+", type=Path, metavar="PHOTOS", help="files or folders")
    add("--references", metavar="DATA", help="also score each command's captions against these")
    add("--against", type=Path, metavar="CHECKOUT", help="also time the predict of this other checkout")
    add("--repeats", type=int, default=3)
    add("--only", nargs="+", default=_NAMES, choices=_NAMES, metavar="NAME", help="of: %(choices)s")
    args = parser.parse_args()
    paths = [path.absolute() for path in args.photos]
    photos = [photo for path in paths for photo in (photos_in(path) if path.is_dir() else [path])]
    if args.against and not (args.against / "reformer_jax").is_dir():
        parser.error(f"{args.against} has no folder `reformer_jax`. Name a checkout of this project.")
    has_peers = importlib.util.find_spec("transformers") is not None
    if not has_peers:
        print("The peers are left out. They need `pip install '.[benchmark]'`.")

    # This process stays small until its children have run, since their peak memory counts what it holds.
    with tempfile.TemporaryDirectory() as folder:
        commands = _commands(args, has_peers, Path(folder))
        whole = _time_commands(commands, photos, args.repeats)
        parts = common.in_new_process(_parts, photos) if "parts" in args.only else []
        networks = _networks(photos[0], has_peers, 3 * args.repeats) if "networks" in args.only else []
        whole = [[*row, *_scores(commands[row[0]].out, args.references)] for row in whole]
    scores = ["CIDEr-D", "BLEU-4"] if args.references else []
    _print([f"{len(photos)} photographs", "first s", "each further s", "peak GB", *scores], whole)
    _print(["part", "s", "peak GB so far"], parts)
    _print(["network", "input", "s", "GFLOP", "of peak GFLOP/s", "PyTorch's s", "times PyTorch"], networks)


def _print(header: Sequence[str], rows: Rows) -> None:
    from reformer_jax.analysis.tables import markdown_table

    if rows:
        print("", markdown_table(header, rows), sep="\n")


def _commands(args: argparse.Namespace, has_peers: bool, folder: Path) -> dict[str, Command]:
    commands, predict = {}, ["reformer_jax", "predict"]
    for name, flags in _OURS.items():
        if name in args.only:
            commands[name] = Command([*predict, *flags], _CHECKOUT, folder / f"{name}.jsonl")
    if args.against:
        commands[f"predict of {args.against.name}"] = Command(predict, args.against, folder / "other.jsonl")
    for name, flags in _SMOLVLM.items():
        if has_peers and name in args.only:
            words = ["benchmarks.photograph_peers", *flags]
            commands[name] = Command(words, _CHECKOUT, folder / f"{name}.json")
    return commands


def _time_commands(commands: dict[str, Command], photos: list[Path], repeats: int) -> Rows:
    """Medians, with the least and the most."""
    for name, command in commands.items():  # Ours compiles once for each shape of photograph.
        command.run(photos[:1] if name in _SMOLVLM else photos)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Or Transformers would ask the hub for news, on the clock.
    rounds: dict[str, list[tuple[float, float, int]]] = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            first, memory = command.run(photos[:1])
            total, memory = command.run(photos) if photos[1:] else (first, memory)
            rounds[name].append((first, (total - first) / max(len(photos) - 1, 1), memory))
    rows: Rows = []
    for name, measured in rounds.items():
        firsts, furthers, memories = zip(*measured, strict=True)
        rows.append(
            [name, _spread(firsts), _spread(furthers) if photos[1:] else "", f"{max(memories) / 1e9:.1f}"]
        )
    return rows


def _spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"


def _scores(results: Path, references: str | None) -> list[str]:
    if references is None:
        return []
    scores = reformer_jax.score(results, references, java=False).scores
    return [f"{scores[name]:.1f}" if name in scores else "-" for name in ("CIDEr-D", "BLEU-4")]


def _networks(photo: Path, has_peers: bool, repeats: int) -> Rows:
    """PyTorch and the peak have the precision that ours takes on this machine. "all" is 8 photographs' mean."""
    from benchmarks.speed import matmul_peak

    dtype, inputs = common.in_new_process(_network_inputs, photo)
    peak = matmul_peak(dtype)
    rate, rows = peak["flops"] / peak["least"], Rows()
    for title, names in {**{name: [name] for name in inputs}, "all": list(inputs)}.items():
        own, count = {name: inputs[name][0] for name in names}, 8 if title == "all" else 2
        sides = [functools.partial(_our_networks, own, count)]
        if has_peers:  # One after another and side by side. The quicker counts.
            sides += [functools.partial(_their_networks, own, count, dtype, n) for n in {1, len(names)}]
        ours, *peers = (times["seconds"] / count for times in common.time_in_turns(sides, repeats))
        flops, size = sum(inputs[name][1] for name in names), " x ".join(map(str, own[names[0]].shape[1::-1]))
        cells = [f"{ours:.3f}", f"{flops / 1e9:.1f}", f"{flops / ours / rate:.0%} of {rate / 1e9:,.0f}"]
        cells += [f"{min(peers):.3f}", f"{min(peers) / ours:.2f}"] if peers else ["", ""]
        rows.append([title, dtype if title == "all" else size, *cells])
    return rows


def _our_networks(inputs: dict[str, Any], count: int) -> common.Side:
    """Side by side, as `Detector` runs them."""
    networks, lanes = reformer_jax.load().detector._networks.networks, ThreadPoolExecutor(len(inputs))
    return common.Side(
        lambda: list(lanes.map(lambda name: list(networks[name]([inputs[name]] * count)), inputs))
    )


def _their_networks(inputs: dict[str, Any], count: int, dtype: str, threads: int) -> common.Side:
    from benchmarks.photograph_peers import network

    networks = [network(name, dtype, *pixels.shape[:2]) for name, pixels in inputs.items()]
    mapper: Any = map if threads == 1 else ThreadPoolExecutor(threads).map
    return common.Side(lambda: list(mapper(lambda run: [run() for _ in range(count)], networks)))


def _parts(photos: list[Path]) -> Rows:
    """One after another. The command overlaps some of them, and so takes less than their sum."""
    rows, began = Rows(), time.perf_counter()

    def part(title: str, work: Callable[[], Any], count: int = 1) -> Any:
        nonlocal began
        result, seconds = work(), time.perf_counter() - began
        rows.append([title, f"{seconds / count:.3f}", f"{common.host_peak_bytes() / 1e9:.1f}"])
        began += seconds
        return result

    load = part("importing", lambda: reformer_jax.load)
    from reformer_jax.runtime.devices import keep_freed_memory

    keep_freed_memory()  # As the command does.
    model = part("loading the model", load)
    detector = part("loading the photograph networks", lambda: model.detector)
    scenes = part("regions of the first photograph", lambda: list(detector.detect(photos[:1])))
    part("its caption and graph", lambda: model.describe(scenes))
    if further := photos[1:]:
        scenes = part("regions of each further one", lambda: list(detector.detect(further)), len(further))
        part("its caption and graph", lambda: model.describe(scenes), len(further))
    return rows


def _network_inputs(photo: Path) -> tuple[str, dict[str, tuple[Any, float]]]:
    """Their precision, and each one's pixels, with its FLOPs in float32 by the compiler's count."""
    import jax

    from reformer_jax.detector.combination import _MODULES
    from reformer_jax.detector.network import compiled
    from reformer_jax.detector.networks.weights import Checkpoint
    from reformer_jax.formats.photos import read_photo

    combination: Any = reformer_jax.load().detector._networks

    def flops(name: str, pixels: Any) -> float:
        own = combination.checkpoints[name]
        program: Any = compiled(_MODULES[name](Checkpoint(own.model, own.folder)))
        unrolled = jax.disable_jit()(program.func.__wrapped__)  # A loop's body would count only once.
        costs: Any = jax.jit(unrolled).lower(*program.args, pixels[None]).cost_analysis()
        return costs["flops"]

    prepared = combination.prepare(read_photo(photo), detects=True)
    inputs = {name: (pixels, flops(name, pixels)) for name, pixels in prepared.items()}
    return combination.checkpoints[next(iter(inputs))].dtype.name, inputs


if __name__ == "__main__":
    main()
