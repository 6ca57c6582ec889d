"""The tests compile with flags that save time. What depends on the compiler needs the product's own."""

import os
from unittest import mock

import jax

from reformer_jax.model.speedups import cpu_compiler_options


def jit(function):
    with mock.patch.dict(os.environ, XLA_FLAGS=""):
        options = cpu_compiler_options()
    if "xla_cpu_use_fusion_emitters" in os.environ["XLA_FLAGS"]:
        options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(function, compiler_options=options)
