"""The step, the optimizer and the losses."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special

from reformer_jax.config import InferredLabelsConfig, StageConfig
from reformer_jax.config_files import to_schema
from reformer_jax.data.pairs import PairTargets
from reformer_jax.inference.folder import Trained, load_model
from reformer_jax.model.randomness import random_key
from reformer_jax.training.optimizer import learning_rate, optimizer
from reformer_jax.training.stages import losses
from reformer_jax.training.stages.inferred_labels import LabelPairs
from reformer_jax.training.step import Trainer
from tests import tiny

CARD = tiny.card(words=5, encoder_layers=1, decoder_layers=1)
CAPTIONS = [[[2, 3, 4], [4, 3]], [[2]], [[3, 3, 3, 2], [4], [2]], [[4, 2]]]
NO_DROPOUT = {"model.dropout": 0.0, "model.input_dropout": 0.0}


def gradients(stage):
    weights, batches = tiny.weights(stage.plan.card), stage.batches(0)
    return jax.device_get(jax.jit(Trainer(stage).gradients)(weights, batches, stage.constants, random_key(0)))


@pytest.mark.parametrize("name", ["relations", "scst"])
def test_microbatches_equal_the_large_batch(name, tiny_data, tmp_path):
    data = tiny_data if name == "relations" else ("", tiny_data[1])
    settings = NO_DROPOUT | {"scst.baseline": "greedy"}
    (whole, whole_metrics), (split, split_metrics) = (
        gradients(tiny.stage(name, data, tmp_path, **settings, **{f"{name}.microbatches": count}))
        for count in (1, 2)
    )
    assert max(np.abs(gradient).max() for gradient in whole.values()) > 1e-3
    assert jax.tree.map(float, split_metrics) == pytest.approx(jax.tree.map(float, whole_metrics), abs=1e-5)
    for weight in whole:
        np.testing.assert_allclose(split[weight], whole[weight], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "trained"),
    [
        ("relations", {}, {"encoder", "relation_head"}),
        ("captions", {"relation_weight": 0.0}, {"encoder", "decoder"}),
        ("captions", {"freeze_encoder": True}, {"decoder"}),
    ],
)
def test_only_what_a_stage_trains_has_a_gradient(name, settings, trained, tiny_data, tmp_path):
    stage = tiny.stage(name, tiny_data, tmp_path, **settings)
    names = jax.eval_shape(
        Trainer(stage).gradients, tiny.weights(stage.plan.card), stage.batches(0), None, random_key(0)
    )[0]
    assert {weight.split(".")[0] for weight in names} == trained
    assert not any("standardize" in weight for weight in names)


@pytest.mark.parametrize("tied", [False, True])
def test_only_new_words_are_boosted(tied, tiny_data):
    settings = {"captions.new_word_boost": 5, "model.tie_embeddings": tied}
    stage = tiny.stages(tiny.config(("", tiny_data[1]), **settings))[0]
    card = stage.plan.card
    old = card.replace(words=card.words[:3])
    ones = {name: np.ones(array.shape) for name, array in tiny.weights(card).items()}
    boosted = dataclasses.replace(stage, previous=Trained(old, {})).boosted(ones)
    for name, known in tiny.weights(old).items():
        assert (boosted[name][tuple(map(slice, known.shape))] == 1).all()
        assert (boosted[name] == 5).sum() == ones[name].size - known.size


def test_the_first_stage_leaves_the_decoder_as_it_was_made(tiny_run):
    weights = load_model(tiny_run / "relations")[1]
    assert (weights["decoder.norm.scale"] == 1).all() and (weights["encoder.norm.scale"] != 1).all()


def updates(settings, *gradients):
    """The last update of a matrix and a vector of ones, at a learning rate of 1."""
    weights = {"matrix": np.ones((1, 2), np.float32), "vector": np.ones(2, np.float32)}
    adam = optimizer(StageConfig(**settings), lambda _: 1.0)
    state = adam.init(weights)
    for gradient in gradients:
        update, state = adam.update(
            jax.tree.map(lambda x, g=gradient: x * np.float32(g), weights), state, weights
        )
    return np.concatenate([np.ravel(x) for x in update.values()])


def test_weight_decay_shrinks_matrices_and_spares_gains_and_biases():
    np.testing.assert_allclose(updates({"weight_decay": 0.25}, 0), [-0.25, -0.25, 0, 0])


@pytest.mark.parametrize(("setting", "clipped"), [("clip_value", [0.1, -0.1]), ("clip_norm", [0.03, -0.04])])
def test_a_huge_gradient_acts_as_its_clipped_self(setting, clipped):
    # Adam ignores the scale of a first gradient, so the effect shows in the next update.
    limit = 0.1 if setting == "clip_value" else 0.05 * 2**0.5
    found = updates({setting: limit}, [300, -400], [-0.02, 0.02])
    np.testing.assert_allclose(found, updates({}, clipped, [-0.02, 0.02]), rtol=1e-4)
    assert np.abs(found - updates({}, [300, -400], [-0.02, 0.02])).min() > 0.05


def test_losses_equal_scipy():
    random = np.random.default_rng(0)
    logits, captions = random.normal(size=(4, 12, 5)).astype(np.float32), tiny.packed(CAPTIONS, 12)
    for smoothing in (0, 0.1):
        target = np.where(np.eye(5)[captions.targets], 1 - smoothing, smoothing / 4)
        expected = (
            special.rel_entr(target, special.softmax(logits, axis=-1)).sum(axis=-1)[captions.mask].sum()
        )
        assert losses.caption_loss(logits, captions, smoothing) == pytest.approx(expected, rel=1e-5)
    targets = PairTargets(
        random.integers(2, size=(4, 3, 2)), random.integers(4, size=(4, 3, 2)), random.random((4, 3, 2))
    )
    logits = logits[:, :3, :4]
    picked = np.take_along_axis(special.log_softmax(logits, axis=-1), targets.predicates, axis=-1)
    assert losses.relation_loss(logits, targets) == pytest.approx(-(picked * targets.weights).sum(), rel=1e-5)


@pytest.mark.parametrize("soft", [True, False])
def test_inferred_labels_follow_the_teacher(soft):
    regions = tiny.regions([6, 2, 0, 1], 6)
    every = tiny.compiled(CARD, lambda network, x: network.relation_head.all_pairs(network.encoder(x)))(
        regions
    )
    probabilities = special.softmax(every[0], axis=-1)
    question, seeds = LabelPairs(InferredLabelsConfig(soft, pairs=10)), np.arange(4, dtype=np.uint32)
    labels = tiny.compiled(CARD, lambda network, x: question([(network, network.encoder(x))], seeds))(regions)
    np.testing.assert_allclose(labels.weights.sum(axis=(1, 2), dtype=float), [30, 2, 0, 0], rtol=1e-3)
    listed = probabilities[tuple(labels.pairs[0].T)]
    np.testing.assert_allclose(
        listed[:5, 0], np.sort(probabilities[~np.eye(6, dtype=bool), 0])[:5], atol=1e-5
    )
    assert len({tuple(pair) for pair in labels.pairs[0].tolist() if pair[0] != pair[1]}) == 10
    if soft:
        shares = labels.weights[0] / labels.weights[0].sum(axis=1, keepdims=True)
        np.testing.assert_allclose(
            shares, np.take_along_axis(listed, labels.predicates[0].astype(int), 1), atol=2e-3
        )
    else:
        assert labels.predicates[0, :, 0].tolist() == [*(1 + listed[:5, 1:].argmax(axis=1)), *[0] * 5]


def test_the_paper_schedule_is_that_of_vaswani():
    rate = learning_rate(to_schema("reformer:paper").captions, 50_000, 1000)
    for step in (1, 5000, 10_000, 40_000):
        assert rate(step - 1) == pytest.approx(512**-0.5 * min(step**-0.5, step * 10_000**-1.5), rel=1e-5)


def test_the_other_schedules():
    rate = learning_rate(to_schema("ort:paper").scst, 3000, 100)
    for epoch in (30, 32, 33, 59):
        assert rate((epoch - 30) * 100) == pytest.approx(5e-4 * 0.8 ** (epoch // 3), rel=1e-5)
    linear = StageConfig(learning_rate=1.0, schedule="linear", warmup_steps=2)
    assert [float(learning_rate(linear, 5, 1)(step)) for step in range(5)] == [0.5, 1, 0.75, 0.5, 0.25]
    assert learning_rate(dataclasses.replace(linear, schedule="constant"), 5, 1)(4) == 1
