import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import UserError
from reformer_jax.boxes import iou
from reformer_jax.detector import Detector, regions
from reformer_jax.detector.combination import embed_prompts
from reformer_jax.detector.network import BatchedNetwork
from reformer_jax.detector.networks import weights as hub
from reformer_jax.detector.networks.owl_vit import OwlVit
from reformer_jax.detector.networks.weights import DETR, OWL_VIT, SIGLIP
from reformer_jax.feature_source import Recipe
from tests.detector.tiny_detr import picture

# From OwlViTForObjectDetection and CLIPTokenizer of Transformers 5.27.1, on `picture(0, 96, 96)`, which
# resamples the positions: the logits of "zebra" and "red kite", then centre and size, for three patches.
TINY_BY_TRANSFORMERS = [
    [0.25128, 0.51776, 0.38872, 0.34931, 0.27548, 0.27715],
    [1.12827, 1.03977, 0.99996, 0.61939, 0.3472, 0.32942],
    [2.5114, 2.75476, 0.70952, 0.9999, 0.27227, 0.26713],
]
REAL_BY_TRANSFORMERS = [
    [-9.6125, -9.14786, 0.31159, 0.30377, 0.56158, 0.42533],
    [-7.76199, -7.35874, 0.99989, 0.6433, 0.38096, 0.33064],
    [-13.33943, -12.79992, 0.62646, 0.99989, 0.62109, 0.46202],
]


def summary(owl):
    ((embeddings, biases, corners),) = BatchedNetwork(OwlVit, owl)([np.asarray(picture(0, 96, 96))])
    logits = embeddings @ embed_prompts(owl, ["a photo of a Zebra", "a photo of a red  kite"]).T + biases
    starts, ends = np.split(corners, 2, axis=1)
    return np.hstack([logits, (starts + ends) / 2, ends - starts])[[0, 5, 7]]


def guesses(*rows):
    return regions.Guesses(*(np.array(column) for column in zip(*rows, strict=True)))


def test_tiny_weights_match_transformers(tiny_networks):
    np.testing.assert_allclose(summary(hub.Checkpoint(OWL_VIT)), TINY_BY_TRANSFORMERS, atol=3e-5)


def test_real_weights_match_transformers():
    try:
        (owl := hub.Checkpoint(OWL_VIT)).file("model.safetensors")
    except UserError as error:
        pytest.skip(f"needs OWL-ViT's weights: {error}")
    np.testing.assert_allclose(summary(owl), REAL_BY_TRANSFORMERS, atol=1e-3)


@pytest.mark.parametrize(("classes", "needs_owl"), [("dog", False), (["dog", "Red  Panda"], True)])
def test_only_named_classes_are_found_and_the_source_keeps_them(tiny_networks, classes, needs_owl):
    detector = Detector(size=64, features="detr", classes=classes)
    assert ("owl-vit" in detector.feature_source) == needs_owl
    (scene,) = Detector.from_source(detector.feature_source).detect([picture()])
    assert scene.feature_source == detector.feature_source
    assert set(scene.labels[1:]) - {"dog"} == ({"red panda"} if needs_owl else set())


@pytest.mark.parametrize(("classes", "reason"), [(" , ", "classes is empty"), ("x" * 30, "Shorten it")])
def test_unusable_classes_are_refused(tiny_networks, classes, reason):
    with pytest.raises(UserError, match=reason):
        next(Detector(size=64, detector="owl-vit", classes=classes).detect([picture()]))


@pytest.mark.parametrize("features", ["detr", "dinov2", "siglip"])
@pytest.mark.parametrize("detector", ["detr", "owl-vit", "detr+owl-vit"])
def test_a_source_names_its_whole_recipe(features, detector):
    digests = {"detr": "0" * 8, "dinov2": "1" * 8, "siglip": "2" * 8, "owl-vit": "3" * 8}
    recipe = Recipe(features, detector, 384, 640, ("a+b", "c;d"), digests)
    parsed = Recipe.parse(str(recipe))
    assert (parsed.features, parsed.detector, parsed.classes) == (features, detector, recipe.classes)
    for network in set(recipe.networks) - {"siglip"}:
        assert parsed.input_size(4, 3, network) == recipe.input_size(4, 3, network)
    assert all(parsed.digests[network] == digests[network] for network in recipe.networks)


def test_each_thing_is_kept_once_and_the_first_detector_names_it():
    first = guesses(
        ([0, 0, 0.5, 1], "person", 0.8), ([0, 0, 0.5, 0.7], "person", 0.75), ([0.6, 0, 1, 1], "dog", 0.6)
    )
    second = guesses(
        ([0, 0, 0.5, 0.95], "jacket", 0.99),
        ([0, 0.2, 0.5, 0.6], "shirt", 0.9),
        ([0.1, 0.3, 0.2, 0.4], "shirt", 0.85),
        ([0.7, 0.3, 0.9, 0.4], "shirt", 0.8),
    )
    found = regions.distinct_detections([first, regions.without_nested(second)])
    assert list(zip(found.labels, found.scores, strict=True)) == [
        ("person", 0.8),
        ("shirt", 0.9),
        ("shirt", 0.8),
    ]


@pytest.mark.parametrize(
    ("labels", "score", "added"),
    [
        (["bear"], 0.5, ["grass"]),
        (["bear", "bear"], 0.5, ["grass"]),
        (["bear"], 0.4, []),
        (["bear", "rock"], 0.5, []),
        (["grass"], 0.5, []),
    ],
)
def test_things_of_one_kind_get_a_doubtful_backdrop_but_no_doubtful_thing(labels, score, added):
    found = guesses(*(([0, 0, 0.5, 0.5], label, 0.9) for label in labels))
    doubtful = guesses(
        ([0, 0, 1, 1], "helmet", 0.69), ([0, 0, 0.5, 0.5], "sky", 0.6), ([0, 0, 1, 1], "grass", score)
    )
    assert list(regions.with_backdrop(found, doubtful).labels) == labels + added


@given(st.integers(0, 1000), st.integers(1, 80))
def test_no_box_is_doubled_and_all_fit_beside_the_views(seed, count):
    random = np.random.default_rng(seed)
    starts = random.uniform(0, 0.4, (2, count, 2))
    boxes = np.concatenate([starts, starts + random.uniform(0.3, 0.6, starts.shape)], axis=-1)
    labels, scores = random.choice(list("abcdef"), (2, count)), random.uniform(0.5, 1, (2, count))
    found = regions.distinct_detections(list(map(regions.Guesses, boxes, labels, scores)))
    assert len(found.boxes) <= 32 - 6
    assert (np.triu(iou(*[found.boxes * 10_000] * 2), 1) < 0.801).all()


def test_the_first_run_says_all_that_it_will_download(monkeypatch, caplog, tmp_path):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    caplog.set_level("INFO", "reformer_jax")
    hub.announce_downloads(map(hub.Checkpoint, [DETR, OWL_VIT, SIGLIP], [tmp_path, None, None]))
    assert "1,428 MB, once: google/owlvit-base-patch32 (615 MB), google/siglip" in caplog.text
