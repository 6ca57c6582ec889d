"""A model folder that was damaged, edited or written by a later release is never used in silence."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import reformer_jax
from reformer_jax import Scene, UserError
from reformer_jax.config import ModelConfig
from reformer_jax.inference.folder import SHIPPED_MODEL, default_model, find_model, load_model, save_model
from reformer_jax.inference.model import Model
from reformer_jax.inference.photographs import each_image
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network

CONFIG = ModelConfig(width=8, heads=2, ffn_width=8, encoder_layers=1, decoder_layers=1)
CARD = Card(
    CONFIG,
    words=("a", "dog", "runs"),
    feature_dim=4,
    outputs=("captions",),
    names=(("label", "puppy", "dog"),),
)


@pytest.fixture(scope="module")
def weights():
    random = np.random.default_rng(0)
    return {name: random.normal(size=x.shape).astype(np.float16) for name, x in Network.shapes(CARD).items()}


@pytest.fixture
def folder(tmp_path, weights):
    save_model(tmp_path, CARD, weights)
    return tmp_path


def edit(folder, config=(), **fields):
    content = json.loads((folder / "model.json").read_text()) | fields
    content["config"].update(config)
    (folder / "model.json").write_text(json.dumps(content, indent=4, sort_keys=True))


def without_checksums(folder, weights):
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")


def test_settings_that_leave_the_weights_alone_may_be_edited(folder, weights):
    edit(folder, beam_size=7, config={"max_words": 30, "dropout": 0})
    card, found = load_model(folder)
    assert (card.beam_size, card.config.max_words, card.words) == (7, 30, CARD.words)
    np.testing.assert_equal(found, {name: array.astype(np.float32) for name, array in weights.items()})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"words": ["runs", "dog", "a"]}, "saved with in: words"),
        ({"config": {"heads": 4}}, "saved with in: config.heads"),
        ({"outputs": ["captions", "relations"]}, "saved with in: outputs"),
        ({"config": {"heads": 3}}, "does not divide"),
        ({"words": None}, "words is not a list"),
        ({"beam_size": "5"}, "beam_size = '5' has the wrong type"),
        ({"min_confidence": "high"}, "Give a number"),
        ({"names": [["label"]]}, "names is not a list of rows"),
        ({"max_regions": 0}, "max_regions = 0 is out of range"),
        ({"notes": "May"}, "has notes, which release .* upgrade"),
        ({"config": {"experts": 2}}, "has config.experts, which release .* upgrade"),
    ],
)
def test_other_edits_are_named(folder, changes, message):
    edit(folder, **changes)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_one_flipped_bit_shows(folder):
    content = bytearray((folder / "weights.safetensors").read_bytes())
    content[-2] ^= 1
    (folder / "weights.safetensors").write_bytes(content)
    with pytest.raises(UserError, match=r"weights\.safetensors is missing or damaged .*checksum"):
        load_model(folder)


def test_a_folder_without_checksums_opens_and_gets_the_other_checks(folder, weights):
    without_checksums(folder, weights)
    assert load_model(folder)[0] == CARD
    name = min(weights)
    without_checksums(folder, weights | {name: weights[name] * np.nan})
    with pytest.raises(UserError, match=f"{name} holds NaN"):
        load_model(folder)
    without_checksums(folder, weights | {"gate": weights[name]})
    with pytest.raises(UserError, match=r"holds gate, .* upgrade"):
        load_model(folder)


def test_wrong_arguments_are_blamed_and_not_the_detector(folder, monkeypatch):
    monkeypatch.setattr(Model, "detector", property(lambda _: pytest.fail("the detector was asked")))
    model = reformer_jax.load(folder)
    (folder / "empty").mkdir()
    for source, message in [
        (folder / "empty", "empty holds no photographs"),
        ([folder / "typo.jpg"], "typo.jpg does not exist"),
        ([np.zeros((4, 4), np.uint8), folder / "typo.jpg"], "typo.jpg does not exist"),
        (folder / "model.json", "model.json is not a readable photograph"),
        ({"id": 1}, "A dict cannot be described"),
    ]:
        with pytest.raises(UserError, match=message):
            model.describe(source)
    with pytest.raises(UserError, match="takes one image"):
        model.explain(folder)
    with pytest.raises(UserError, match=r"not a list\. Pack scenes first"):
        model.evaluate([Scene(id=1, width=9, height=9)])


def test_a_folder_is_described_photograph_by_photograph(folder, monkeypatch):
    (folder / "photos").mkdir()
    for name in ("b.png", "a.png"):
        Image.new("RGB", (4, 4)).save(folder / "photos" / name)
    monkeypatch.setattr(
        Model,
        "detector",
        SimpleNamespace(detect=lambda paths: (Scene(id=p.id, width=4, height=4) for p in paths)),
    )
    monkeypatch.setattr(
        "reformer_jax.inference.model.predictions", lambda _, scenes, *__: ((s, s) for s in scenes)
    )
    assert [scene.id for scene in reformer_jax.load(folder).describe(folder / "photos")] == ["a.png", "b.png"]


def test_a_readme_is_renewed_until_somebody_edits_it(folder, weights):
    save_model(folder, CARD, weights, {"test": {"BLEU-4": 12.3}})
    text = (folder / "README.md").read_text()
    assert "12.3" in text
    (folder / "README.md").write_text(text + "Mine.")
    save_model(folder, CARD, weights, {"test": {"BLEU-4": 45.6}})
    assert (folder / "README.md").read_text() == text + "Mine."


def test_the_first_releases_readme_is_renewed_with_its_terms(folder, weights):
    old = (
        "<!-- Generated by reformer-jax. Delete this line to keep your edits. -->\n\n12.3\n\nLicence: ours.\n"
    )
    (folder / "README.md").write_text(old)
    for _ in range(2):
        save_model(folder, CARD, weights, {"test": {"BLEU-4": 45.6}})
        text = (folder / "README.md").read_text()
        assert "45.6" in text and "12.3" not in text and text.count("Licence: ours.") == 1
        assert (folder / "README.earlier.md").read_text() == old


def test_a_model_is_saved_beside_somebodys_readme(folder):
    (clone := folder / "clone").mkdir()
    (clone / "README.md").write_text("Mine.")
    reformer_jax.load(folder).save(clone)
    assert (clone / "README.md").read_text() == "Mine." and load_model(clone).card == CARD
    with pytest.raises(UserError, match="exists already"):
        reformer_jax.load(folder).save(clone)


def test_terms_are_read_through_subheadings_and_into_a_copy(folder):
    parts = [
        "# Licence plates",
        "Research use only.",
        "## Terms",
        "### Weights",
        "Ask us.",
        "## Data",
        "Cars.",
    ]
    (folder / "README.md").write_text("\n\n".join([*parts, "CC BY-NC 4.0"]))
    reformer_jax.load(folder).save(folder / "copy")
    terms = ("Research use only.", "**Weights**", "Ask us.", "CC BY-NC 4.0")
    assert load_model(folder).card.terms == load_model(folder / "copy").card.terms == terms


def test_a_folder_hides_a_shipped_model_only_if_it_holds_one(tmp_path, weights, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").mkdir()
    assert (str(find_model("pretrained")), default_model()) == (str(SHIPPED_MODEL), "pretrained")
    save_model("pretrained", CARD, weights)
    assert (str(find_model("pretrained")), default_model()) == ("pretrained", str(SHIPPED_MODEL))


def test_photographs_of_one_name_from_a_generator_are_told_apart(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("RGB", (4, 4)).save(tmp_path / name / "1.jpg")
    assert sorted(photo.id for photo in each_image(tmp_path.glob("*/1.jpg"))) == ["a/1.jpg", "b/1.jpg"]
