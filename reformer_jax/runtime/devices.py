"""What depends on the machine: the matmul type, which GPUs a process takes, and how memory is allocated."""

import contextlib
import ctypes
import importlib.util
import os
import platform as host
import re
import subprocess

import jax
import jax.numpy as jnp

from reformer_jax.errors import UserError

_CPU_BFLOAT16_WIDTH = 128  # The narrowest model that was timed. A narrower one's steps are quick anyway.


def matmul_dtype(precision: str, platform: str | None = None, width: int = _CPU_BFLOAT16_WIDTH) -> jnp.dtype:
    """The type of matmul inputs: "auto" is bfloat16 where the hardware has it, and float32 elsewhere."""
    if precision == "auto":
        precision = "bfloat16" if _gains_by_bfloat16(platform or jax.default_backend(), width) else "float32"
    if precision not in ("float32", "bfloat16"):
        raise UserError(f"There is no precision {precision!r}. Use auto, float32 or bfloat16.")
    return jnp.dtype(precision)


def _gains_by_bfloat16(platform: str, width: int) -> bool:
    """NVIDIA's GPUs have it from compute capability 8.0, after the T4 and the V100. AMD's give a name there."""
    if platform == "cpu":
        return width >= _CPU_BFLOAT16_WIDTH and bool(_cpu_flags() & {"avx512_bf16", "amx_bf16"})
    if platform != "gpu":
        return True
    capabilities = (str(getattr(device, "compute_capability", "")) for device in jax.devices())
    return not any(re.fullmatch(r"[1-7]\.\d+", capability) for capability in capabilities)


def photograph_dtype(takes_int8: bool = True) -> jnp.dtype:
    """Of the networks that read photographs: the quickest that an x86 processor has instructions for."""
    if jax.default_backend() != "cpu":
        return jnp.dtype("float32")
    has_kernels = jax.__version_info__ >= (0, 10, 2)
    if takes_int8 and has_kernels and _cpu_flags() & {"avx512_vnni", "amx_bf16"} == {"avx512_vnni"}:
        return jnp.dtype("int8")
    return matmul_dtype("auto")


def _cpu_flags() -> set[str]:
    """Linux's names for its instruction sets. Arm's are not timed, so nothing asks for them."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as about:
        return set(about.read().split())
    return set()


def installed_gpus() -> list[str]:
    """NVIDIA's line for each of this machine's, with its UUID. Asking JAX would start it, on all of them."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60).stdout
        return re.findall(r"(?m)^GPU .*", listing)
    return []


def take_gpus(place: int, sharers: int | None = None) -> None:
    """Keeps this process, one of `sharers` on its machine, to its part of the GPUs. Call it before JAX starts.

    Without `sharers` it takes one. A choice by Slurm or JAX_LOCAL_DEVICE_IDS stands.
    """
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(installed_gpus() if chosen is None else chosen.split(","))
    if count > 1 and sharers != 1 and jax.config.values["jax_cuda_visible_devices"] == "all":
        each = max(count // (sharers or count), 1)
        mine = [(place * each + offset) % count for offset in range(each)]
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, mine)))


def keep_freed_memory(several_hosts: bool = False) -> None:
    """Makes glibc reuse large blocks, on a machine without an accelerator. Call it before JAX starts.

    XLA allocates a CPU step's scratch space anew at every step. By default those are fresh pages from the
    kernel, and faulting them in takes a third of the step.
    """
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if host.libc_ver()[0] != "glibc" or (has_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"):
        return
    mallopt, trim_threshold, mmap_max, arena_max = ctypes.CDLL(None).mallopt, -1, -4, -8
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)
    # Only the main thread's arena keeps such blocks, so steps start on that thread where they can. Elsewhere all
    # threads must share that arena, which slows compiling.
    flags = os.environ.get("XLA_FLAGS", "")
    several_devices = jax.config.values["jax_num_cpu_devices"] > 1 or "device_count" in flags
    if several_hosts or several_devices or "JAX_CPU_ENABLE_ASYNC_DISPATCH" in os.environ:
        mallopt(arena_max, 1)
    else:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
