"""What depends on the machine: caches and the matmul type."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp


def cache_folder() -> Path:
    """Where this machine keeps whatever can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reformer-jax"
    return Path(os.environ.get("REFORMER_JAX_CACHE") or default)


def enable_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a place for them already."""
    if getattr(jax.config, "jax_compilation_cache_dir", None) is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def matmul_dtype(precision: str, platform: str | None = None) -> jnp.dtype:
    """The type of matmul inputs: "auto" is bfloat16 on an accelerator and float32 on a CPU."""
    if precision == "auto":
        precision = "float32" if (platform or jax.default_backend()) == "cpu" else "bfloat16"
    return jnp.dtype(precision)


def compiler_options(platform: str) -> dict[str, str]:
    """For training steps. A CPU's compiler drops the barriers of `model.matmul` unless told to keep them."""
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if platform == "cpu" else {}
