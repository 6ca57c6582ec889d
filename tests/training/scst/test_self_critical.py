"""The self-critical stage raises its reward, with the same dropout on any mesh."""

import jax
import numpy as np
import pytest
from flax import nnx

import reformer_jax
from reformer_jax.model import CrossAttention, Network
from reformer_jax.model.layers import dropout
from reformer_jax.training.scst import policy
from tests import tiny
from tests.training import runs

WITH_DROPOUT = {"scst.encoder_dropout": True, "scst.decoder_dropout": True, "scst.baseline": "greedy"}


@pytest.fixture(scope="module")
def settings(tiny_run):
    return {
        "init_from": tiny_run / "captions",
        "relations.steps": 0,
        "captions.steps": 0,
        "report_split": "none",
        "scst.steps": 80,
        "scst.samples": 8,
        "relation_weight": 0.0,
        "scst.learning_rate": 0.01,
        "checkpoint_every": 1000,
        "scst.validate_every": 1000,
    }


@pytest.fixture(scope="module")
def standing_still(settings):
    return settings | WITH_DROPOUT | {"scst.learning_rate": 0.0}


@pytest.fixture(scope="module")
def unlearned(standing_still, made_once, tiny_data):
    """A run with dropout that draws the same images and random numbers as the others, and learns nothing."""
    config = tiny.config(tiny_data, **standing_still)
    return made_once("scst-unlearned", lambda folder: reformer_jax.train(config, folder))


def curve(workdir, name):
    return np.array([line[name] for line in tiny.logged(workdir)])


def test_the_reward_rises(settings, tiny_data, tmp_path):
    reformer_jax.train(tiny.config(tiny_data, **settings), tmp_path)
    rewards = curve(tmp_path, "reward")
    assert rewards[-20:].mean() > 1.3 * rewards[:20].mean(), rewards.reshape(-1, 20).mean(axis=1)


def test_with_dropout_it_beats_the_same_seed_at_a_learning_rate_of_0(
    settings, unlearned, tiny_data, tmp_path
):
    reformer_jax.train(tiny.config(tiny_data, **settings, **WITH_DROPOUT), tmp_path)
    gains = curve(tmp_path, "reward") - curve(unlearned, "reward")
    assert gains[0] == pytest.approx(0, abs=1e-5), "both start with the same samples"
    late = gains[-40:]
    assert late.mean() > 5 * late.std(ddof=1) / np.sqrt(len(late)), gains.reshape(-1, 20).mean(axis=1)


def test_eight_devices_draw_the_dropout_masks_of_one(standing_still, unlearned, tiny_data, tmp_path):
    command = runs.training(tiny_data, tmp_path, **standing_still | {"scst.steps": 3})
    result = runs.finish(runs.start(command, devices=8))
    assert result.returncode == 0, result.stderr
    for name in ("reward", "loss", "gradient_norm"):
        np.testing.assert_allclose(curve(tmp_path, name), curve(unlearned, name)[:3], atol=1e-4, rtol=1e-4)


def test_one_long_caption_does_not_widen_every_gradient(tiny_data, tmp_path):
    settings = {"scst.samples": 5, "data.buckets": 3, "model.max_words": 100}
    widths = tiny.stage("scst", ("", tiny_data[1]), tmp_path, **settings).method.widths
    captions = [text for scene in reformer_jax.read_scenes(tiny_data[1], "train") for text in scene.captions]
    usual = 5 * np.mean([len(text.split()) + 1 for text in captions])
    assert usual < widths[0] < widths[1] < 1.6 * usual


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
        network, batch = Network.bind(stage.plan.card, weights), batches.captions
        memory = network.decoder.memory(network.encoder(batch.regions))
        drawn = policy.roll_out(network.decoder, memory, batch.seeds, stage.method)
        advantage = policy.advantages(drawn.tokens[..., 0] % 3.0, stage.method)
        expected = -(advantage * drawn.log_probabilities).sum()
        return stage.loss(network, batches, stage.constants, nnx.Rngs(0))["scst_loss"].total, expected

    found, expected = map(float, losses(tiny.weights(stage.plan.card), stage.batches(0)))
    assert abs(expected) > 0.1 and found == pytest.approx(expected, abs=1e-3)
