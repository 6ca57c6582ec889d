"""`configs/ort.py` against the outputs of ORT's released code. The x100 in its sines sets the tolerances."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from reformer_jax.config_files import load_config, to_schema
from reformer_jax.formats.torch_checkpoint import Infos
from reformer_jax.model import geometry
from reformer_jax.model.decoding.beam import beam_search
from reformer_jax.model.decoding.prefixes import Rules
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Network
from reformer_jax.tools.importing import convert

# Our id of each of theirs, and back: their unknown word is the last, and ours the second.
OUR_ID = np.array([0, *range(2, 51), 1])
THEIR_ID = np.argsort(OUR_ID)


@pytest.fixture(scope="module", params=["ort_tiny", "ort_tiny_legacy"])
def reference(request):
    """A tiny model of ORT's own code, with its inputs and outputs."""
    with np.load(Path(__file__).parents[2] / "reference" / f"{request.param}.npz") as file:
        arrays = dict(file)
    options = json.loads(str(arrays["config_json"])) | {"caption_model": "relation_transformer"}
    words = [f"w{number}" for number in range(1, options["vocab_size"])] + ["UNK"]
    state = {key: array for key, array in arrays.items() if key.startswith(("att_embed.", "model."))}
    return SimpleNamespace(**arrays, state=state, infos=Infos(options, words))


@pytest.fixture(scope="module")
def ours(reference):
    options = reference.infos.options
    sizes = {"width": 32, "ffn_width": 64, "encoder_layers": 2, "decoder_layers": 2, "max_words": 8}
    overrides = sizes if options["legacy_extra_skip"] else sizes | {"extra_skip": False}
    config = to_schema(load_config("ort:paper", {f"model.{key}": value for key, value in overrides.items()}))
    card, weights = convert(reference.state, reference.infos)
    card = dataclasses.replace(card, config=config.model)
    mask = reference.att_masks > 0
    regions = Regions(reference.boxes, mask, np.zeros(mask.shape, np.int32), reference.att_feats)
    positions = np.where(reference.token_masks[:, 1:] > 0, np.arange(9), -1)
    captions = PackedCaptions(OUR_ID[reference.tokens[:, 1:]], positions)

    @jax.jit
    def run(weights, regions, captions):
        network = Network.bind(card, weights)
        encoded = network.encoder(regions)
        memory = network.decoder.memory(encoded)
        return {
            "encoded": encoded,
            "log_probs": jax.nn.log_softmax(network.decoder(memory, captions).logits),
            "greedy": beam_search([(network.decoder, memory)], 1, Rules()).tokens[:, 0],
            "beam": jax.tree.map(
                lambda x: x[:, 0], beam_search([(network.decoder, memory)], 3, Rules(unknown=False))
            ),
        }

    return jax.device_get(run(weights, regions, captions))


def test_box_embedding(reference):
    mask = reference.att_masks > 0
    pairs = mask[:, None] & mask[:, :, None]
    # Their size ratios are the inverse of the paper's, which we follow.
    logarithms = geometry.displacements(reference.boxes, size_plus_one=True) * np.float32([1, 1, -1, -1])
    assert_allclose(logarithms[pairs], reference.box_geometry[pairs], atol=1e-4, rtol=0)
    assert_allclose(geometry.sinusoids(logarithms)[pairs], reference.box_embedding[pairs], atol=5e-3, rtol=0)


def test_encoder(reference, ours):
    mask, encoded = reference.att_masks > 0, ours["encoded"]
    assert_allclose(encoded.embedded[mask], reference.att_embedded[mask], atol=1e-5, rtol=0)
    attention, expected = (x.swapaxes(1, 2)[mask] for x in (encoded.attention[0], reference.box_attn_layer0))
    assert_allclose(attention, expected, atol=2e-3, rtol=0)
    assert_allclose(encoded.layers[-1][mask], reference.encoder_out[mask], atol=2e-3, rtol=0)


def test_log_probabilities_and_loss(reference, ours):
    mask = reference.token_masks[:, 1:] > 0
    log_probs = ours["log_probs"][mask][:, OUR_ID]
    assert_allclose(log_probs, reference.logprobs[mask], atol=1e-3, rtol=0)
    targets = reference.tokens[:, 1:][mask]
    assert -log_probs[np.arange(len(targets)), targets].mean() == pytest.approx(reference.xe_loss, abs=1e-3)


def test_greedy_captions(reference, ours):
    assert_array_equal(THEIR_ID[ours["greedy"]], reference.greedy_seq)


def test_beam_captions(reference, ours):
    assert_array_equal(THEIR_ID[ours["beam"].tokens], reference.beam3_seq)
    assert_allclose(ours["beam"].log_probabilities, reference.beam3_all_score[:, 0], atol=1e-3, rtol=0)
