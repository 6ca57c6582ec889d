"""Times the product's steps on whatever device is there, beside its matmul peak and its peers.

python -m benchmarks.speed [--images 10] [--precision auto] [--layers 3] [--repeats 5] [--peer DIR] [--only NAME ...]

Each measurement has a process of its own, so its compile time is cold and its peak memory is its own.
"""

import argparse
import functools
import importlib.util
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import common
from benchmarks.common import IMAGES
from reformer_jax.analysis.tables import markdown_table
from reformer_jax.detector.networks import int8
from reformer_jax.runtime import devices, signals

OURS = ("cross-entropy", "cross-entropy with relation head", "SCST", "SCST with dropout", "beam 5", "greedy")
THEIRS = ("Transformers cross-entropy", "Transformers beam 5")
# The step of ImageCaptioning.pytorch that each of ours is timed beside. Its training always has dropout.
_PEER_STEPS = {name: name.removesuffix(" with dropout") for name in OURS if "relation head" not in name}
NEEDS_EXTRA = "needs `pip install '.[benchmark]'`"
_COLUMNS = ["step", "median s", "least to most", "compile s", "peak GB", "useful GFLOP", "of peak"]


def main() -> None:
    parser = common.parser(__doc__)
    add = parser.add_argument
    add("--images", type=int, default=IMAGES, help="in a batch")
    add("--precision", default="auto", choices=["auto", "float32", "bfloat16"])
    add("--layers", type=int, default=3, help="of our encoder, and of our decoder")
    add("--repeats", type=int, default=7)
    add("--only", nargs="+", default=[*OURS, *THEIRS], choices=[*OURS, *THEIRS], metavar="NAME")
    add("--peer", type=Path, metavar="DIR", help="a checkout of ImageCaptioning.pytorch")
    args = parser.parse_args()
    if args.peer and not (args.peer / "captioning").is_dir():
        parser.error(f"{args.peer} has no folder `captioning`. Name a checkout of ImageCaptioning.pytorch.")
    if args.peer and not importlib.util.find_spec("torch"):
        parser.error(f"--peer {NEEDS_EXTRA}.")

    peak = matmul_peak(args.precision)
    rate = peak["flops"] / peak["least"]
    print(f"{peak['device']}: matmul peak {rate / 1e9:,.0f} GFLOP/s; {args.images} images a step\n")
    columns = [*_COLUMNS, "the peer's s", "times the peer"] if args.peer else _COLUMNS
    print(markdown_table(columns, []), flush=True)
    for name in args.only:
        cells = [name, *_cells(name, rate, args)]
        print(f"| {' | '.join(cells + [''] * (len(columns) - len(cells)))} |", flush=True)


def _cells(name: str, rate: float, args: argparse.Namespace) -> list[str]:
    if name in THEIRS and not importlib.util.find_spec("transformers"):
        return [NEEDS_EXTRA]
    sides = [functools.partial(theirs if name in THEIRS else _ours, name, args)]
    if args.peer and name in _PEER_STEPS:
        sides.append(functools.partial(theirs, f"peer {_PEER_STEPS[name]}", args))
    row, *peers = common.time_in_turns(sides, args.repeats)
    cells = [f"{row['seconds']:.3f}", f"{row['least']:.3f} to {row['most']:.3f}", f"{row['compile']:.0f}"]
    cells += [f"{row['bytes'] / 1e9:.1f}", "", ""]
    if row["flops"]:
        cells[-2:] = f"{row['flops'] / 1e9:.1f}", f"{row['flops'] / row['seconds'] / rate:.0%}"
    for peer in peers:
        cells += [f"{peer['seconds']:.3f}", f"{peer['seconds'] / row['seconds']:.2f}"]
    return cells


def _ours(name: str, args: argparse.Namespace) -> common.Side:
    from benchmarks import workload  # Its imports would count towards a peer's memory.

    jax.config.update("jax_enable_compilation_cache", False)
    layers = {f"model.{stack}_layers": args.layers for stack in ("encoder", "decoder")}
    work = workload.named(name, {"precision": args.precision, **layers}, args.images)

    def call() -> Any:
        with signals.listening():  # As in a run, where shapes compile side by side.
            return work.call()

    def facts() -> dict[str, Any]:
        on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        return {"flops": work.flops, "bytes": on_device or common.host_peak_bytes()}

    return common.Side(call, work.period, facts)


def matmul_peak(precision: str) -> dict[str, Any]:
    """In another process, so that this one holds no device."""
    return common.in_new_process(_matmul_peak, precision)


def _matmul_peak(precision: str) -> dict[str, Any]:
    """The fastest of many runs of a few large square matmuls, over all devices."""
    dtype, device = jnp.int8 if precision == "int8" else devices.matmul_dtype(precision), jax.devices()[0]

    @jax.jit
    def multiply(x: jax.Array) -> jax.Array:
        if dtype == jnp.int8:
            return int8.dot(x.view(jnp.uint8), x)
        return jnp.matmul(x, x, precision="highest" if dtype == jnp.float32 else None)

    results = []
    for size in (1024, 2048) if device.platform == "cpu" else (4096, 8192):
        matrix = jax.random.normal(jax.random.key(0), (size, size)).astype(dtype)
        times = common.time_calls(lambda x=matrix: multiply(x).block_until_ready(), repeats=10, period=4)  # type: ignore[misc]
        results.append({**times, "flops": 2 * size**3 * jax.device_count()})
    best = max(results, key=lambda result: result["flops"] / result["least"])
    return {**best, "device": f"{jax.device_count()} x {device.device_kind}, {jnp.dtype(dtype).name}"}


def theirs(name: str, args: argparse.Namespace) -> common.Side:
    import torch

    has_bfloat16 = torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()
    in_bfloat16 = args.precision == "bfloat16" or (args.precision == "auto" and has_bfloat16)
    if name in THEIRS:
        from benchmarks import transformers_peer

        steps = transformers_peer.steps(args.images, in_bfloat16)
    else:
        from benchmarks import captioning_peer

        steps = captioning_peer.steps(args.peer, args.images, in_bfloat16)
    memory = torch.cuda.max_memory_allocated if torch.cuda.is_available() else common.host_peak_bytes
    period = 4 if name.endswith("greedy") else 2  # As for ours, the first call of a turn finds cold caches.
    return common.Side(steps[name.partition(" ")[2]], period, lambda: {"flops": 0, "bytes": memory()})


if __name__ == "__main__":
    main()
