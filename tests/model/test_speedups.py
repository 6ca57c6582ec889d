"""What is swapped in for speed gives the stock operations' results."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from reformer_jax.model import Encoder, Network, speedups
from reformer_jax.model.decoding.beam import beam_search
from reformer_jax.model.decoding.prefixes import Rules
from reformer_jax.model.randomness import key_by_slot, random_key
from tests import product_flags, tiny

CARD = tiny.card(words=9, encoder_layers=2, decoder_layers=2, dropout=0.3)


def test_layers_that_are_traced_once_draw_the_masks_of_any_platform():
    def logits(platform, weights, seed):
        network = Network.bind(CARD, weights, platform=platform)
        return network(
            tiny.regions([4, 2], 4), tiny.packed([[[2, 3, 4]]] * 2, 4), nnx.Rngs(dropout=random_key(seed))
        )

    tuned, stock = (
        product_flags.jit(functools.partial(logits, "cpu")),
        jax.jit(functools.partial(logits, None)),
    )
    weights = tiny.weights(CARD)
    np.testing.assert_allclose(tuned(weights, 0), stock(weights, 0), atol=1e-4)
    assert np.abs(tuned(weights, 0) - tuned(weights, 1)).max() > 0.1


@pytest.mark.parametrize("images", [1, 5])
def test_transposed_weights_find_the_same_captions(images):
    def search(platform, weights):
        network = Network.bind(CARD, weights, platform=platform)
        decoder = speedups.for_decoding(network.decoder)
        assert (decoder is network.decoder) == (platform is None)
        memory = decoder.memory(network.encoder(tiny.regions([4] * images, 4)))
        return beam_search([(decoder, memory)], 2, Rules(), 2)

    found = product_flags.jit(functools.partial(search, "cpu"))(tiny.weights(CARD))
    expected = jax.jit(functools.partial(search, None))(tiny.weights(CARD))
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    np.testing.assert_allclose(found.log_probabilities, expected.log_probabilities, atol=1e-4)


def doubled(x, kernel, *arguments, **options):
    return 2 * jax.lax.dot_general(x, kernel, *arguments, **options)


class WithItsOwnMatmul(Encoder):
    def __init__(self, card, rngs):
        super().__init__(card, rngs)
        self.layers[0].feed_forward.expand.dot_general = doubled


def test_a_variant_keeps_its_own_matmul():
    card = CARD.replace(encoder=WithItsOwnMatmul)
    layer = Network.bind(card, tiny.weights(card), platform="cpu").encoder.layers[0].feed_forward
    assert (layer.expand.dot_general, layer.contract.dot_general) == (doubled, speedups.dot_general)


def test_an_image_s_slot_has_its_own_bits_whichever_are_drawn_with_it():
    def bits(seeds, first, slots, site=0):
        key = jax.random.fold_in(key_by_slot(np.array(seeds), first), site)
        return jax.random.bits(key, (len(seeds), 3, slots, 50))

    whole = bits([7, 8], 0, 12)
    np.testing.assert_array_equal(whole[1:, :, 4:9], bits([8], 4, 5))
    assert len(np.unique(whole)) == whole.size and (whole != bits([7, 8], 0, 12, site=1)).all()
    assert np.mean(whole < 2**30) == pytest.approx(0.25, abs=0.025)
