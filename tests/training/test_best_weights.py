"""A stage never leaves a model that validates worse than the trained one that it began with."""

import json
import shutil

import pytest

import reformer_jax
from reformer_jax.training.stages.captions import Captions
from reformer_jax.training.stages.relations import Relations
from tests import tiny
from tests.training import runs


@pytest.fixture
def scored(monkeypatch):
    """`scored(scores)` makes those the next validations' scores. Each is removed as it is used."""

    def script(scores):
        for stage in (Relations, Captions):
            monkeypatch.setattr(stage, "validate", lambda *_: {"CIDEr-D": scores.pop(0)})
            monkeypatch.setattr(stage, "best_by", lambda _, scores: scores["CIDEr-D"])
        return scores

    return script


def without_scst(tiny_run, copy):
    shutil.copytree(tiny_run, copy)
    shutil.rmtree(copy / "scst")
    return copy


def test_a_stage_that_only_does_harm_keeps_its_first_weights(scored, tiny_data, tiny_run, tmp_path, said):
    workdir, config = without_scst(tiny_run, tmp_path / "run"), tiny.config(tiny_data, **runs.NO_REPORT)
    scored([50, 40])
    results = reformer_jax.train(config, workdir)
    assert results["stages"]["scst"] == {"steps": 10, "best_step": 0, "val": {"CIDEr-D": 50}}
    assert runs.weights(workdir) == runs.weights(tiny_run, "captions")
    assert "scst stage made validation worse" in said.text
    assert all("loss" in line for line in tiny.logged(workdir))

    # The checkpoint remembers both the weights and the score to beat.
    for score, best_step in ((49, 0), (51, 10)):
        copy = runs.rewound(workdir, tmp_path / str(score), "scst")
        scored([score])
        assert reformer_jax.train(config, copy)["stages"]["scst"]["best_step"] == best_step
        assert (runs.weights(copy) == runs.weights(tiny_run, "captions")) == (best_step == 0)


@pytest.mark.parametrize(
    ("start", "stage", "competes"),
    [("", "relations", False), ("relations", "relations", True), ("relations", "captions", False)],
)
def test_only_trained_weights_compete(start, stage, competes, scored, tiny_data, tiny_run, tmp_path):
    settings = {f"{other}.steps": 0 for other in runs.STAGES if other != stage}
    settings |= {"init_from": start and tiny_run / start / "model", **runs.NO_REPORT}
    left = scored([50, 40])
    reformer_jax.train(tiny.config(tiny_data, **settings), tmp_path)
    result = json.loads((tmp_path / stage / "result.json").read_text())
    assert (result["best_step"], left) == ((0, []) if competes else (10, [40]))
