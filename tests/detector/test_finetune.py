"""`finetune`, from photographs to the page, with tiny networks."""

import json

import numpy as np
import pytest
from PIL import Image

from reformer_jax import load, read_scenes
from reformer_jax.cli import main
from reformer_jax.detector.networks.weights import DETR
from reformer_jax.inference.folder import load_model, save_model
from reformer_jax.tools.finetune import _captioned
from tests import tiny
from tests.detector.tiny_detr import picture


@pytest.fixture
def command(detector, tiny_weights, tmp_path, monkeypatch):
    """For ten captioned photographs, of which four have a new word, and one without a caption."""
    monkeypatch.setenv(DETR.variable, str(tiny_weights))
    width = next(detector.detect([picture()])).features.shape[1]
    card = tiny.card(feature_dim=width, feature_source=detector.feature_source, max_regions=12, beam_size=1)
    card = card.replace(encoder_layers=1, decoder_layers=1)
    save_model(tmp_path / "start", card, tiny.weights(card))
    (photos := tmp_path / "my photos").mkdir()
    for number in range(11):
        pixels = np.random.default_rng(number).integers(256, size=(6, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((64, 48)).save(photos / f"{number}.png")
    rows = [f"{number}.png,w1 {'zorp' if number < 4 else 'w2'} w3" for number in range(10)]
    (tmp_path / "captions.csv").write_text("\n".join(["image,caption", *rows]))
    flags = {"captions": "captions.csv", "workdir": "run, mine@2", "model": "start"}
    return ["finetune", str(photos), *(f"--{flag}={tmp_path / name}" for flag, name in flags.items())]


def test_it_learns_the_captions_keeps_the_graph_and_resumes(command, tmp_path, capsys):
    command += ["--config.captions.steps=40", "--config.captions.learning_rate=0.03"]
    assert main(command) == 0
    workdir, printed = tmp_path / "run, mine@2", capsys.readouterr().out
    assert "2 held-out photographs" in printed and "data:image" in (workdir / "comparison.html").read_text()

    old, new = load_model(tmp_path / "start"), load_model(workdir)
    assert new.card.words == (*old.card.words, "zorp") and new.card.labels == old.card.labels
    moved = {
        name.split(".")[0] for name in old.weights if not np.array_equal(old.weights[name], new.weights[name])
    }
    assert moved == {"decoder"}
    scenes = list(read_scenes(workdir / "finetune/scenes.jsonl"))
    assert len(scenes) == 10
    before, after = (
        load(each).log_probability(scenes[9], "w1 w2 w3") for each in (tmp_path / "start", workdir)
    )
    assert after > before + 1

    (trained,) = workdir.glob("finetune/training-*")
    rehearsed = {s.id.split()[0] for s in read_scenes(trained, "train") if s.id.endswith("rehearsed")}
    held_out = {scene.id for scene in read_scenes(trained, "test")}
    assert rehearsed == {f"{number}.png" for number in range(4, 10)} - held_out

    assert main(command) == 0
    again = capsys.readouterr()
    assert again.out == printed and "Nothing was trained" in again.err


def test_photographs_are_found_under_the_numbers_of_a_coco_file(command, tmp_path):
    images = [{"id": 70 + number, "file_name": f"{number}.png"} for number in (3, 5)]
    annotations = [{"id": image["id"], "image_id": image["id"], "caption": "w1"} for image in images]
    (tmp_path / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    found = _captioned(tmp_path / "my photos", tmp_path / "coco.json", skip_bad=False)
    assert sorted(photo.id for photo in found) == ["3.png", "5.png"]


@pytest.mark.parametrize(
    ("flag", "row", "message"),
    [
        ("--hold-out=0", "", "Give a share"),
        ("--config.captions.steps=many", "", "whole number"),
        ("--hold-out=0.2", "\nlost.png,w1", "lost.png"),
    ],
)
def test_a_fault_is_named_before_anything_is_extracted(flag, row, message, command, tmp_path, capsys):
    with open(tmp_path / "captions.csv", "a") as file:
        file.write(row)
    assert main([*command, flag]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run, mine@2").exists()
