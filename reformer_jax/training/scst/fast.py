"""`policy`'s `roll_out` and `rescore`, with the same results in less time.

Rescoring takes one wide pass in place of a pass a word, and on a CPU it replays the sampler's matmul products.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from reformer_jax.model import speedups
from reformer_jax.model.attention import Memory
from reformer_jax.model.decoder import Decoded, Decoder
from reformer_jax.model.decoding.prefixes import Rules
from reformer_jax.model.decoding.sampling import sample
from reformer_jax.model.inputs import END, PackedCaptions, log_probability
from reformer_jax.training.scst.policy import Method, Policy, with_greedy
from reformer_jax.training.scst.reward import through_end

Products = list[Float[Array, "batch slots _"]]


class Recording(NamedTuple):
    """`Candidates`, with what each of the decoder's `token_layers` gave, by slot of the cache.

    Only a CPU keeps `products`, since only there has that been measured to beat multiplying again.
    """

    tokens: Int[Array, "batch captions max_words"]
    log_probabilities: Float[Array, "batch captions"]
    products: Products


def fits(decoder: Decoder, method: Method) -> bool:
    """A variant may draw its dropout in any shape, so it gets the same masks only in the same steps."""
    return not (method.dropout and decoder.has_variant)


def roll_out(decoder: Decoder, memory: Memory, seeds: UInt32[Array, " batch"], method: Method) -> Recording:
    """The greedy caption shares the samples' pass, unless they have dropout."""
    shares_pass = method.greedy_baseline and not method.dropout
    quick = speedups.for_decoding(decoder)
    speakers = [(_Recorder(quick, seeds if method.dropout else None), memory)]
    drawn, [(_, products)] = sample(speakers, seeds, method.samples, Rules(), with_greedy=shares_pass)
    if method.greedy_baseline and not shares_pass:
        drawn = with_greedy(drawn, quick, memory, seeds)
    return Recording(*drawn, products)


def rescore(
    decoder: Decoder, memory: Memory, seeds: UInt32[Array, " batch"], drawn: Recording, method: Method
) -> Float[Array, "batch samples"]:
    """Without dropout the sampler's own values stand, and the gradient takes the narrowest width that fits."""
    samples, (_, hypotheses, length) = method.samples, drawn.tokens.shape
    if method.dropout:
        return _in_their_slots(decoder, memory, drawn, samples, seeds)
    full = samples * length
    widths = [*(width for width in method.widths if width < full), full]
    leaves, structure = jax.tree.flatten((decoder, memory))
    floats = {place: leaf for place, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)}
    others = {place: leaf for place, leaf in enumerate(leaves) if place not in floats}

    def weighted_sum(width: int, floats: dict[int, Array], fixed: Any, weights: Array) -> Array:
        others, drawn, packed = fixed
        decoder, memory = jax.tree.unflatten(structure, [(floats | others)[i] for i in range(len(leaves))])
        # At the full width packing would save nothing, and would move the products.
        if width == full and samples == hypotheses:
            return (weights * _in_their_slots(decoder, memory, drawn, samples, None)).sum()
        captions, owners = jax.tree.map(lambda x: x[:, :width], packed)
        slots = jnp.maximum(captions.positions, 0) * hypotheses + owners
        pick = jax.vmap(lambda rows, slots: rows.at[slots].get(mode="promise_in_bounds"))
        logits = replaying(decoder, [pick(x, slots) for x in drawn.products])(memory, captions).logits
        of_tokens = jnp.where(captions.mask, jnp.take_along_axis(weights, owners, axis=1), 0)
        return (of_tokens * log_probability(logits, captions.targets)).sum()

    captions, owners = pack(through_end(drawn.tokens[:, :samples]))
    choice = (captions.mask.sum(axis=1).max() > jnp.array(widths)).sum()
    branches = [functools.partial(weighted_sum, width) for width in widths]
    values = drawn.log_probabilities[:, :samples]
    return _with_gradient(branches, values, choice, floats, (others, drawn, (captions, owners)))


def _in_their_slots(
    decoder: Decoder,
    memory: Memory,
    drawn: Recording,
    samples: int,
    dropout_seeds: UInt32[Array, " batch"] | None,
) -> Float[Array, "batch samples"]:
    """One pass, with each token where `Prefixes` had it in the cache, and so with the masks that it had there."""
    by_step = through_end(drawn.tokens[:, :samples]).swapaxes(1, 2)
    targets = by_step.reshape(len(by_step), -1)
    inputs = jnp.pad(jnp.maximum(targets, END), [(0, 0), (samples, 0)], constant_values=END)[:, :-samples]
    steps, owners = jnp.divmod(jnp.arange(targets.shape[1]), samples)
    own_past = (owners == owners[:, None]) & (steps <= steps[:, None])
    visible = jnp.broadcast_to(own_past, (len(targets), *own_past.shape))
    policy = Policy(replaying(decoder, drawn.products), dropout_seeds)
    logits = policy.extend(memory, inputs, steps[None], visible, cache=None, slot=jnp.int32(0)).logits
    return jnp.where(targets >= 0, log_probability(logits, targets), 0).reshape(by_step.shape).sum(axis=1)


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


def replaying(decoder: Decoder, products: Products) -> Decoder:
    """The decoder for one pass over the tokens that gave these products. It multiplies only for its gradient."""
    matmuls: list[speedups.Matmul] = [functools.partial(speedups.dot_general, known=x) for x in products]
    return speedups.with_matmuls(decoder, matmuls) if products else decoder


class _Recorder(Policy):
    """Its cache is the decoder's, and the products."""

    @property
    def _layers(self) -> list[Any]:
        return speedups.token_layers(self.decoder) if speedups.is_tuned(self.decoder) else []

    def empty_cache(self, batch: int, slots: int) -> tuple[Any, Products]:
        def empty(layer: Any) -> Array:
            if layer is self.decoder:
                return jnp.zeros((batch, slots, len(layer.output_bias[...])), jnp.float32)
            return jnp.zeros((batch, slots, layer.out_features), layer.dtype)

        return super().empty_cache(batch, slots), [empty(layer) for layer in self._layers]

    def extend(
        self, memory: Memory, tokens: Array, positions: Array, visible: Array, cache: Any, slot: Array
    ) -> Decoded:
        key_values, products = cache[0], list(cache[1])

        def recorded(index: int, matmul: speedups.Matmul, *arguments: Any, **options: Any) -> Array:
            product = matmul(*arguments, **options)
            products[index] = lax.dynamic_update_slice_in_dim(products[index], product, slot, axis=1)
            return product

        matmuls: list[speedups.Matmul] = [
            functools.partial(recorded, index, layer.dot_general) for index, layer in enumerate(self._layers)
        ]
        decoder = speedups.with_matmuls(self.decoder, matmuls) if matmuls else self.decoder
        policy = Policy(decoder, self.dropout_seeds)
        decoded = policy.extend(memory, tokens, positions, visible, key_values, slot)
        return decoded._replace(cache=(decoded.cache, products))  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_gradient(
    branches: Sequence[Callable[..., Array]], values: Array, choice: Array, varied: Any, fixed: Any
) -> Array:
    """`values`, whose weighted sum has the gradient of `branches[choice](varied, fixed, weights)`.

    It is taken inside that branch. From outside, every branch would write all the others' activations as zeros.
    """
    return values


def _gradient(branches: Sequence[Callable[..., Array]], saved: Any, weights: Array) -> tuple[Any, ...]:
    choice, varied, fixed = saved
    return None, None, lax.switch(choice, [jax.grad(f) for f in branches], varied, fixed, weights), None


_with_gradient.defvjp(lambda _, values, *saved: (values, saved), _gradient)
