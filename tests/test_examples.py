"""The examples of docs/extending.md, in one run that is stopped, resumed, saved and loaded."""

import functools
import json
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wandb
from flax import nnx

import reformer_jax
from reformer_jax import UserError
from reformer_jax.cli import main
from reformer_jax.inference.folder import load_model
from reformer_jax.model import Network, RegionAttention
from reformer_jax.runtime import signals
from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"
DECODER = EXAMPLES / "geometric_decoder.py"
HEAD = EXAMPLES / "bilinear_relations.py"


def spread(network, encoded, batch):
    return jnp.square(encoded.layers[-1]).mean(axis=(1, 2))


class StockAttention(RegionAttention):
    """A stock layer whose kernels have three axes, and a weight that has none."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.stock = nnx.MultiHeadAttention(
            config.heads, config.width, decode=False, keep_rngs=False, rngs=rngs
        )
        self.gate = nnx.Param(jnp.float32(0.25))

    def __call__(self, x, regions, bias, rngs):
        attended, weights = super().__call__(x, regions, bias, rngs)
        return attended + self.gate[...] * self.stock(x, mask=regions.mask[:, None, None]), weights


def config(tiny_data, **changes):
    settings = {
        "scst.reward": reformer_jax.load_config(str(EXAMPLES / "mixed_reward.py")).scst.reward,
        "captions.extra_loss": spread,
        "model.attention": StockAttention,
        "report_split": "none",
    }
    return tiny.config(("", tiny_data[1]), str(DECODER), **settings | changes)


@pytest.fixture(scope="module")
def run(tiny_data, tmp_path_factory):
    calls, workdir = [], tmp_path_factory.mktemp("examples") / "run"
    reformer_jax.train(
        config(tiny_data, callback=lambda *call: signals.is_listening() or calls.append(call)), workdir
    )
    return workdir, calls


def test_the_guide_shows_each_example_and_each_is_short():
    guide = (EXAMPLES.parent / "docs" / "extending.md").read_text()
    for path in EXAMPLES.glob("*.py"):
        assert path.name in guide and len(path.read_text().splitlines()) < 60


def test_the_users_parts_are_trained_and_logged(run):
    workdir, calls = run
    lines, heard = tiny.logged(workdir), {}
    for stage, step, metrics in calls:
        heard.setdefault((stage, step), {"stage": stage, "step": step}).update(metrics)
    assert list(heard.values()) == lines
    assert lines[0]["loss"] == pytest.approx(lines[0]["caption_loss"] + lines[0]["extra_loss"], rel=1e-5)
    assert "extra_loss" in lines[9] and "extra_loss" not in lines[10]
    assert json.loads((workdir / "scst/result.json").read_text())["best_step"] == 10
    code = [DECODER, StockAttention]
    name = "decoder.layers.0.cross_attention.to_bias.kernel"
    weights = load_model(workdir / "captions", code).weights
    assert np.abs(weights[name]).max() > 1e-3
    # Each batch has another spread, but only that loss shrinks every channel.
    assert (weights["encoder.norm.scale"] < 1).all()


def test_the_example_reward_adds_the_share_of_labels_named():
    card = tiny.card().replace(words=("a", "dog", "light"), labels=("dog", "traffic light", "cat"))
    regions = tiny.regions([3], 4)._replace(labels=np.array([[2, 3, 4, 2]]))
    samples = reformer_jax.Samples(
        np.array([[[2, 3, 0], [4, 3, 3], [2, 0, -1]]]), np.ones((1, 3)), None, regions, card
    )
    reward = runpy.run_path(str(EXAMPLES / "mixed_reward.py"))["names_its_objects"]
    np.testing.assert_allclose(reward(samples), [[1 + 2 / 3, 1 + 4 / 3, 1]], rtol=1e-6)


def test_a_users_reward_is_what_is_raised_and_must_have_its_shape(tiny_data, tmp_path):
    def terms(reward):
        stage = tiny.stage("scst", ("", tiny_data[1]), tmp_path, **{"scst.reward": reward})
        network = Network.bind(stage.plan.card, tiny.weights(stage.plan.card))
        return jax.jit(lambda: stage.loss(network, stage.batches(0), stage.constants, nnx.Rngs(0)))()

    constant = terms(lambda samples: 0 * samples.cider_d + 7)
    assert constant["reward"].total / constant["reward"].divisor == 7 and constant["scst_loss"].total == 0
    with pytest.raises(UserError, match=r"scst\.reward gave the shape \(8,\)"):
        terms(lambda samples: samples.cider_d.sum(axis=1))


def test_it_resumes_exactly_and_only_with_its_code(run, tiny_data, tmp_path):
    workdir = shutil.copytree(run[0], tmp_path / "run")
    (workdir / "scst/result.json").unlink()
    shutil.rmtree(workdir / "scst/checkpoints/10")
    with pytest.raises(UserError, match="only the name 'StockAttention'"):
        reformer_jax.train(reformer_jax.load_config(str(workdir / "config.json"), {"callback": ""}), workdir)
    with pytest.raises(UserError, match=r"scst\.reward was 'names_its_objects' and is now ''"):
        reformer_jax.train(config(tiny_data, **{"scst.reward": ""}), workdir)
    reformer_jax.train(config(tiny_data), workdir)
    assert len({(folder / "model/weights.safetensors").read_bytes() for folder in (workdir, run[0])}) == 1


def test_a_model_folder_runs_no_code_until_the_user_names_it(run, tiny_data, tmp_path, capsys):
    folder = shutil.copytree(run[0] / "model", tmp_path / "model")
    (folder / "GeometricCrossAttention.py").write_text("raise SystemExit('it ran')")
    assert (
        json.loads((folder / "model.json").read_text())["config"]["cross_attention"]
        == "GeometricCrossAttention"
    )
    command = ["predict", str(tiny_data[1]), "--split", "test", "--model", str(folder)]
    assert main(command) == 2
    assert "--code FILE.py" in capsys.readouterr().err
    assert main([*command, "--code", str(DECODER), "--code", __file__]) == 0
    captions = [json.loads(line)["caption"] for line in capsys.readouterr().out.splitlines()]
    model = reformer_jax.load(folder, code=[DECODER, StockAttention])
    assert captions == [
        found.caption for found in model.describe(reformer_jax.read_scenes(tiny_data[1], "test"))
    ]


def test_the_relation_head_is_trained_saved_and_used_in_prediction(tiny_data, tmp_path):
    reformer_jax.train(tiny.config((tiny_data[0], ""), str(HEAD), report_split="none"), tmp_path)
    with pytest.raises(UserError, match="BilinearHead"):
        reformer_jax.load(tmp_path / "model")
    model = reformer_jax.load(tmp_path / "model", code=HEAD)
    scene = next(scene for scene in reformer_jax.read_scenes(tiny_data[0], "test") if len(scene.boxes) > 1)
    without = model.network()
    without.relation_head.to_score.kernel[...] = jnp.zeros_like(without.relation_head.to_score.kernel[...])
    change = model.predicate_probabilities(scene) - model.with_network(without).predicate_probabilities(scene)
    assert np.nanmax(np.abs(change)) > 1e-4


def test_a_variant_that_could_not_be_saved_is_refused(tiny_data, tmp_path):
    class Normalised(RegionAttention):
        def __init__(self, config, rngs):
            super().__init__(config, rngs)
            self.norm = nnx.BatchNorm(config.width, rngs=rngs)

    for variant, message in {
        Normalised: r"attention\.norm\.mean is state, but no nnx\.Param",
        functools.partial(StockAttention): "must be a class with a name of its own",
    }.items():
        with pytest.raises(UserError, match=message):
            reformer_jax.train(config(tiny_data, **{"model.attention": variant}), tmp_path)


def test_the_metrics_reach_wandb_offline(run, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    # Its survey of the machine would ask cloud metadata hosts.
    wandb.setup(
        wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
    )
    try:
        callback = reformer_jax.load_config(str(EXAMPLES / "wandb_logging.py")).callback
        for call in run[1]:
            callback(*call)
        summary = dict(wandb.run.summary)
    finally:
        wandb.finish()
        wandb.teardown()
    last = tiny.logged(run[0])[-1]
    assert (summary["scst/step"], summary["scst/reward"]) == (10, last["reward"])
    assert summary["scst/val/CIDEr-D"] == last["val/CIDEr-D"] and list(tmp_path.rglob("*.wandb"))
