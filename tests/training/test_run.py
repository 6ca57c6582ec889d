import dataclasses
import json
import math

import numpy as np
import pytest

from reformer_jax.data.demo import generate
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference.folder import load_model
from reformer_jax.inference.input_checks import InputWatch
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import FIRST_LABEL, FIRST_WORD
from reformer_jax.model.network import Network
from reformer_jax.runtime.sharding import Placement
from reformer_jax.training.planning.first_weights import initial_weights
from tests import tiny


def test_a_run_leaves_what_the_manual_promises(tiny_run):
    for name in (
        "config.json",
        "model/model.json",
        "relations/model/weights.safetensors",
        "scst/checkpoints/10",
    ):
        assert (tiny_run / name).exists()
    assert list((tiny_run / "tensorboard" / "captions").glob("events.*"))
    results = json.loads((tiny_run / "results.json").read_text())
    assert {"CIDEr-D", "BLEU-4", "ROUGE-L", "bad_endings", "predcls/R@50", "sgcls/mR@20"} <= results[
        "test"
    ].keys()
    assert list(results["stages"]) == ["relations", "captions", "scst"]


def test_every_step_is_logged_once_and_is_finite(tiny_run):
    lines = tiny.logged(tiny_run)
    steps = [(stage, step) for stage in ("relations", "captions", "scst") for step in range(1, 11)]
    assert [(line["stage"], line["step"]) for line in lines] == steps
    assert all(
        math.isfinite(line["loss"]) and line["images_per_second"] > 0 and line["input_wait"] >= 0
        for line in lines
    )
    assert {"reward", "advantage", "length", "relation_loss", "val/CIDEr-D"} <= lines[-1].keys()


def test_the_loss_is_equation_12_and_falls(tiny_run):
    lines = [line for line in tiny.logged(tiny_run) if line["stage"] == "captions"]
    for line in lines:
        graph = line["inferred_relation_loss"] + line["relation_loss"] + line["label_loss"]
        assert line["loss"] == pytest.approx(line["caption_loss"] + 0.1 * graph, rel=1e-5)
    assert lines[-1]["caption_loss"] < lines[0]["caption_loss"] - 0.1


def test_scst_starts_from_the_captioner_with_its_own_rate(tiny_run):
    # Adam moves a weight by about its rate at most, and by that much where the gradient keeps its sign.
    before, after = (load_model(tiny_run / stage / "model")[1] for stage in ("captions", "scst"))
    rates = [line["learning_rate"] for line in tiny.logged(tiny_run) if line["stage"] == "scst"]
    assert rates[0] == pytest.approx(2e-4)
    assert 0.5 < max(np.abs(after[name] - before[name]).max() for name in before) / sum(rates) < 1.1


def test_growing_a_model_keeps_its_weights_and_takes_new_rows_from_glove():
    old = Card(tiny.CONFIG, words=("a",), labels=("cat",), predicates=("on",), feature_dim=5)
    new = Card(tiny.CONFIG, ("a", "up", "down", "zzz"), ("cat", "Up_down", "up"), ("on", "in"), feature_dim=5)
    glove = {"a": np.ones(8), "cat": np.ones(8), "up": np.eye(8)[0], "down": np.eye(8)[1]}
    previous, placement = tiny.weights(old), Placement.of()
    weights = placement.get_state(initial_weights(new, previous, glove, 0, placement))
    for name, array in previous.items():
        np.testing.assert_array_equal(weights[name][tuple(map(slice, array.shape))], array)
    both, up = weights["encoder.embedding.label_table"][FIRST_LABEL + 1 :]
    np.testing.assert_allclose(both, up[0] * (glove["up"] + glove["down"]) / 2, atol=1e-6)
    up, down, unlisted = weights["decoder.word_table"][FIRST_WORD + 1 :]
    assert up @ down == pytest.approx(0, abs=1e-6)
    assert up @ up == pytest.approx(down @ down)
    assert unlisted.std() > 0


def test_an_input_that_a_trained_model_lacks_starts_silent():
    new = Card(tiny.CONFIG, words=("a",), labels=("cat",), predicates=("on",), feature_dim=5)
    old = dataclasses.replace(
        new, config=dataclasses.replace(tiny.CONFIG, use_labels=False, use_features=False)
    )
    weights = initial_weights(new, tiny.weights(old), {}, 0, Placement.of())
    regions = tiny.regions([3], 3)

    def embedded(card, weights):
        return Network.bind(card, weights).encoder.embedding(regions)

    np.testing.assert_allclose(embedded(new, weights), embedded(old, tiny.weights(old)), atol=1e-6)


def test_graph_features_of_another_extractor_are_left_out_of_later_stages(tiny_data, tmp_path):
    scenes = generate(0, {"train": 8})
    write_dataset(tmp_path / "d", (scene.replace(feature_source="another") for scene in scenes))
    stages = tiny.stages(tiny.config((tiny_data[0], tmp_path / "d"), **{"inferred_labels.force": True}))
    for stage, uses_them in zip(stages, (True, False, False), strict=True):
        batch = stage.batches(0).graphs
        scene = stage.plan.graphs.seen_by(stage.plan.card).held_out("val")[5]
        assert (batch.regions.features is not None) == (scene.features is not None) == uses_them
        InputWatch([stage.plan.card]).check([scene])
