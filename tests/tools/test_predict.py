"""`predict`, `Model.explain` and the end of `train`, with a tiny untrained model."""

import base64
import dataclasses
import io
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from etils import epath
from PIL import Image

import reformer_jax
from reformer_jax.cli import main
from reformer_jax.config import Config, ModelConfig
from reformer_jax.errors import UserError
from reformer_jax.formats.photos import photo_id, read_photo
from reformer_jax.inference import questions
from reformer_jax.inference.folder import save_model
from reformer_jax.inference.model import Model
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network
from reformer_jax.runtime import caches, provenance
from reformer_jax.scene import Scene
from reformer_jax.tools.run_summary import summary

CONFIG = ModelConfig(width=16, ffn_width=16, heads=2, encoder_layers=1, decoder_layers=1, max_words=4)
CARD = Card(
    dataclasses.replace(CONFIG, use_features=False, use_boxes=True, use_labels=True, relation_head=True),
    words=("a", "dog", "cat", "on"),
    labels=("dog", "cat"),
    predicates=("on", "under"),
    max_regions=3,
    beam_size=1,
    outputs=("captions", "relations"),
)
SCENE = Scene(
    id=7,
    width=40,
    height=30,
    boxes=[[0, 0, 20, 20], [30, 0, 31, 1], [10, 10, 40, 30], [25, 2, 38, 12]],
    labels=["dog", "cat", "cat", "dog"],
    captions=["Two pets."],
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("run") / "model"
    shapes = Network.shapes(CARD)
    weights = {name: random.normal(0, 0.4, x.shape).astype(np.float32) for name, x in shapes.items()}
    weights["decoder.output_bias"][:2] = -99  # Captions of full length, without unknown words.
    save_model(folder, CARD, weights)
    return folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A folder of inputs, and a stand-in for DETR that finds the same boxes in every photograph."""

    def detect(photos, on_error=None):
        for position, photo in enumerate(photos):
            try:
                read_photo(photo)
                yield SCENE.replace(id=photo_id(photo, position), captions=())
            except UserError as error:
                on_error(error)

    monkeypatch.setattr(Model, "detector", SimpleNamespace(detect=detect))
    monkeypatch.setattr(caches, "enable_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    reformer_jax.write_scenes("one.jsonl", [SCENE])
    reformer_jax.write_scenes("two.jsonl", [SCENE, SCENE.replace(id=8)])
    for folder, colour in {"a": None, "b": "red", "c": "blue"}.items():
        path = tmp_path / "photos" / folder / "x.png"
        path.parent.mkdir(parents=True)
        Image.new("RGB", (40, 30), colour).save(path) if colour else path.write_text("damaged")


@pytest.fixture
def predict(model):
    return lambda line: main(["predict", *line.split(), "--model", str(model), "--batch-size", "1"])


def test_a_later_command_traces_nothing_unless_a_choice_or_the_code_differs(predict, model, monkeypatch):
    def traces(flags, **choices):
        traced.clear()
        questions.jitted("cpu").clear_cache()
        assert predict(f"one.jsonl --out found.jsonl {flags}") == 0
        count, (found,) = len(traced), reformer_jax.read_scenes("found.jsonl")
        plain = reformer_jax.load(model).describe(SCENE, **choices)
        assert (found.caption, len(found.candidates or ())) == (plain.caption, choices.get("n_best", 0))
        assert [r[:3] for r in found.relations] == [r[:3] for r in plain.relations]
        return count

    traced, call = [], questions.Describe.__call__
    monkeypatch.setattr(questions.Describe, "__call__", lambda *each: traced.append(1) or call(*each))
    monkeypatch.setenv("REFORMER_JAX_CACHE", "cache")
    assert [traces(""), traces("--seed 1"), traces("--n-best 2", n_best=2)] == [
        2,
        0,
        2,
    ]  # The graph has more boxes.
    monkeypatch.setitem(provenance._SOURCES, "model/decoder.py", b"edited")
    assert traces("") == 2


def test_attention_follows_its_boxes_and_skips_those_unseen(model):
    loaded, order = reformer_jax.load(model), [2, 0, 3, 1]
    first = loaded.explain(SCENE)
    second = loaded.explain(SCENE.replace(boxes=SCENE.boxes[order], labels=[SCENE.labels[i] for i in order]))
    assert first.scene.caption == loaded.describe(SCENE).caption
    assert first.word_attention.sum(axis=1) == pytest.approx([1] * 4)
    assert first.box_attention.sum(axis=1) == pytest.approx([1, 0, 1, 1])
    assert not first.word_attention[:, 1].any() and not first.box_attention[:, 1].any()
    assert np.allclose(second.word_attention, first.word_attention[:, order], atol=1e-5)
    assert np.allclose(second.box_attention, first.box_attention[order][:, order], atol=1e-5)


def test_a_words_attention_is_that_of_the_step_which_chose_it(model):
    loaded = reformer_jax.load(model)
    one, other = (loaded.explain(SCENE, caption).word_attention for caption in ("A dog on.", "a cat on"))
    assert np.isclose(one, other, atol=1e-6).all(axis=1).tolist() == [True, True, False]


def test_explain_takes_a_photograph_or_an_empty_scene(model):
    loaded = reformer_jax.load(model)
    assert loaded.explain("photos/b/x.png").photo.getpixel((0, 0)) == (255, 0, 0)
    assert "no object was found" in loaded.explain(Scene(id=1, width=9, height=9))._repr_html_()


def test_each_figure_has_its_own_photograph(predict, capsys):
    assert predict("photos one.jsonl --html out/p.html --png figures --out o.jsonl") == 2
    printed = capsys.readouterr()
    assert printed.out == "" and "photos/a/x.png" in printed.err
    colours = []
    for section in Path("out/p.html").read_text(encoding="utf-8").split("<section")[1:]:
        data = re.search(r'base64,([^"]+)', section)
        colours.append(data and np.argmax(Image.open(io.BytesIO(base64.b64decode(data[1]))).getpixel((0, 0))))
    assert colours == [0, 2, None]
    names = {path.name for path in Path("figures").iterdir()}
    assert names == {"b_x.png.png", "c_x.png.png", "7.png"}
    assert len(list(reformer_jax.read_scenes("o.jsonl"))) == 3


def test_archives_and_lists_tell_photographs_of_one_name_apart(predict, model):
    archive, loaded = shutil.make_archive("all", "zip", "photos"), reformer_jax.load(model)
    assert predict("all.zip --out o.jsonl --html p.html") == 2
    assert sorted(scene.id for scene in reformer_jax.read_scenes("o.jsonl")) == ["b/x.png", "c/x.png"]
    found = loaded.describe(["photos/b/x.png", "photos/c", "photos/b/x.png"])
    assert [scene.id for scene in found] == ["b/x.png", "c/x.png", "b/x.png"]
    with pytest.raises(UserError, match="takes one image"):
        loaded.explain(archive)


def test_a_terminal_gets_text_and_a_pipe_a_scene_file(predict, capsys, monkeypatch):
    assert predict("one.jsonl") == 0
    caption = json.loads(capsys.readouterr().out)["caption"]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert predict("one.jsonl") == 0
    assert capsys.readouterr().out.startswith(f"image 7\n  caption:   {caption}\n  graph:  ")


def test_one_png_takes_one_image(predict, capsys):
    assert predict("two.jsonl --png f.png") == 2
    assert "Give --png a folder" in capsys.readouterr().err and not Path("f.png").exists()
    assert predict("one.jsonl --png f.png --coco c.json") == 0
    assert Image.open("f.png").info["Description"] == json.loads(Path("c.json").read_text())[0]["caption"]


def test_earlier_results_outlive_a_run_that_could_read_nothing(predict):
    Path("p.html").write_text("earlier")
    assert predict("photos/a --html p.html --out one.jsonl") == 2
    assert Path("p.html").read_text() == "earlier" and len(list(reformer_jax.read_scenes("one.jsonl"))) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("one.jsonl --out photos/../one.jsonl", "is an input too"),
        ("one.jsonl --sizes two.jsonl --coco two.jsonl", "is an input too"),
        ("photos/b --png photos/b/x.png", "is an input too"),
        ("--png photos/b/x.png photos/c/x.png", "is a photograph"),
        ("--html photos/b/x.png photos/c/x.png", "is a photograph"),
        ("one.jsonl --out same --html same", "given to --out"),
        ("one.jsonl --html photos", "is a folder"),
        ("one.jsonl --html two.jsonl/p.html", "is not a folder"),
        ("one.jsonl --png two.jsonl", "is not a folder"),
        (f"one.jsonl --html {'x' * 300}", "Cannot write"),
        ("photos --png f.png", "Give --png a folder"),
        ("photos --coco c.json", "no COCO id"),
        ("one.jsonl typo.jsonl --html p.html", "typo.jsonl does not exist"),
    ],
)
def test_mistakes_are_refused_before_the_model_is_read(predict, line, message, capsys, monkeypatch):
    monkeypatch.setattr("reformer_jax.inference.model.load_model", None)
    assert predict(line) == 2
    assert message in capsys.readouterr().err


def test_training_ends_with_a_page_of_held_out_scenes(model):
    split = type("Split", (list,), {"read": lambda self, rows: [self[row] for row in rows]})
    source = SimpleNamespace(role="captions", held_out=lambda name: split([SCENE]), train=split())
    run = SimpleNamespace(
        config=Config(),
        stages=[SimpleNamespace(source=source)],
        workdir=epath.Path(model.parent),
        has_trained=True,
    )
    text, page = summary(run, {}), model.parent / "examples.html"
    assert "reference: Two pets." in text and text.endswith(str(page))
    assert "Reference: Two pets." in page.read_text(encoding="utf-8")
