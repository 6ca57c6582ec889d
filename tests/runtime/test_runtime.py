"""Choices that depend on an accelerator, with stand-ins for what JAX says of it."""

from types import SimpleNamespace

import jax
import pytest
from jax._src import compilation_cache

from reformer_jax.runtime import caches, devices


@pytest.mark.parametrize(
    ("platform", "capabilities", "expected"),
    [
        ("cpu", [], "float32"),
        ("tpu", [], "bfloat16"),
        ("gpu", ["7.5"], "float32"),  # T4
        ("gpu", ["7.0"], "float32"),  # V100
        ("gpu", ["8.0"], "bfloat16"),  # A100
        ("gpu", ["10.0"], "bfloat16"),  # B200
        ("gpu", ["8.9", "7.5"], "float32"),
        ("gpu", ["gfx90a"], "bfloat16"),
    ],
)
def test_auto_is_bfloat16_only_where_the_hardware_has_it(platform, capabilities, expected, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_flags", lambda: {"avx2"})
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "devices", lambda: [SimpleNamespace(compute_capability=c) for c in capabilities])
    assert devices.matmul_dtype("auto") == devices.matmul_dtype("auto", platform) == expected
    assert devices.matmul_dtype("bfloat16") == "bfloat16"


@pytest.mark.parametrize(
    ("flags", "of_models", "of_siglip", "of_dinov2"),
    [
        ("avx2", "float32", "float32", "float32"),  # Zen 3
        ("avx512_vnni", "float32", "int8", "float32"),  # Ice Lake
        ("avx512_vnni avx512_bf16", "bfloat16", "int8", "bfloat16"),  # Zen 5
        ("avx512_vnni avx512_bf16 amx_bf16", "bfloat16", "bfloat16", "bfloat16"),  # Sapphire Rapids
    ],
)
def test_auto_follows_a_processors_instructions(flags, of_models, of_siglip, of_dinov2, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_flags", lambda: set(flags.split()))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert devices.matmul_dtype("auto", width=256) == of_models
    assert devices.matmul_dtype("auto", width=64) == devices.matmul_dtype("float32") == "float32"
    assert (devices.photograph_dtype(), devices.photograph_dtype(takes_int8=False)) == (of_siglip, of_dinov2)


@pytest.mark.parametrize(
    ("platform", "several", "cached"), [("gpu", True, False), ("gpu", False, True), ("tpu", True, True)]
)
def test_several_gpu_processes_all_compile(platform, several, cached, monkeypatch):
    backend = jax.devices()[0].client
    assert compilation_cache.is_cache_used(backend)  # JAX remembers this answer.
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: several)
    try:
        caches.enable_compilation_cache()
        assert compilation_cache.is_cache_used(backend) == cached
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()
