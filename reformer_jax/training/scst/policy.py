"""The loss whose gradient is the policy gradient of sampled captions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from reformer_jax.data.regions import round_up
from reformer_jax.model.attention import Memory
from reformer_jax.model.decoder import Decoder
from reformer_jax.model.inputs import END, PackedCaptions, log_probability
from reformer_jax.model.speedups import has_variant
from reformer_jax.training.scst.fast import Rollout, masks, replaying
from reformer_jax.training.scst.reward import through_end


def advantages(rewards: Float[Array, "batch captions"], samples: int) -> Float[Array, "batch samples"]:
    """Against the greedy caption, if one follows the samples, and otherwise against the mean of the others."""
    if rewards.shape[1] > samples:
        return rewards[:, :samples] - rewards[:, samples:]
    return rewards - (rewards.sum(axis=1, keepdims=True) - rewards) / (samples - 1)


def policy_loss(
    decoder: Decoder, memory: Memory, drawn: Rollout, advantage: Float[Array, "batch samples"], buckets: int
) -> Float[Array, ""]:
    """The sum of -advantage x log-probability. Its gradient takes one pass, at the narrowest of `buckets` widths."""
    samples, hypotheses = advantage.shape[1], drawn.tokens.shape[1]
    full = samples * drawn.tokens.shape[2]
    widths = sorted({min(round_up(int(full * 0.8**i), 4), full) for i in range(buckets)})
    captions, owners = pack(through_end(drawn.tokens[:, :samples]))
    leaves, structure = jax.tree.flatten((decoder, memory))
    floats = {place: leaf for place, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)}
    others = {place: leaf for place, leaf in enumerate(leaves) if place not in floats}

    def loss(width: int, floats: dict[int, Array], fixed: Any, scale: Array) -> Array:
        others, drawn, advantage, packed = fixed
        decoder, memory = jax.tree.unflatten(structure, [(floats | others)[i] for i in range(len(leaves))])
        # At the full width packing would save nothing, and would move the products.
        if width == full and samples == hypotheses:
            return -(scale * advantage * rescore(decoder, memory, drawn, samples, None)).sum()
        captions, owners = jax.tree.map(lambda x: x[:, :width], packed)
        weights = jnp.where(captions.mask, jnp.take_along_axis(scale * advantage, owners, axis=1), 0)
        slots = jnp.maximum(captions.positions, 0) * hypotheses + owners
        pick = jax.vmap(lambda rows, slots: rows.at[slots].get(mode="promise_in_bounds"))
        logits = replaying(decoder, [pick(x, slots) for x in drawn.products])(memory, captions).logits
        return -(weights * log_probability(logits, captions.targets)).sum()

    value = -(advantage * drawn.log_probabilities[:, :samples]).sum()
    choice = (captions.mask.sum(axis=1).max() > jnp.array(widths)).sum()
    branches = [functools.partial(loss, width) for width in widths]
    return _with_gradient(branches, value, choice, floats, (others, drawn, advantage, (captions, owners)))


def rescore(
    decoder: Decoder,
    memory: Memory,
    drawn: Rollout,
    samples: int,
    dropout_seeds: UInt32[Array, " batch"] | None,
) -> Float[Array, "batch samples"]:
    """The samples' log-probabilities, with each token in its slot of the cache, which `Prefixes` lays out.

    There it has the very dropout masks that it was drawn with. Others would bias the gradient.
    """
    by_step = through_end(drawn.tokens[:, :samples]).swapaxes(1, 2)
    targets = by_step.reshape(len(by_step), -1)
    inputs = jnp.pad(jnp.maximum(targets, END), [(0, 0), (samples, 0)], constant_values=END)[:, :-samples]
    steps, owners = jnp.divmod(jnp.arange(targets.shape[1]), samples)
    own_past = (owners == owners[:, None]) & (steps <= steps[:, None])
    tokens = inputs, steps[None], jnp.broadcast_to(own_past, (len(targets), *own_past.shape))
    if dropout_seeds is not None and has_variant(decoder):
        logits = _step_by_step(decoder, memory, tokens, dropout_seeds, samples)
    else:
        rngs = None if dropout_seeds is None else masks(decoder, dropout_seeds)
        logits = replaying(decoder, drawn.products).extend(memory, *tokens, rngs=rngs).logits
    return jnp.where(targets >= 0, log_probability(logits, targets), 0).reshape(by_step.shape).sum(axis=1)


def _step_by_step(
    decoder: Decoder, memory: Memory, tokens: Any, seeds: UInt32[Array, " batch"], samples: int
) -> Float[Array, "batch slots words"]:
    """For a variant, which may draw random numbers in any shape, and so gets the same ones only in the same calls."""
    batch, slots = tokens[0].shape

    def step(cache: Any, slot: Int[Array, ""]) -> tuple[Any, Array]:
        inputs, positions, visible = (lax.dynamic_slice_in_dim(x, slot, samples, axis=1) for x in tokens)
        decoded = decoder.extend(
            memory, inputs, positions[:, :1], visible, cache, slot, masks(decoder, seeds, slot)
        )
        return decoded.cache, decoded.logits

    _, logits = lax.scan(step, decoder.empty_cache(batch, slots), jnp.arange(0, slots, samples))
    return logits.swapaxes(0, 1).reshape(batch, slots, -1)


def pack(tokens: Int[Array, "batch captions length"]) -> tuple[PackedCaptions, Int[Array, "batch tokens"]]:
    """Lays each image's -1-padded captions end to end, and says which caption each token came from."""
    batch, count, length = tokens.shape
    lengths = (tokens >= 0).sum(axis=-1)
    ends, slots = lengths.cumsum(axis=1), jnp.arange(count * length)
    owners = jnp.minimum((slots[:, None] >= ends[:, None]).sum(axis=-1), count - 1)
    positions = slots - jnp.take_along_axis(ends - lengths, owners, axis=1)
    targets = jnp.take_along_axis(tokens.reshape(batch, -1), owners * length + positions, axis=1, mode="clip")
    filled = slots < ends[:, -1:]
    return PackedCaptions(jnp.where(filled, targets, END), jnp.where(filled, positions, -1)), owners


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(
    branches: Sequence[Callable[..., Array]], value: Array, choice: Array, varied: Any, fixed: Any
) -> Array:
    """`value`, with the gradient of `branches[choice](varied, fixed, scale)`, taken inside that branch.

    Differentiated from outside, every branch would write the activations of all the others as zeros.
    """
    return value


def _gradient(branches: Sequence[Callable[..., Array]], saved: Any, scale: Array) -> tuple[Any, ...]:
    choice, varied, fixed = saved
    return None, None, lax.switch(choice, [jax.grad(f) for f in branches], varied, fixed, scale), None


_with_gradient.defvjp(lambda _, value, *saved: (value, saved), _gradient)
