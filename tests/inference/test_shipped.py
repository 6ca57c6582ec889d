"""The two shipped models. What worked with the Flickr8k model under the name `pretrained` still does."""

import json

import numpy as np
import pytest
import skimage.data

import reformer_jax
from reformer_jax import Scene, UserError, load
from reformer_jax.config_files import to_schema
from reformer_jax.detector.networks.checkpoint import HUB_MODELS
from reformer_jax.feature_source import Recipe
from reformer_jax.inference.folder import Trained, load_model
from reformer_jax.inference.readme import readme
from reformer_jax.inference.shipped import stand_in
from reformer_jax.training.run import Run


def scene(source, **fields):
    features = np.random.default_rng(0).normal(size=(2, 768)).astype(np.float16)
    regions = {"boxes": [[100, 20, 200, 250], [60, 120, 320, 380]], "labels": ["person", "horse"]}
    given = {"features": features, "feature_source": source} if source != "none" else {}
    return Scene(id=1, width=400, height=400, **regions, **given, **fields)


def source_of(name):
    return load_model(name)[0].feature_source


def packed(folder, source):
    reformer_jax.pack(folder, [scene(source, captions=["a man riding a horse"])])
    return folder


def first_words(data, workdir):
    settings = {"init_from": "pretrained", "data.captions": str(data), "scst.steps": 0}
    return Run(to_schema(reformer_jax.load_config("joint", settings)), workdir).stages[0].card.words[:100]


@pytest.mark.parametrize("named", [True, False])
def test_dinov2_features_are_described_by_the_flickr8k_model(named):
    given = scene(source_of("flickr8k") if named else None)
    found, expected = load().describe(given), load("flickr8k").describe(given)
    assert found.caption and (found.caption, found.relations) == (expected.caption, expected.relations)


def test_dinov2_features_are_evaluated_by_the_flickr8k_model(tmp_path):
    data = packed(tmp_path / "data", source_of("flickr8k"))
    assert load().evaluate(data, "train", batch_size=1) == load("flickr8k").evaluate(
        data, "train", batch_size=1
    )


@pytest.mark.parametrize("name", ["pretrained", "flickr8k"])
def test_fine_tuning_starts_from_the_model_that_reads_the_features(name, tmp_path):
    words = first_words(packed(tmp_path / "data", source_of(name)), tmp_path / "run")
    assert words == load_model(name)[0].words[:100]


def test_a_run_that_began_with_the_flickr8k_model_keeps_it(tmp_path):
    data, (card, weights) = packed(tmp_path / "data", "none"), load_model("flickr8k")
    assert first_words(data, tmp_path) != card.words[:100]
    (tmp_path / "run.json").write_text(json.dumps({"inputs": {"init_from": Trained(None, weights).digest}}))
    assert first_words(data, tmp_path) == card.words[:100]


def test_boxes_and_labels_are_enough():
    printed = str(load().explain(scene("none")))
    assert "riding a horse" in printed and "person -riding-> horse" in printed


def test_the_first_photograph_downloads_at_most_1600_megabytes():
    assert sum(HUB_MODELS[name].megabytes for name in Recipe.parse(source_of("pretrained")).networks) <= 1600


def test_photographs_that_it_never_saw():
    try:
        cat, coffee = load().describe([skimage.data.chelsea(), skimage.data.coffee()])
    except UserError as error:
        if "could not download" not in str(error):
            raise
        pytest.skip(f"needs the model hub: {error}")
    assert "cat" in cat.caption.split() and "cat" in cat.labels
    subject, predicate, support, _ = coffee.relations[0]
    assert (coffee.labels[subject], predicate, coffee.labels[support]) == ("cup", "on", "dining table")


def test_a_tuned_copy_of_the_shipped_model_has_no_stand_in():
    card, weights = shipped = load_model("pretrained")
    assert stand_in(shipped, 768, None).card == load_model("flickr8k").card
    assert (
        stand_in(Trained(card, weights | {"decoder.output_bias": -weights["decoder.output_bias"]}), 768, None)
        is None
    )


def test_a_fine_tuned_model_s_card_passes_the_terms_on():
    model = load_model("flickr8k")
    assert "non-commercial" in readme(*model, {}, origin="pretrained")
    assert "from another model" in readme(*model, {}, origin="/home/me/run")
