"""A step reuses the scratch space of the one before, in a new process for each number of devices."""

import os
import platform
import statistics
import subprocess
import sys

import pytest

STEPS = """
import resource, sys, jax, jax.numpy as jnp
from reformer_jax.runtime.devices import keep_freed_memory
from reformer_jax.runtime.sharding import Placement

if sys.argv[1] == "kept":
    keep_freed_memory()
x = jax.device_put(jnp.ones((4608, 8)), Placement.of().by_image)  # Past glibc's 32 MB on each device.
step = jax.jit(lambda x: (x @ x.T) @ x)
for _ in range(24):  # The heap takes several steps to settle.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def share_of_new_pages(devices, memory):
    """In the median of the last ten steps, against the first step."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": devices}
    printed = subprocess.check_output([sys.executable, "-c", STEPS, memory], env=environment)
    first, *later = map(int, printed.split())
    return statistics.median(later[-10:]) / first


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("devices", ["1", "2"])
def test_later_steps_touch_no_new_pages(devices):
    assert share_of_new_pages(devices, "kept") < 0.1 < share_of_new_pages(devices, "returned")
