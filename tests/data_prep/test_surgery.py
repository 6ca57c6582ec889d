import numpy as np

from data_prep.shipped.surgery import blended, grown
from reformer_jax.inference.folder import load_model
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Network


def test_a_grown_model_gives_the_logits_that_it_gave(tiny_run):
    card, weights = load_model(tiny_run)
    larger = card.replace(decoder_layers=card.config.decoder_layers + 1, ffn_width=card.config.ffn_width + 8)
    more = grown(larger, weights)
    assert Network.fits(larger, more)

    random = np.random.default_rng(0)
    corners = np.sort(random.random((1, 3, 2, 2), np.float32), axis=2).reshape(1, 3, 4)
    features = random.random((1, 3, card.feature_dim), np.float32)
    regions = Regions(
        boxes=corners, labels=np.array([[2, 3, 4]]), features=features, mask=np.ones((1, 3), bool)
    )
    captions = PackedCaptions.of([[np.array([3, 4, 5])]], 4)
    before, after = (Network.bind(*model)(regions, captions) for model in ((card, weights), (larger, more)))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_blend_keeps_new_rows_whole():
    blend = blended({"table": np.array([[4.0], [8.0]])}, {"table": np.zeros((1, 1))}, 0.25)
    assert blend["table"].tolist() == [[1], [8]]
