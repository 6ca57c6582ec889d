"""TPU slices by name, and the published peaks of their chips."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from reformer_jax.errors import UserError


class Chip(NamedTuple):
    """Rates are per second. `link` is one direction of one link between chips."""

    accelerator: str
    axes: int
    memory: float
    flops: float  # in bfloat16
    memory_rate: float
    link: float


CHIPS = {
    "v4": Chip("v4", 3, 32 * 2**30, 275e12, 1.23e12, 45e9),
    "v5e": Chip("v5litepod", 2, 16 * 2**30, 197e12, 0.82e12, 45e9),
    "v5p": Chip("v5p", 3, 95 * 2**30, 459e12, 2.46e12, 90e9),
    "v6e": Chip("v6e", 2, 32 * 2**30, 918e12, 1.64e12, 90e9),
}


def describe_slice(name: str) -> tuple[Chip, list[Any]]:
    """The chip and the devices of a name such as "v5e:4x4". They can be compiled for, and run nothing."""
    generation, _, shape = name.partition(":")
    chip = CHIPS.get(generation)
    if chip is None or not re.fullmatch("x".join([r"[1-9]\d*"] * chip.axes), shape):
        raise UserError(
            f"There is no topology {name!r}. Write one like v5e:4x4, v6e:2x4, v4:2x2x2 or v5p:4x4x4."
        )
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("Compiling for a TPU needs its compiler. Install the [tpu] extra.")
    has_two_cores = chip.axes == 3
    cores = math.prod(map(int, shape.split("x"))) * (1 + has_two_cores)
    # Whatever libtpu does not find here, it asks a cloud's metadata host for.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_WORKER_ID="0",
        TPU_ACCELERATOR_TYPE=f"{chip.accelerator}-{cores}",
        JAX_PLATFORMS="cpu",
    )
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    jax.config.update("jax_platforms", "cpu")
    options = {"chip_config_name": "megacore"} if has_two_cores else {}
    try:
        return chip, topologies.get_topology_desc(name, platform="tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"The TPU compiler refuses {name}: {error}. Name another topology.") from None
