"""A model and the extractor that its card names."""

import dataclasses

import pytest

from reformer_jax import UserError, load
from reformer_jax.detector import Detector
from reformer_jax.detector.networks.weights import DETR, DINOV2, FASTER_RCNN
from reformer_jax.feature_source import parse_source, recipe_for
from reformer_jax.formats.parsing.report import MAX_BOXES
from reformer_jax.inference.folder import load_model, read_card, save_model
from reformer_jax.inference.photographs import detector_for
from tests import tiny
from tests.detector import random_faster_rcnn, tiny_dinov2
from tests.detector.tiny_detr import picture


@pytest.fixture
def with_dinov2(tiny_weights, tiny_dinov2_weights, monkeypatch):
    monkeypatch.setenv(DETR.variable, str(tiny_weights))
    return Detector(size=64, features="dinov2", regions="10-50")


@pytest.fixture
def model(tiny_run, with_dinov2, tmp_path):
    card = dataclasses.replace(
        load_model(tiny_run)[0], feature_dim=2 * tiny_dinov2.WIDTH, feature_source=with_dinov2.feature_source
    )
    save_model(tmp_path / "model", card, tiny.weights(card))
    return load(tmp_path / "model")


def test_a_photograph_is_extracted_as_the_training_data_was(model, with_dinov2):
    direct, by_hand = model.describe(picture()), model.describe(next(with_dinov2.detect([picture()])))
    assert direct.relations and (direct.caption, direct.relations) == (by_hand.caption, by_hand.relations)


def test_features_of_other_weights_are_refused_with_the_variable(model, tmp_path, monkeypatch):
    monkeypatch.setenv(DINOV2.variable, str(tiny_dinov2.save(tmp_path, seed=1)))
    (scene,) = Detector(size=64, features="dinov2", regions="10-50").detect([picture()])
    with pytest.raises(UserError, match=f"own weights.*{DINOV2.variable}"):
        model.describe(scene)


def test_a_model_of_bottom_up_features_takes_photographs_and_says_once_how(
    tiny_run, tiny_faster_rcnn, tmp_path, monkeypatch, said
):
    monkeypatch.setenv(FASTER_RCNN.variable, str(tiny_faster_rcnn))
    card = dataclasses.replace(
        load_model(tiny_run)[0], feature_dim=random_faster_rcnn.CHANNELS, feature_source="bottom-up"
    )
    save_model(tmp_path, card, tiny.weights(card))
    found = load(tmp_path).describe(picture())
    assert found.caption is not None and set(found.labels) <= set(random_faster_rcnn.CLASSES)
    assert said.text.count("close to Caffe's, not equal") == 1
    assert "/size=600/" in Detector.from_source("bottom-up").feature_source


def test_the_shipped_model_names_the_options_that_make_its_features(detector):
    with pytest.raises(UserError, match="`reformer-jax extract --features siglip --detector"):
        load().describe(next(detector.detect([picture()])))


def test_the_default_recipe_is_the_shipped_models():
    shipped = parse_source(read_card("pretrained").feature_source)
    assert dataclasses.replace(shipped, digests={}) == recipe_for()


def test_the_flickr8k_model_was_trained_on_the_hubs_weights(real_detr, real_dinov2):
    source = load_model("flickr8k")[0].feature_source
    assert source == Detector(features="dinov2", regions="10-50").feature_source


def test_an_imported_model_gets_the_bottom_up_detector_and_says_so(monkeypatch, said):
    monkeypatch.setattr("reformer_jax.detector.Detector.from_source", lambda source, *_, **__: source)
    imported = tiny.card(feature_dim=2048, max_regions=MAX_BOXES)
    assert detector_for(imported) == "bottom-up" and "taken to read bottom-up" in said.text
    with pytest.raises(UserError, match="unnamed extractor"):
        detector_for(imported.replace(max_regions=50))
