"""Compiles a run's programs for chips that are not here, and reports the memory that the compiler gives each."""

import importlib.util
import logging
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from etils import epath
from jax.experimental import topologies
from tabulate import tabulate

from reformer_jax.config import Config
from reformer_jax.errors import UserError
from reformer_jax.runtime import files, outputs
from reformer_jax.runtime.sharding import Placement
from reformer_jax.tools.programs import ASSUMED, TracedStep, has_data, programs

_logger = logging.getLogger(__name__)


class _Chip(NamedTuple):
    accelerator: str
    axes: int
    gibibytes: int


_CHIPS = {
    "v4": _Chip("v4", axes=3, gibibytes=32),
    "v5e": _Chip("v5litepod", axes=2, gibibytes=16),
    "v5p": _Chip("v5p", axes=3, gibibytes=95),
    "v6e": _Chip("v6e", axes=2, gibibytes=32),
    "h100": _Chip("NVIDIA H100", axes=2, gibibytes=80),
}
# The published figures of the SXM card, as the GPU compiler wants them when it has no device to ask.
_H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100" dnn_version_info { major: 9 minor: 10 }
    gpu_device_info {
        cuda_compute_capability { major: 9 minor: 0 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
        l2_cache_size: 52428800 device_memory_size: 85899345920 memory_bandwidth: 3350000000000
    }
"""


def compile_for(config: Config, topology: str, hlo_folder: epath.PathLike | None = None) -> dict[str, Any]:
    """Compiles each stage's step and beam search, and gives their costs by name."""
    folder = outputs.check(hlo_folder, kind="folder") if hlo_folder else None
    devices, chip_bytes = describe_devices(topology)
    placement = Placement.of(config.mesh.data, config.mesh.fsdp, devices)
    data, fsdp = placement.mesh.shape.values()
    _logger.info("Config:   %s", config.name)
    _logger.info("Data:     %s", "the largest batches of the data named" if has_data(config) else ASSUMED)
    _logger.info(
        "Devices:  %d x %s, mesh data %d x fsdp %d", len(devices), devices[0].device_kind, data, fsdp
    )
    costs = {}
    for program in programs(config, placement):
        _logger.info("Compiling %s, which takes up to a few minutes.", program.name)
        compiled = _compile(program, topology)
        if folder:
            files.write_whole(folder / f"{program.name.replace(' ', '_')}.hlo", compiled.as_text().encode())
        memory = compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        held += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
        costs[program.name] = {
            "images": program.images,
            "memory_bytes": held,
            "memory_share": held / chip_bytes,
        }
    return {"topology": topology, "assumed_shapes": not has_data(config), "programs": costs}


def describe_devices(topology: str) -> tuple[list[Any], int]:
    """The devices of a name such as "v5e:4x4", which run nothing, and the bytes of memory that each has."""
    generation, _, shape = topology.partition(":")
    chip = _CHIPS.get(generation)
    if chip is None or not re.fullmatch("x".join([r"[1-9]\d*"] * chip.axes), shape):
        raise UserError(
            f"There is no topology {topology!r}. Write one like v5e:4x4, v6e:2x4, v4:2x2x2 or v5p:4x4x4, or "
            "h100:2x8 for 2 hosts with 8 GPUs each."
        )
    platform, plugin = ("cuda", "jax_cuda12_plugin") if generation == "h100" else ("tpu", "libtpu")
    if importlib.util.find_spec(plugin) is None:
        raise UserError(f"Compiling for {topology} needs its compiler. Install the [{platform}] extra.")
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    for_gpu = {"target_config": _H100, "topology": f"1x{shape}"}
    options = for_gpu if platform == "cuda" else _for_tpu(chip, shape)
    try:
        return topologies.get_topology_desc(topology, platform, **options).devices, chip.gibibytes << 30
    except RuntimeError as error:
        raise UserError(f"The compiler refuses {topology}: {error}. Name another topology.") from None


def _for_tpu(chip: _Chip, shape: str) -> dict[str, str]:
    """Prepares the environment of the TPU compiler, and gives its options."""
    has_two_cores = chip.axes == 3
    cores = math.prod(map(int, shape.split("x"))) * (2 if has_two_cores else 1)
    # Whatever libtpu does not find here, it asks a cloud's metadata host for.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE=f"{chip.accelerator}-{cores}",
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    return {"chip_config_name": "megacore"} if has_two_cores else {}


def _compile(program: TracedStep, topology: str) -> Any:
    try:
        return program.traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"{program.name} does not fit on {topology}: {str(error).splitlines()[0]} Use more chips, a smaller "
            "batch_size, more microbatches, or mesh.fsdp."
        ) from None


def cost_table(report: Mapping[str, Any]) -> str:
    """The report as text."""
    rows = [
        (name, cost["images"], cost["memory_bytes"] / 2**30, f"{math.ceil(100 * cost['memory_share'])}%")
        for name, cost in report["programs"].items()
    ]
    table = tabulate(rows, ["", "images", "GiB a chip", "of its memory"], "plain", floatfmt=".2f")
    shapes = ", at assumed shapes like COCO's" if report["assumed_shapes"] else ""
    return f"Compiled for {report['topology']}{shapes}. Nothing ran.\n{table}"
