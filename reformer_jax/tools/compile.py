"""What each program would cost a chip. Memory is the compiler's own figure; the time is a roofline estimate."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from reformer_jax.config import Config
from reformer_jax.errors import UserError
from reformer_jax.runtime import files
from reformer_jax.runtime.sharding import Placement
from reformer_jax.tools.programs import ASSUMED, Program, has_data, programs
from reformer_jax.tools.topology import Chip, describe_slice
from reformer_jax.tools.traffic import read_traffic

_logger = logging.getLogger(__name__)


def compile_for(config: Config, topology: str, hlo_folder: epath.PathLike | None = None) -> dict[str, Any]:
    """Compiles each stage's step and beam search, and gives their costs by name."""
    chip, devices = describe_slice(topology)
    placement = Placement.of(config.mesh.data, config.mesh.fsdp, devices)
    _logger.info("Config:   %s", config.name)
    _logger.info("Data:     %s", "the largest batches of the data named" if has_data(config) else ASSUMED)
    _logger.info(
        "Devices:  %d x %s, mesh data %d x fsdp %d",
        len(devices),
        devices[0].device_kind,
        *placement.mesh.shape.values(),
    )
    costs = {}
    for program in programs(config, placement):
        _logger.info("Compiling %s, which takes up to a few minutes.", program.name)
        compiled = _compile(program, topology)
        hlo = compiled.as_text() or ""
        if hlo_folder:
            files.write_whole(epath.Path(hlo_folder) / f"{program.name.replace(' ', '_')}.hlo", hlo.encode())
        costs[program.name] = _costs(program, compiled, hlo, chip, placement.size)
        _logger.debug("%s", costs[program.name])
    return {"topology": topology, "assumed_shapes": not has_data(config), "programs": costs}


def _compile(program: Program, topology: str) -> jax.stages.Compiled:
    try:
        return program.traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"{program.name} does not fit on {topology}: {str(error).splitlines()[0]} Use more chips, a smaller "
            "batch_size, more microbatches, or mesh.fsdp."
        ) from None


def _costs(program: Program, compiled: Any, hlo: str, chip: Chip, chips: int) -> dict[str, Any]:
    memory, counted, traffic = compiled.memory_analysis(), compiled.cost_analysis(), read_traffic(hlo)
    # The compiler counts a loop's body once. The optimizer, outside the microbatch loop, is overcounted.
    repeats = program.microbatches
    more_flops, more_bytes = _later_words(program, program.images // chips // repeats)
    flops = repeats * (counted["flops"] + more_flops)
    accessed = repeats * (counted["bytes accessed"] + more_bytes)
    sent = sum(traffic.by_kind.values()) + (repeats - 1) * traffic.in_loops
    # A ring that runs both ways. An all-reduce goes round it twice.
    on_ring = sent * (1 + traffic.by_kind.get("all-reduce", 0) / max(sum(traffic.by_kind.values()), 1))
    seconds = {
        "compute": flops / chip.flops,
        "memory": accessed / chip.memory_rate,
        "links": on_ring / (2 * chip.link),
    }
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    held += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return {
        "images": program.images,
        "memory_bytes": held,
        "memory_share": held / chip.memory,
        "flops": flops,
        "bytes_accessed": accessed,
        "collective_bytes": sent,
        "collectives": traffic.by_kind,
        "collective_bytes_in_loops": traffic.in_loops,
        "host_transfers": traffic.host_transfers,
        "estimated_seconds": max(seconds.values()),
        "bound_by": max(seconds, key=seconds.__getitem__),
    }


def _later_words(program: Program, images: int) -> tuple[float, float]:
    """The FLOPs and bytes of decoding every word after the first, in bfloat16, if no caption ends early."""
    if not program.hypotheses:
        return 0, 0
    model, words, rows = program.card.config, program.card.word_count, images * program.hypotheses
    # A layer has four square maps for attention to words, two for regions, and the feed-forward pair.
    weights = model.width * (model.decoder_layers * (6 * model.width + 2 * model.ffn_width) + words)
    slots = model.max_words * program.hypotheses + program.regions
    cache = 2 * model.decoder_layers * slots * model.width
    flops, accessed = 2 * rows * (weights + cache), 2 * (weights + images * cache) + 8 * rows * words
    return (model.max_words - 1) * flops, (model.max_words - 1) * accessed


def cost_table(report: Mapping[str, Any]) -> str:
    """The report as text."""
    rows = [["", "images", "memory", "GFLOPs", "collectives", "host transfers", "estimated step"]]
    rows += [
        [
            name,
            str(cost["images"]),
            f"{cost['memory_bytes'] / 2**30:.2f} GiB ({math.ceil(100 * cost['memory_share'])}%)",
            f"{cost['flops'] / 1e9:,.1f}",
            f"{cost['collective_bytes'] / 1e6:,.1f} MB",
            str(cost["host_transfers"]),
            f"{1e3 * cost['estimated_seconds']:.1f} ms ({cost['bound_by']})",
        ]
        for name, cost in report["programs"].items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    shapes = ", at assumed shapes like COCO's" if report["assumed_shapes"] else ""
    return "\n".join(
        [
            f"For each chip of {report['topology']}{shapes}:",
            *lines,
            "Nothing ran. The step time is a roofline estimate from peak rates, with what bounds it.",
        ]
    )
