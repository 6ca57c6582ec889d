"""What keeps the loop quick, checked without a clock."""

import jax
import pytest

from benchmarks import workload
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.data.writing import write_dataset
from reformer_jax.training.run import Run
from reformer_jax.training.step import Trainer
from tests import tiny


def test_a_step_compiles_once_a_shape_consumes_its_state_and_can_be_profiled(
    tiny_data, tmp_path, monkeypatch, request
):
    shapes, states, compiled, step = [], [], [], Trainer.step

    def watched(trainer, state, dispatch):
        shapes.append(tuple(leaf.shape for leaf in jax.tree.leaves(dispatch.batches)))
        states.append(state)
        with jax.transfer_guard("disallow"):
            return step(trainer, state, dispatch)

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "_dispatch" in fun_name:
            compiled.append(seconds)

    monkeypatch.setattr(Trainer, "step", watched)
    jax.monitoring.register_event_duration_secs_listener(listen)
    request.addfinalizer(lambda: jax.monitoring.unregister_event_duration_listener(listen))
    settings = {"data.buckets": 2, "relations.steps": 24, "relations.batch_size": 4, "report_split": "none"}
    settings["checkpoint_every"] = 24  # A save in the background keeps its state from being consumed.
    Run(to_schema(tiny.config((tiny_data[0], ""), **settings)), tmp_path, profile=True).train()

    assert len(shapes) == 24
    assert len(compiled) == len(set(shapes)) == 2
    assert all(array.is_deleted() for state in states for array in state.weights.values())
    assert list((tmp_path / "tensorboard" / "relations").rglob("*.xplane.pb"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["joint", "reformer", "ort", "transformer"])
def test_a_paper_preset_takes_real_steps_at_full_size(name, tmp_path):
    write_dataset(tmp_path / "data", workload.scenes(200))
    settings = {
        "data.captions": str(tmp_path / "data"),
        "data.graphs": str(tmp_path / "data") if name in ("joint", "reformer") else "",
        "data.min_word_count": 1,  # 200 images then give COCO's 9,488 words.
        "data.buckets": 1,
        "log_every": 1,
        **{f"{stage}.steps": 2 for stage in ("relations", "captions", "scst")},
    }
    run = Run(to_schema(load_config(f"{name}:paper", settings)), tmp_path / "run")
    run.train()
    lines = tiny.logged(tmp_path / "run")
    assert [line["stage"] for line in lines] == [stage.name for stage in run.stages for _ in range(2)]
    first = next(line for line in lines if line["stage"] == "captions")
    assert first["caption_loss"] == pytest.approx(9.16, abs=0.8), "a guess among 9,488 words"
    assert all(line["gradient_norm"] > 0 for line in lines if line["stage"] != "scst")
