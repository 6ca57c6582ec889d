"""The benchmarks' commands, at a size at which their numbers mean nothing."""

import functools
import re

import pytest

from benchmarks import accelerator, claims, common, photographs

SMALL = {"width": 16, "heads": 2, "ffn_width": 16, "encoder_layers": 1, "decoder_layers": 1, "max_words": 6}
SETTINGS = [f"model.{key}={value}" for key, value in SMALL.items()]


def cells(printed):
    rows = (re.split(r" *\| *", line.strip("| ")) for line in printed.splitlines() if line.startswith("|"))
    return {title.strip("`"): rest for title, *rest in rows}


def test_the_claims_compare_models_that_differ(tiny_data, monkeypatch):
    configs = {}
    monkeypatch.setattr(
        "reformer_jax.train", lambda config, folder: configs.update({folder.name: str(config)})
    )
    assert claims.main([str(tiny_data[1]), str(tiny_data[0]), "--train", *claims.TRAININGS]) == 0
    assert len(set(configs.values())) == len(claims.TRAININGS)
    assert [name for name, config in configs.items() if str(tiny_data[0]) in config] == [
        *("reformer", "reformer-without-L_r", "reformer-frozen", "joint")
    ]


def signing(log, name):
    def sign():
        with log.open("a") as file:
            file.write(name)

    return common.Side(sign, 2, lambda: {"name": name})


def test_sides_take_turns(tmp_path):
    sides = common.time_in_turns([functools.partial(signing, tmp_path / "log", name) for name in "ab"], 2)
    assert (tmp_path / "log").read_text() == "aabb" * 3
    assert [side["name"] for side in sides] == ["a", "b"]


def test_another_checkout_is_timed_on_its_own_code(tmp_path):
    (package := tmp_path / "reformer_jax").mkdir()
    (package / "__init__.py").touch()
    (package / "__main__.py").write_text("import sys; open('ran', 'w').write(' '.join(sys.argv[1:]))")
    photographs.Command(["reformer_jax", "predict"], tmp_path, "out.jsonl").run(["a.jpg"])
    assert (tmp_path / "ran").read_text() == "predict a.jpg --out=out.jsonl"


@pytest.mark.slow
def test_the_accelerator_command_fills_its_tables(capsys):
    accelerator.main(["--images=4", "--set", *SETTINGS])
    found = cells(capsys.readouterr().out)
    assert found["float32"] == ["0.0e+00"] * 2, "the CPU against itself"
    assert 0 < float(found["bfloat16"][1]) < 0.1
    for row in ("SCST", "greedy", "cross-entropy, kept busy", "fused by xla"):
        assert re.fullmatch(r"\d+\.\d+", found[row][0])
    hours = [float(row[1]) for title, row in found.items() if "epochs" in title]
    assert len(hours) == 2 and float(found["both"][-1]) == pytest.approx(sum(hours), abs=0.02)
