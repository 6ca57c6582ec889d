import numpy as np

from data_prep.shipped.surgery import blended, grown, trimmed
from reformer_jax.inference.folder import load_model
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Network


def logits(card, weights):
    assert Network.fits(card, weights)
    random = np.random.default_rng(0)
    corners = np.sort(random.random((1, 3, 2, 2), np.float32), axis=2).reshape(1, 3, 4)
    features = random.random((1, 3, card.feature_dim), np.float32)
    regions = Regions(
        boxes=corners, labels=np.array([[2, 3, 4]]), features=features, mask=np.ones((1, 3), bool)
    )
    return Network.bind(card, weights)(regions, PackedCaptions.of([[np.array([3, 4, 5])]], 4))


def test_a_grown_model_gives_the_logits_that_it_gave(tiny_run):
    card, weights = load_model(tiny_run)
    larger = card.replace(decoder_layers=card.config.decoder_layers + 1, ffn_width=card.config.ffn_width + 8)
    np.testing.assert_allclose(logits(larger, grown(larger, weights)), logits(card, weights), atol=1e-5)


def test_a_trimmed_model_keeps_the_logits_of_its_other_words(tiny_run):
    card, weights = load_model(tiny_run)
    fewer = card.replace(words=card.words[:-2])
    np.testing.assert_allclose(
        logits(fewer, trimmed(fewer, weights)), logits(card, weights)[..., :-2], atol=1e-5
    )


def test_a_blend_keeps_new_rows_whole():
    blend = blended({"table": np.array([[4.0], [8.0]])}, {"table": np.zeros((1, 1))}, 0.25)
    assert blend["table"].tolist() == [[1], [8]]
