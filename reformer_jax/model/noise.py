"""Random numbers as a hash of a seed and an element's position.

Like partitionable threefry, this gives the same numbers on any mesh. It takes far fewer integer
operations, fuses into its consumer, and compiles in a fraction of the time.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer, UInt32


def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def fold(seed: UInt32[Array, "..."], data: Integer[Array, "..."] | int) -> UInt32[Array, "..."]:
    """Random bits for each element of `data`, which serve as seeds in turn."""
    return _scramble(_scramble(jnp.asarray(data, jnp.uint32) + np.uint32(0x9E3779B9)) ^ seed)


def uniform(bits: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Numbers strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


class Noise:
    """The random numbers of one traced function: each call draws fresh ones. Unseeded, it drops nothing."""

    def __init__(self, seed: UInt32[Array, ""] | None = None) -> None:
        self._seed = seed
        self._draws = 0

    def bits(self, shape: Sequence[int]) -> UInt32[Array, "..."]:
        assert self._seed is not None
        self._draws += 1
        return fold(fold(self._seed, self._draws), lax.iota(jnp.uint32, math.prod(shape)).reshape(shape))

    def dropout(self, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
        if self._seed is None or rate == 0:
            return x
        return jnp.where(self.bits(x.shape) >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0)


NO_NOISE = Noise()
