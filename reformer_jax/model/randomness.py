"""Random numbers that cost less than JAX's own. docs/results.md has the gains."""

import functools
import math
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Key, UInt32


def categorical(key: Key[Array, ""], logits: Float[Array, "rows words"]) -> Int[Array, " rows"]:
    """Draws a block of words, then a word in it. That is exact, and takes 2 sqrt(words) random numbers a row."""
    rows, words = logits.shape
    size = math.isqrt(words - 1) + 1
    padded = jnp.pad(logits, [(0, 0), (0, size * size - words)], constant_values=-jnp.inf)
    blocks, (first, second) = padded.reshape(rows, size, size), jax.random.split(key)
    block = jax.random.categorical(first, jax.nn.logsumexp(blocks, axis=-1))
    within = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
    return block * size + jax.random.categorical(second, within)


def random_key(seed: ArrayLike) -> Key[Array, ""]:
    """A key for `jax.random` whose bits are a hash of the seed and each element's position.

    Like threefry, it gives the same numbers on any mesh. It serves on every platform, so that a run which
    moves to another keeps its random numbers.
    """
    return jax.random.key(seed, impl=_HASH)


def key_by_slot(seeds: ArrayLike, first_slot: ArrayLike) -> Key[Array, ""]:
    """A key for arrays of images, each with a seed, whose last axis but one is tokens from `first_slot` on.

    An image's slot gets the same bits whichever others are drawn with it. So one pass over all tokens has the
    dropout masks that decoding had step by step, on any mesh.
    """
    hashed = _fold_in(_scramble(jnp.asarray(seeds, jnp.uint32).ravel()), np.uint32(2**32 - 1))
    data = jnp.append(hashed, jnp.asarray(first_slot, jnp.uint32))
    return jax.random.wrap_key_data(data, impl=_by_slot(len(hashed)))


def _scramble(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half of the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _fold_in(key: Array, data: ArrayLike) -> Array:
    return _scramble(_scramble(jnp.asarray(data, jnp.uint32) + np.uint32(0x9E3779B9)) ^ key)


def _bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    return _hashed(key[0], width, lax.iota(jnp.uint32, math.prod(shape)).reshape(shape))


def _bits_by_slot(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    images, first_slot, of_image = key[:-1], key[-1], shape[1:]
    if shape[:1] != images.shape:  # A variant may draw once for all images.
        images, of_image = images[:1], shape
    *outer, slots, columns = (1, 1, *of_image)
    a_slot = math.prod(outer) * columns
    within = lax.iota(jnp.uint32, a_slot).reshape(-1, 1, columns)
    positions = (first_slot + lax.iota(jnp.uint32, slots)[:, None]) * np.uint32(a_slot) + within
    return _hashed(images[:, None, None, None], width, positions).reshape(shape)


def _hashed(key: Array, width: int, positions: Array) -> Array:
    if width == 64:
        return _fold_in(key, positions).astype(jnp.uint64) << 32 | _fold_in(~key, positions)
    return _fold_in(key, positions).astype(f"uint{width}")


@functools.cache
def _by_slot(images: int) -> Any:
    """Its keys hold a hash for each image, and then the first slot."""

    def fold_in(key: Array, data: ArrayLike) -> Array:
        return jnp.append(_fold_in(key[:-1], data), key[-1])

    def split(key: Array, shape: tuple[int, ...]) -> Array:
        return jax.vmap(fold_in, (None, 0))(key, jnp.arange(math.prod(shape))).reshape(*shape, -1)

    return jax.extend.random.define_prng_impl(
        key_shape=(images + 1,),
        seed=lambda seed: jnp.full(images + 1, seed, jnp.uint32),
        split=split,
        random_bits=_bits_by_slot,
        fold_in=fold_in,
        name=f"slot_hash_{images}",
        tag="slot",
    )


_HASH: Any = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: _scramble(seed.astype(jnp.uint32))[None],
    split=lambda key, shape: _bits(key, 32, shape)[..., None],
    random_bits=_bits,
    fold_in=_fold_in,
    name="position_hash",
    tag="hash",
)
