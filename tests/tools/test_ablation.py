import json
import statistics

import pytest

from reformer_jax.cli import main
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.inference.folder import load_model
from reformer_jax.tools.ablation import VARIANTS, table
from tests import tiny


@pytest.mark.parametrize("name", VARIANTS)
def test_every_variant_is_a_valid_override(name):
    changed = to_schema(load_config("joint:paper", VARIANTS[name])) != to_schema("joint:paper")
    assert changed == (name not in ("base", "3-layers"))


def lines_of(scores):
    return [" ".join(line.split()) for line in table(scores).splitlines()]


def test_the_table_has_the_mean_and_the_sample_deviation():
    scores = {
        "a": [{"CIDEr-D": 80.0, "predcls/R@50": 50.0}, {"CIDEr-D": 84.0, "predcls/R@50": 50.0}],
        "b": [{"CIDEr-D": 1.0}],
    }
    assert lines_of(scores)[2:] == ["| a | 2 | 82.0 ± 2.8 | 50.0 ± 0.0 |", "| b | 1 | 1.0 | |"]


def test_the_table_has_mean_recall_and_sgcls():
    lines = lines_of({"a": [{"sgcls/mR@50": 3.0, "sgcls/R@50": 2.0, "predcls/mR@50": 1.0}]})
    assert lines[0] == "| variant | seeds | predcls/mR@50 | sgcls/R@50 | sgcls/mR@50 |"
    assert lines[2] == "| a | 1 | 1.0 | 2.0 | 3.0 |"


def test_a_variant_that_init_from_would_undo_is_refused(tmp_path, capsys):
    layers = load_model("pretrained")[0].config.encoder_layers
    flags = ["--config=joint:demo", "--config.init_from=pretrained", f"--workdir={tmp_path}"]
    assert main(["ablate", *flags, "--variants", "base", "model.dropout=0.3", "6-layers"]) == 2
    message = f"6-layers sets model.encoder_layers = 6, but init_from = pretrained fixes it at {layers}"
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_equal_variants_are_named_and_earlier_ones_stay_on_record(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "reformer_jax.tools.ablation.train", lambda config, _: {"test": {"BLEU-4": config.seed}}
    )
    flags = ["--config=joint:paper", f"--workdir={tmp_path}", "--seeds", "4"]
    assert main(["ablate", *flags, "--variants", "base", "3-layers"]) == 0
    assert "base and 3-layers have the same settings" in capsys.readouterr().err
    assert main(["ablate", *flags, "--variants", "2-layers"]) == 0
    assert list(json.loads((tmp_path / "ablation.json").read_text())) == ["base", "3-layers", "2-layers"]


@pytest.mark.usefixtures("tiny_run")  # Its compiled steps serve here too.
def test_variants_run_over_seeds(tiny_data, tmp_path, capsys):
    flags = [f"--workdir={tmp_path}", *tiny.flags(tiny_data, **{"scst.steps": 0}), "--seeds", "0", "1"]
    assert main(["ablate", *flags, "--variants", "base", "model.hedas=2"]) == 2
    assert "Did you mean model.heads" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

    assert main(["ablate", *flags, "--variants", "frozen-encoder"]) == 0
    runs = [
        json.loads((tmp_path / f"frozen-encoder/seed-{seed}/results.json").read_text()) for seed in (0, 1)
    ]
    recalls = [run["test"]["predcls/R@20"] for run in runs]
    assert f"{statistics.fmean(recalls):.1f} ± {statistics.stdev(recalls):.1f}" in capsys.readouterr().out
    assert runs[0] != runs[1]
    for run in runs:
        assert (
            run["stages"]["captions"]["val"]["predcls/R@20"]
            == run["stages"]["relations"]["val"]["predcls/R@20"]
        )
