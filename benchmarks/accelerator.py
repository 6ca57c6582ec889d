"""Checks and times an accelerator with one command and no download, and prints Markdown for the docs.

python -m benchmarks.accelerator [--images 64] [--precision auto] [--set KEY=VALUE ...]

On a CPU it runs too, slowly. There, --set makes the model smaller.
"""

import argparse
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import common, speed, workload
from benchmarks.common import REGIONS
from reformer_jax.analysis.tables import markdown_table
from reformer_jax.config import Config
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.model.attention import Attention, KeyValues
from reformer_jax.model.network import Network, Weights
from reformer_jax.runtime import ahead, devices
from reformer_jax.training.stages.losses import caption_loss

_COCO_IMAGES = 113_287  # Karpathy's training split.
_KEPT_BUSY = {"data.on_devices": True, "steps_per_dispatch": 10}
_REPEATS = 5
Rows = list[Sequence[str]]


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(__doc__, with_settings=True)
    parser.add_argument("--images", type=int, default=64, help="in a batch, over all devices")
    parser.add_argument("--precision", default="auto", choices=["auto", "float32", "bfloat16"])
    args, began = parser.parse_args(argv), time.perf_counter()
    given = common.settings(args)
    settings = {"precision": args.precision, "data.buckets": 1, **given}

    # First, since JAX takes most of a GPU's memory when it starts.
    baseline = [] if given else list(_pytorch(args))
    peak = speed.matmul_peak(args.precision)
    rate = peak["flops"] / peak["least"]
    print(f"{peak['device']}: matmul peak {rate / 1e12:,.2f} TFLOP/s; {args.images} images a step")

    product = workload.Product(config := workload.config(settings, images=args.images))
    data = {"data.captions": str(workload.dataset()), "data.min_word_count": 1}
    recipe = to_schema(load_config("ort:paper", {**data, **_KEPT_BUSY, **settings}))
    works = {name: workload.named(name, settings, args.images) for name in speed.OURS}
    works["cross-entropy, kept busy"] = workload.named("cross-entropy", settings | _KEPT_BUSY, args.images)
    ort = workload.Product(recipe)
    stages = {name: ort.training(name, period=1) for name in ("captions", "scst")}
    # With several devices, programs that run side by side could wait for each other.
    with ThreadPoolExecutor(ahead.cores() if jax.device_count() == 1 else 1) as compilers:
        list(compilers.map(lambda work: work.call(), [*works.values(), *stages.values()]))

    _print(["against the CPU in float32", "loss", "gradient"], _parity(product))
    ours = [_timed(name, work, rate) for name, work in works.items()]
    _print(["step", "ms", "of peak"], [*ours, *baseline])
    _print(["attention over regions, with its gradient", "ms"], _attention(config, args.images))
    _print(["ORT's recipe, without validation", "ms a step", "hours"], _projection(recipe, stages))
    print(f"\nThis took {time.perf_counter() - began:.0f} seconds.")


def _print(header: Sequence[str], rows: Rows) -> None:
    print("", markdown_table(header, rows), sep="\n", flush=True)


def _seconds(work: workload.Work) -> float:
    return common.time_calls(work.call, _REPEATS, work.period)["seconds"] / work.steps


def _timed(name: str, work: workload.Work, rate: float) -> Sequence[str]:
    seconds = _seconds(work)
    return name, f"{1e3 * seconds:.2f}", f"{work.flops / seconds / rate:.0%}" if work.flops else ""


def _pytorch(args: argparse.Namespace) -> Iterator[Sequence[str]]:
    for name in speed.THEIRS:
        if importlib.util.find_spec("transformers"):
            (times,) = common.time_in_turns([functools.partial(speed.theirs, name, args)], _REPEATS)
            yield name, f"{1e3 * times['seconds']:.2f}", ""
        else:
            yield name, speed.NEEDS_EXTRA, ""


def _parity(product: workload.Product) -> Rows:
    """Relative errors of the cross-entropy loss of four images, and of its whole gradient."""
    stage = product.stage("captions")
    batch = jax.tree.map(lambda x: x[:4], stage.batches(0).captions)
    weights = stage.plan.placement.get_state(stage.first_weights())

    def on(device: jax.Device, dtype: str) -> tuple[float, Weights]:
        def loss(weights: Weights, batch: Any) -> jax.Array:
            logits = Network.bind(stage.plan.card, weights, dtype)(batch.regions, batch.captions)
            return caption_loss(logits, batch.captions)

        return jax.device_get(jax.jit(jax.value_and_grad(loss))(*jax.device_put((weights, batch), device)))

    here, kinds = jax.devices()[0], ("float32", "bfloat16")
    with ThreadPoolExecutor() as pool:
        (loss, gradient), *others = pool.map(on, (jax.devices("cpu")[0], here, here), ("float32", *kinds))
    rows: Rows = []
    for kind, (its_loss, its_gradient) in zip(kinds, others, strict=True):
        error = optax.tree.norm(jax.tree.map(np.subtract, its_gradient, gradient)) / optax.tree.norm(gradient)
        rows.append((kind, f"{abs(its_loss / loss - 1):.1e}", f"{error:.1e}"))
    return rows


def _attention(config: Config, images: int) -> Rows:
    """With a bias for each pair of regions, as box attention has, and without dropout."""
    heads, dtype = config.model.heads, devices.matmul_dtype(config.precision)
    x = jax.random.normal(jax.random.key(0), (images, heads, REGIONS, config.model.width // heads), dtype)
    bias, mask = jnp.zeros((images, heads, REGIONS, REGIONS), dtype), jnp.ones((images, 1, REGIONS), bool)
    layer, kernel = Attention(config.model, nnx.Rngs(0)), "cudnn" if jax.default_backend() == "gpu" else "xla"

    def plain(queries: Any, keys: Any, values: Any, bias: Any) -> jax.Array:
        return layer.attend(queries, KeyValues(keys, values), mask, bias, None)[0]

    def fused(queries: Any, keys: Any, values: Any, bias: Any) -> jax.Array:
        by_token = (part.swapaxes(1, 2) for part in (queries, keys, values))
        return jax.nn.dot_product_attention(*by_token, bias, implementation=kernel)  # type: ignore[arg-type,call-overload]

    def milliseconds(attend: Callable[..., jax.Array]) -> str:
        step = jax.jit(jax.grad(lambda parts: (attend(*parts) ** 2).sum()))
        try:
            times = common.time_calls(lambda: jax.block_until_ready(step((x, x, x, bias))), _REPEATS, 20)
        except (NotImplementedError, ValueError, RuntimeError) as error:  # cuDNN takes few types and GPUs.
            return f"refused: {str(error).splitlines()[0]}"
        return f"{1e3 * times['seconds']:.3f}"

    return [("plain, as the model has it", milliseconds(plain)), (f"fused by {kernel}", milliseconds(fused))]


def _projection(recipe: Config, stages: Mapping[str, workload.Work]) -> Rows:
    """At the recipe's own batch size, with samples that never end early."""
    rows: Rows = []
    total = 0.0
    for name, work in stages.items():
        stage, seconds = getattr(recipe, name), _seconds(work)
        hours = stage.epochs * _COCO_IMAGES / work.images * seconds / 3600
        title = f"`{name}`: {stage.epochs:g} epochs at {work.images} images a step"
        rows.append((title, f"{1e3 * seconds:.2f}", f"{hours:.2f}"))
        total += hours
    return [*rows, ("both", "", f"{total:.2f}")]


if __name__ == "__main__":
    devices.keep_freed_memory()
    main()
