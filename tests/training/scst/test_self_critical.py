"""Self-critical training raises its reward, by the policy gradient, through all that the encoder hands on."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import reformer_jax
from reformer_jax.model import CrossAttention, Encoder, Network, PackedCaptions, speedups
from reformer_jax.model.decoding.prefixes import Prefixes
from reformer_jax.model.layers import dropout
from reformer_jax.training.scst.fast import Rollout, masks, roll_out
from reformer_jax.training.scst.policy import advantages, policy_loss, rescore
from reformer_jax.training.scst.reward import through_end
from tests import tiny

WITH_DROPOUT = {"scst.encoder_dropout": True, "scst.decoder_dropout": True, "scst.baseline": "greedy"}


# With dropout, five seeds gain 1.12 to 1.29 times, and a learning rate of nearly 0 gains nothing.
@pytest.mark.parametrize(
    ("choices", "gain"), [({}, 1.3), pytest.param(WITH_DROPOUT, 1.1, marks=pytest.mark.slow)]
)
def test_the_reward_rises(choices, gain, tiny_data, tiny_run, tmp_path):
    settings = choices | {
        "init_from": tiny_run / "captions",
        "relations.steps": 0,
        "captions.steps": 0,
        "report_split": "none",
    }
    settings |= {
        "scst.steps": 80,
        "scst.samples": 8,
        "relation_weight": 0.0,
        "scst.learning_rate": 0.01,
        "checkpoint_every": 1000,
        "scst.validate_every": 1000,
    }
    reformer_jax.train(tiny.config(tiny_data, **settings), tmp_path)
    rewards = [line["reward"] for line in tiny.logged(tmp_path)]
    assert np.mean(rewards[-20:]) > gain * np.mean(rewards[:20]), np.reshape(rewards, (-1, 20)).mean(axis=1)


def test_baselines():
    # Rewards 1, 2 and 6 against the means of the others, 4, 3.5 and 1.5, or against a greedy 4.
    assert advantages(jnp.array([[1.0, 2.0, 6.0]]), 3).tolist() == [[-3, -1.5, 4.5]]
    assert advantages(jnp.array([[1.0, 2.0, 6.0, 4.0]]), 3).tolist() == [[-3, -2, 2]]


@pytest.mark.parametrize("asked", [False, True])
def test_it_has_dropout_only_if_asked(asked, tiny_data, tmp_path):
    stage = tiny.stage("scst", ("", tiny_data[1]), tmp_path, **{"scst.encoder_dropout": asked})

    def draws(weights, batches):
        stage.loss(Network.bind(stage.plan.card, weights), batches, stage.constants, rngs := nnx.Rngs(0))
        return rngs.default.count[...]

    assert (jax.jit(draws)(tiny.weights(stage.plan.card), stage.batches(0)) > 0) == asked


class Forgetful(CrossAttention):
    """Its dropout has no axis of tokens."""

    def __call__(self, x, source, memory, rngs):
        return super().__call__(x, source._replace(values=dropout(source.values, 0.3, rngs)), memory, rngs)


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-4, rtol=1e-4), found, expected)


def parts(card, weights, platform=None):
    network = Network.bind(card, weights, platform=platform)
    return network.decoder, network.decoder.memory(network.encoder(tiny.regions([4, 2], 4)))


SEEDS, ADVANTAGE = (
    np.array([5, 6], np.uint32),
    np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32),
)


def test_one_pass_has_the_dropout_masks_of_sampling_and_the_gradient_through_its_steps():
    card = tiny.card(words=5, encoder_layers=1, decoder_layers=2, box_attention=False, dropout=0.3)

    def ours(weights, platform):
        decoder, memory = parts(card, weights, platform)
        drawn = roll_out(*jax.lax.stop_gradient((decoder, memory)), SEEDS, 3, with_dropout=True)
        return (ADVANTAGE * rescore(decoder, memory, drawn, 3, SEEDS)).sum(), through_end(drawn.tokens)

    def through_the_steps(weights, tokens):
        decoder, memory = parts(card, weights)

        def step(prefixes, words):
            slot = 3 * prefixes.length
            extend = lambda *arguments: decoder.extend(*arguments, masks(decoder, SEEDS, slot))  # noqa: E731
            prefixes, logits = prefixes.advance([(SimpleNamespace(extend=extend), memory)])
            picked = -optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(words, 0))
            return prefixes.append(jnp.maximum(words, 0)), picked * (words >= 0)

        _, picked = jax.lax.scan(step, Prefixes.start([(decoder, memory)], 3), jnp.moveaxis(tokens, -1, 0))
        return (ADVANTAGE * picked).sum()

    weights, expected = tiny.weights(card), jax.jit(jax.value_and_grad(through_the_steps))
    for platform in ("cpu", None):
        (loss, tokens), found = jax.jit(jax.value_and_grad(ours, has_aux=True), static_argnums=1)(
            weights, platform
        )
        assert len({*(tokens >= 0).sum(axis=-1).ravel().tolist()}) > 1, "some end early"
        assert_close((loss, found), expected(weights, tokens))


@pytest.mark.parametrize("variant", [{}, {"model.cross_attention": Forgetful}])
def test_the_stage_scores_its_samples_under_the_masks_that_drew_them(variant, tiny_data, tmp_path):
    settings = {
        "scst.decoder_dropout": True,
        "model.dropout": 0.3,
        "scst.reward": lambda s: s.tokens[..., 0] % 3,
    }
    stage = tiny.stage("scst", ("", tiny_data[1]), tmp_path, **settings, **variant)

    @jax.jit
    def losses(weights, batches):
        network, batch, samples = (
            Network.bind(stage.plan.card, weights),
            batches.captions,
            stage.plan.settings.samples,
        )
        memory = network.decoder.memory(network.encoder(batch.regions))
        drawn = roll_out(network.decoder, memory, batch.seeds, samples, with_dropout=True)
        expected = -(advantages(drawn.tokens[..., 0] % 3.0, samples) * drawn.log_probabilities).sum()
        return stage.loss(network, batches, stage.constants, nnx.Rngs(0))["scst_loss"].total, expected

    found, expected = map(float, losses(tiny.weights(stage.plan.card), stage.batches(0)))
    assert abs(expected) > 0.1 and found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("with_greedy", "tied"), [(False, False), (True, True)])
def test_replaying_the_sampler_s_products_changes_no_gradient(with_greedy, tied, monkeypatch):
    monkeypatch.setattr(speedups, "_CACHED_WEIGHTS", 0)
    card = tiny.card(words=5, encoder_layers=1, decoder_layers=2, box_attention=False, tie_embeddings=tied)

    def loss(weights, platform):
        decoder, memory = parts(card, weights, platform)
        drawn = roll_out(*jax.lax.stop_gradient((decoder, memory)), SEEDS, 3, with_greedy)
        assert len(drawn.products) == (13 if platform else 0)
        return 0.5 * policy_loss(decoder, memory, drawn, ADVANTAGE, 2), drawn.tokens

    gradient = jax.jit(jax.value_and_grad(loss, has_aux=True), static_argnums=1)
    for end_bias in (1, -50):  # The narrow branch, and the widest.
        weights = tiny.weights(card) | {
            "decoder.output_bias": np.float32(end_bias) * (np.arange(card.word_count) == 0)
        }
        (_, tokens), _ = found = gradient(weights, "cpu")
        assert ((through_end(tokens[:, :3]) >= 0).sum(axis=(1, 2)).max() <= 16) == (end_bias > 0)
        assert_close(found, gradient(weights, None))


def test_the_greedy_baseline_has_no_dropout():
    card = tiny.card(words=9, encoder_layers=1, decoder_layers=1, dropout=0.5)
    tokens = jax.jit(
        lambda weights, dropout: roll_out(*parts(card, weights), SEEDS, 3, True, dropout).tokens,
        static_argnums=1,
    )
    dropped, plain = (tokens(tiny.weights(card), dropout) for dropout in (True, False))
    assert (dropped[:, 3] == plain[:, 3]).all() and (dropped != plain).any()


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


def test_rescoring_has_the_policy_gradient_at_every_width_and_through_a_new_field():
    card = tiny.card(
        words=5, encoder_layers=1, decoder_layers=1, encoder=GatingEncoder, cross_attention=GatedAttention
    )
    regions, advantage = (
        tiny.regions([4, 2, 0, 3], 4),
        np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32),
    )

    def decoder_and_memory(weights):
        network = Network.bind(card, weights)
        return network.decoder, network.decoder.memory(network.encoder(regions))

    def plain(weights, tokens):
        """Each sample in a row of its own."""
        decoder, memory = decoder_and_memory(weights)
        rows = tokens.reshape(12, 6)
        captions = PackedCaptions(jnp.maximum(rows, 0), jnp.where(rows >= 0, jnp.arange(6), -1))
        logits = decoder(jax.tree.map(lambda x: x.repeat(3, axis=0), memory), captions).logits
        picked = -optax.softmax_cross_entropy_with_integer_labels(logits, captions.targets)
        return -(advantage.reshape(12, 1) * picked * captions.mask).sum()

    @jax.jit
    @jax.grad
    def ours(weights, tokens):
        drawn = Rollout(jnp.maximum(tokens, 0), jnp.zeros((4, 3)), [])
        return policy_loss(*decoder_and_memory(weights), drawn, advantage, 2)

    expected = jax.jit(jax.grad(plain))
    for lowest in (0, 1):  # With early ends, which take the narrow branch, and with none.
        tokens = through_end(np.random.default_rng(1).integers(lowest, 3, (4, 3, 6)))
        assert ((tokens >= 0).sum(axis=(1, 2)).max() <= 16) == (lowest == 0)
        found = ours(tiny.weights(card), tokens)
        assert np.abs(found["encoder.gate.kernel"]).max() > 1e-3
        for name, gradient in expected(tiny.weights(card), tokens).items():
            np.testing.assert_allclose(found[name], gradient, atol=2e-4, rtol=1e-4)
