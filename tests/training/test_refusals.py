"""What is wrong with a run is said, with the remedy, before anything compiles."""

import argparse
import dataclasses
import re
import sys
from pathlib import Path

import jax
import pytest

from reformer_jax import UserError, load_config
from reformer_jax.cli import flags as config_flags
from reformer_jax.cli import main
from reformer_jax.config import Config, flatten
from reformer_jax.config_files import to_schema
from reformer_jax.data.demo import generate
from reformer_jax.data.writing import write_dataset
from reformer_jax.runtime import files
from reformer_jax.training.run import Run
from tests import tiny


@pytest.fixture
def compilations():
    seen = []

    def listen(event, *_, **__):
        if "compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.captions.epoch=3", "Unknown config key captions.epoch. Did you mean captions.epochs"),
        ("--config.model=3", "Unknown config key model"),
        ("--config.data.captions=no/such", "data.captions: no/such does not exist.*pack"),
        ("--config.captions.batch_size=0", "captions.batch_size = 0 is out of range. Give 1 or more"),
        ("--config.captions.batch_size=many", "Give a whole number"),
        ("--config.scst.microbatches=3", "scst.batch_size = 8 does not divide.*--config.scst.batch_size=9"),
        ("--config.mesh.fsdp=3", "leave mesh.data at -1"),
        ("--config.model.heads=3", "multiple of model.heads"),
        ("--config.scst.baseline=best", "Use one of: mean_of_others, greedy"),
        ("--config.scst.learning_rate=1e999", "out of range"),
        ("--config.data.min_word_count=9999", "min_word_count=1"),
        ("--config.data.graphs=~/no/such", "data.graphs: /.*no/such does not exist"),
        ("--config.init_from=nowhere", "nowhere does not exist"),
        ("--config=joint:huge", "Use one of: demo, small, paper"),
        ("--config=jont", "Give a file's path, or one of: joint, ort, reformer, transformer"),
        ("--epochs=3", "--config.KEY=VALUE"),
        ("--processes=2", "Give all three"),
    ],
)
def test_bad_settings(flag, message, tiny_data, tmp_path, capsys, compilations):
    assert main(["train", f"--workdir={tmp_path / 'run'}", *tiny.flags(tiny_data), flag]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not compilations
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["joint", "reformer", "ort", "transformer"])
@pytest.mark.parametrize("preset", ["demo", "small", "paper"])
def test_every_shipped_config_plans_its_stages(name, preset, tiny_data):
    config = load_config(
        f"configs/{name}.py:{preset}", {"data.graphs": tiny_data[0], "data.captions": tiny_data[1]}
    )
    stages = [stage.name for stage in Run(to_schema(config)).stages]
    assert stages == ["relations"] * (name in ("joint", "reformer")) + ["captions", "scst"]


def test_a_real_preset_needs_data():
    with pytest.raises(UserError, match=r"--config\.data\.captions=FOLDER"):
        Run(to_schema("joint:small"))


def test_only_the_demo_preset_generates_data_whatever_the_name(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import reformer_jax\ndef get_config(preset='paper'): return reformer_jax.load_config(f'ort:{preset}')"
    )
    mine = to_schema(str(tmp_path / "mine.py"))
    assert (mine.name, mine.data.generated) == ("mine-paper", False)
    assert load_config("joint", {"name": "first try"}).data.generated


def test_a_run_s_own_config_file_is_a_config(tiny_run, tiny_data):
    assert to_schema(str(tiny_run / "config.json")) == to_schema(tiny.config(tiny_data))


def test_an_untrained_encoder_is_not_frozen(tiny_data):
    with pytest.raises(UserError, match="untrained encoder"):
        Run(to_schema(tiny.config(tiny_data, "ort", freeze_encoder=True)))


def test_a_bucket_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(UserError, match=r"Install the \[gcs\] extra"):
        files.as_path("gs://b/data")


@pytest.mark.parametrize(
    ("role", "lacking", "message"),
    [
        (0, {"labels": None}, "relations but no labels"),
        (1, {"labels": None, "features": None}, "no features or labels"),
    ],
)
def test_held_out_data_that_cannot_be_scored(role, lacking, message, tiny_data, tmp_path):
    scenes = generate(0, {"train": 8, "val": 2})
    write_dataset(
        tmp_path / "d", (scene.replace(**lacking) if scene.split == "val" else scene for scene in scenes)
    )
    data = [tmp_path / "d" if each == role else tiny_data[each] for each in range(2)]
    with pytest.raises(UserError, match=f"in the val split .*{message}"):
        Run(to_schema(tiny.config(data)))


def test_overrides_are_read_by_the_type_of_their_key():
    flags = [
        "--config.data.captions=2014",
        "--config.scst.steps",
        "0",
        "--config.freeze_encoder",
        "--config.model.use_boxes=false",
    ]
    config_flags.add_config(parser := argparse.ArgumentParser())
    config = to_schema(
        load_config(
            "joint", config_flags.overrides(parser.parse_args([*flags, "--config.scst.learning_rate=1e-5"]))
        )
    )
    assert (config.data.captions, config.scst.steps, config.scst.learning_rate) == ("2014", 0, 1e-5)
    assert config.freeze_encoder and not config.model.use_boxes


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    names = {
        re.sub(r"^(relations|captions|scst)\.", ".", key) for key in flatten(dataclasses.asdict(Config()))
    }
    assert [name for name in names if f"{name}`" not in manual] == []


def packed(folder, **changes):
    write_dataset(folder, (scene.replace(**changes) for scene in generate(0, {"train": 8})))
    return folder


def test_with_one_kind_of_data_the_stages_that_it_allows_run(tiny_data):
    for data, names in (((tiny_data[0], ""), ["relations"]), (("", tiny_data[1]), ["captions", "scst"])):
        stages = Run(to_schema(tiny.config(data))).stages
        assert [stage.name for stage in stages] == names
        assert not any(stage.keeps_graph for stage in stages)


def test_labels_stand_in_for_features_and_a_later_stage_adds_them(tiny_data, tmp_path):
    labels_only = packed(tmp_path / "d", features=None)
    ort = Run(to_schema(tiny.config(("", labels_only), "ort"))).stages[0].card.config
    assert ort.use_labels and not ort.use_features
    stages = Run(to_schema(tiny.config((labels_only, tiny_data[1])))).stages
    assert [stage.card.feature_dim for stage in stages] == [0, 32, 32]


@pytest.mark.parametrize(
    ("graphs", "captions", "message"),
    [
        ({}, {"feature_source": "another detector"}, "across extractors"),
        ({"features": None}, {"labels": None, "relations": None}, "only boxes in common"),
    ],
)
def test_label_inference_without_common_inputs_needs_asking_for(tmp_path, graphs, captions, message):
    data = packed(tmp_path / "graphs", **graphs), packed(tmp_path / "captions", **captions)
    with pytest.raises(UserError, match=f"{message}.*inferred_labels.force=True"):
        Run(to_schema(tiny.config(data)))
    assert Run(to_schema(tiny.config(data, **{"inferred_labels.force": True}))).stages[1].keeps_graph


def test_fine_tuning_on_other_features_needs_asking_for(tiny_run, tmp_path, caplog):
    data, start = (
        ("", packed(tmp_path / "d", feature_source="another")),
        {"init_from": str(tiny_run / "model")},
    )
    with pytest.raises(UserError, match=r"data\.captions has .*'another'.*leave init_from out"):
        Run(to_schema(tiny.config(data, **start)))
    Run(to_schema(tiny.config(data, **start, **{"inferred_labels.force": True})))
    assert "what the model learned of features is lost" in caplog.text
