"""Each flag and function that names an output refuses a bad one with its cause, before any work."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import reformer_jax
from reformer_jax import Scene, UserError
from reformer_jax.cli import main

SCENE = Scene(
    id=1, width=64, height=64, boxes=[[1, 1, 40, 40]], labels=["dog"], caption="a dog", captions=["a dog"]
)
BAD = {"notes/x.html": "notes is not a folder", "file:///x.html": "is an address"}
ONE_FILE = [
    *(f"predict scenes.jsonl --{flag}" for flag in ("out", "coco", "html")),
    "evaluate pretrained data --split train --out",
    "extract photo.png --weights absent --out",
    "score scenes.jsonl --references scenes.jsonl --html",
]
FOLDER = [
    "predict scenes.jsonl --png",
    *(f"score scenes.jsonl --references scenes.jsonl --{flag}" for flag in ("figures", "tables")),
    "train --workdir",
    "ablate --variants base --workdir",
    "compile --topology v5e:2x2 --hlo",
    "import weights.pth infos.pkl",
    "pack {} scenes.jsonl",
]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").write_text("text")
    Image.new("RGB", (64, 64)).save("photo.png")
    shutil.copy("photo.png", "scan.html")
    reformer_jax.write_scenes("scenes.jsonl", [SCENE])
    reformer_jax.pack("data", [SCENE])
    before = sorted(os.listdir())
    yield
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("command", ONE_FILE + FOLDER)
def test_commands(command, home, capsys):
    bad = BAD | {"scan.html": "is a photograph"} if command in ONE_FILE else BAD
    for path, cause in bad.items():
        assert main((command if "{}" in command else command + " {}").format(path).split()) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "write",
    [
        lambda path: reformer_jax.write_scenes(path, [SCENE]),
        lambda path: reformer_jax.pack(path, [SCENE]),
        lambda path: reformer_jax.load().save(path),
        lambda path: reformer_jax.train("joint", path),
        lambda path: reformer_jax.score("scenes.jsonl", "scenes.jsonl", java=False).save(path),
    ],
)
def test_functions(write, home):
    for path, cause in BAD.items():
        with pytest.raises(UserError, match=cause):
            write(path)
