"""Where the caption data links phrases to boxes, the captions stage learns those links."""

import jax
import numpy as np
import pytest

from reformer_jax.data.writing import write_dataset
from reformer_jax.model.randomness import random_key
from reformer_jax.scene import Phrase, Scene
from reformer_jax.training.step import Trainer
from tests import tiny


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked") / "data"
    given = {"boxes": [[0, 0, 5, 5], [2, 2, 9, 9]], "labels": ["dog", "bed"], "relations": [(0, "on", 1)]}
    given |= {"captions": ["a dog on a bed"] * 5, "phrases": [[Phrase(0, 5, (0,)), Phrase(9, 14, (1,))]] * 5}
    write_dataset(folder, (Scene(id=number, width=10, height=10, **given) for number in range(8)))
    return folder, folder


def test_every_weight_of_the_link_head_has_a_gradient(linked):
    stage = tiny.stages(tiny.config(linked, **{"inferred_labels.pairs": 0}))[1]
    weights = tiny.weights(stage.plan.card)
    gradients, metrics = jax.jit(Trainer(stage).gradients)(weights, stage.batches(0), None, random_key(0))
    assert all(
        np.any(gradients[name]) for name in weights if name.startswith("link_head") and "kernel" in name
    )
    expected = metrics["caption_loss"] + metrics["link_loss"] + 0.1 * metrics["relation_loss"]
    assert float(metrics["loss"]) == pytest.approx(float(expected), rel=1e-5)


def test_only_a_stage_with_links_to_learn_trains_that_head(linked, tiny_data):
    assert ["link_head." in stage.frozen for stage in tiny.stages(tiny.config(linked))] == [True, False, True]
    for config in (tiny.config(linked, "reformer"), tiny.config(tiny_data)):
        assert "phrases" not in tiny.stages(config)[-1].plan.card.outputs


@pytest.mark.parametrize(("share", "keeps_graph"), [(0.25, True), (0.0, False)])
def test_without_inferred_labels_only_true_graphs_keep_the_graph(share, keeps_graph, linked, tmp_path):
    stage = tiny.stage("captions", linked, tmp_path, graph_batch_share=share, **{"inferred_labels.pairs": 0})
    assert stage.inferred is None and ("relation_head." not in stage.frozen) == keeps_graph
