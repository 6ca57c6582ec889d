"""Sampling, and greedy decoding as its noiseless case."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int, UInt32

from reformer_jax.decoding.cache import Prefixes
from reformer_jax.model.decoder import Decoder, Memory
from reformer_jax.model.inputs import END
from reformer_jax.model.noise import fold, uniform


def sample(
    decoder: Decoder, memory: Memory, seeds: UInt32[Array, " batch"], samples: int, with_greedy: bool = False
) -> Int[Array, "batch captions max_words"]:
    """Draws captions, END from their end on. `with_greedy` adds the greedy one last, in the same pass.

    An image's samples depend on its own seed alone, not on its batch or device.
    """
    captions = samples + with_greedy
    caption_seeds = fold(seeds[:, None], jnp.arange(captions))
    is_sampled = jnp.arange(captions)[:, None] < samples
    State = tuple[Prefixes, Bool[Array, "batch captions"]]

    def unfinished(state: State) -> Bool[Array, ""]:
        prefixes, ended = state
        return (prefixes.length < decoder.config.max_words) & ~ended.all()

    def step(state: State) -> State:
        prefixes, ended = state
        prefixes, logits = prefixes.advance(decoder, memory)
        if samples:
            bits = fold(fold(caption_seeds, prefixes.length)[..., None], jnp.arange(logits.shape[-1]))
            logits += jnp.where(is_sampled, -jnp.log(-jnp.log(uniform(bits))), 0)  # Gumbel-max
        words = jnp.where(ended, END, logits.argmax(axis=-1))
        return prefixes.append(words), words == END

    start = Prefixes.start(decoder, len(seeds), captions), jnp.zeros(caption_seeds.shape, bool)
    return lax.while_loop(unfinished, step, start)[0].tokens


def greedy(decoder: Decoder, memory: Memory) -> Int[Array, "batch max_words"]:
    """The likeliest word at every step. As in ORT's code, that may be the unknown word."""
    return sample(decoder, memory, jnp.zeros(len(memory.mask), jnp.uint32), samples=0, with_greedy=True)[:, 0]
