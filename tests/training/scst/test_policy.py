"""`policy` gives the policy gradient, and `fast` gives what `policy` does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from reformer_jax.model import CrossAttention, Encoder, Network, PackedCaptions
from reformer_jax.training.scst import fast, policy
from reformer_jax.training.scst.policy import Method
from reformer_jax.training.scst.reward import through_end
from tests import product_flags, tiny

SEEDS = np.array([5, 6, 7], np.uint32)
ADVANTAGE = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)


class GatingEncoder(Encoder):
    def __init__(self, card, rngs):
        super().__init__(card, rngs)
        self.gate = nnx.Linear(card.config.width, 1, rngs=rngs)

    def __call__(self, regions, rngs=None):
        encoded = super().__call__(regions, rngs)
        return encoded._replace(
            extras={"gates": self.gate(encoded.embedded)[..., 0], "labels": regions.labels}
        )


class GatedAttention(CrossAttention):
    def __call__(self, x, source, memory, rngs):
        gates = memory.extras["gates"] * (memory.extras["labels"] > 1)
        return super().__call__(x, source, memory, rngs, gates[:, None, None])


SMALL = tiny.card(words=5, encoder_layers=1, decoder_layers=2, box_attention=False, dropout=0.3)
GATED = SMALL.replace(decoder_layers=1, encoder=GatingEncoder, cross_attention=GatedAttention)


def parts(card, weights, platform=None):
    network = Network.bind(card, weights, platform=platform)
    return network.decoder, network.decoder.memory(network.encoder(tiny.regions([4, 2, 0], 4)))


def loss_and_gradient(path, card, method, platform=None):
    def loss(weights):
        decoder, memory = parts(card, weights, platform)
        drawn = path.roll_out(*jax.lax.stop_gradient((decoder, memory)), SEEDS, method)
        if platform:
            assert drawn.products, "there is something to replay"
        return policy.loss(ADVANTAGE, path.rescore(decoder, memory, SEEDS, drawn, method)), drawn.tokens

    return jax.value_and_grad(loss, has_aux=True)


def assert_close(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=3e-4, rtol=1e-4), found, expected)


def test_baselines():
    # Rewards 1, 2 and 6 against the means of the others, 4, 3.5 and 1.5, or against a greedy 4.
    assert policy.advantages(jnp.array([[1.0, 2.0, 6.0]]), Method(3)).tolist() == [[-3, -1.5, 4.5]]
    greedy = Method(3, greedy_baseline=True)
    assert policy.advantages(jnp.array([[1.0, 2.0, 6.0, 4.0]]), greedy).tolist() == [[-3, -2, 2]]


def test_the_policy_gradient_is_that_of_weighted_cross_entropy_also_through_a_new_field():
    def cross_entropy(weights, tokens):
        """Each sample in a row of its own."""
        decoder, memory = parts(GATED, weights)
        rows = tokens.reshape(9, 6)
        captions = PackedCaptions(jnp.maximum(rows, 0), jnp.where(rows >= 0, jnp.arange(6), -1))
        logits = decoder(jax.tree.map(lambda x: x.repeat(3, axis=0), memory), captions).logits
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, captions.targets)
        return (ADVANTAGE.reshape(9, 1) * losses * captions.mask).sum()

    weights = tiny.weights(GATED)
    (loss, tokens), gradient = jax.jit(loss_and_gradient(policy, GATED, Method(3)))(weights)
    tokens = through_end(tokens)
    assert len(np.unique((tokens >= 0).sum(axis=-1))) > 1, "some end early"
    assert np.abs(gradient["encoder.gate.kernel"]).max() > 1e-3
    assert_close((loss, gradient), jax.jit(jax.value_and_grad(cross_entropy))(weights, tokens))


@pytest.mark.parametrize(
    ("card", "method", "platform"),
    [
        (SMALL.replace(tie_embeddings=False), Method(3, widths=(16,)), "cpu"),
        (SMALL.replace(tie_embeddings=True), Method(3, greedy_baseline=True, widths=(16,)), "cpu"),
        (SMALL, Method(3, greedy_baseline=True, dropout=True), "cpu"),
        (SMALL, Method(3, dropout=True), None),
        (GATED, Method(3, widths=(16,)), None),
    ],
)
def test_the_fast_path_has_the_samples_loss_and_gradient_of_the_plain_one(card, method, platform):
    jit = product_flags.jit if platform else jax.jit
    quick = jit(loss_and_gradient(fast, card, method, platform))
    plain = jax.jit(loss_and_gradient(policy, card, method))
    for end_bias in (1, -50):  # The narrow branch, and the widest.
        bias = np.float32(end_bias) * (np.arange(card.word_count) == 0)
        weights = tiny.weights(card) | {"decoder.output_bias": bias}
        (_, tokens), _ = found = quick(weights)
        assert ((through_end(tokens[:, :3]) >= 0).sum(axis=(1, 2)).max() <= 16) == (end_bias > 0)
        assert_close(found, plain(weights))


def test_the_greedy_baseline_has_no_dropout():
    card = tiny.card(words=9, encoder_layers=1, decoder_layers=1, dropout=0.5)

    @functools.partial(jax.jit, static_argnums=1)
    def tokens(weights, dropout):
        return policy.roll_out(*parts(card, weights), SEEDS, Method(3, True, dropout)).tokens

    dropped, plain = tokens(tiny.weights(card), True), tokens(tiny.weights(card), False)
    assert (dropped[:, 3] == plain[:, 3]).all() and (dropped != plain).any()
