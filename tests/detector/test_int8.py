import jax
import numpy as np
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax.detector.network import compiled
from reformer_jax.detector.networks import int8
from reformer_jax.detector.networks.resnet import FoldedConv
from reformer_jax.detector.networks.weights import DETR, Checkpoint, Tensors
from reformer_jax.runtime.devices import photograph_dtype

dot = jax.jit(int8.dot)


def tensors(**state):
    return Tensors(state, state.get, Checkpoint(DETR, ".", np.int8))


def error(found, exact):
    return np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)


@given(st.integers(0, 2**32), st.booleans())
def test_the_product_of_bytes_is_exact_even_at_their_ends(seed, at_ends):
    """A processor without VNNI has an instruction for this that saturates at 16 bits."""
    random = np.random.default_rng(seed)
    rows = random.choice([0, 255] if at_ends else 256, (37, 3072)).astype(np.uint8)
    counts = random.choice([-127, 127] if at_ends else np.arange(-127, 128), (50, 3072)).astype(np.int8)
    np.testing.assert_array_equal(dot(rows, counts), rows.astype(int) @ counts.T.astype(int))


@pytest.mark.skipif(photograph_dtype() != np.int8, reason="needs a processor on which int8 is used")
def test_the_compiler_does_not_widen_the_bytes():
    program = dot.lower(np.ones((196, 768), np.uint8), np.ones((512, 768), np.int8)).compile().as_text()
    assert "s32[196,512]" in program and "s32[512,768]" not in program


@pytest.mark.parametrize("width", [768, 48, 7])
def test_a_linear_layer_is_close_for_tokens_of_any_size(width):
    random = np.random.default_rng(0)
    weight, bias = random.normal(size=(64, width)), random.normal(size=64)
    weight[3] = 0
    x = random.normal(size=(6, width)) * np.array([[0, 1e-4, 1, 1, 50, 1e5]]).T
    found = compiled(int8.Linear(tensors(weight=weight, bias=bias)))(x)
    assert error(found, x @ weight.T + bias).max() < 0.02


def test_a_huge_channel_leaves_the_others_their_bits():
    random = np.random.default_rng(0)
    weight, x = random.normal(size=(64, 768)), random.normal(size=(20, 768))
    x[:, 5], weight[:, 5] = 60, 0
    found = compiled(int8.Linear(tensors(weight=weight, bias=np.zeros(64))))(x)
    plainly = np.round(x / 60 * 127) * 60 / 127 @ weight.T
    assert error(found, x @ weight.T).mean() < error(plainly, x @ weight.T).mean() / 3


@pytest.mark.parametrize(("side", "stride"), [(3, 1), (3, 2), (1, 2)])
def test_a_convolution_is_close_whatever_else_is_in_its_batch(side, stride):
    random = np.random.default_rng(0)
    weight = random.normal(size=(32, 128, side, side))
    x = random.normal(size=(2, 7, 6, 128)).clip(0) * np.reshape([1, 1000], (2, 1, 1, 1))
    conv = FoldedConv(tensors(weight=weight, bias=np.zeros(32)), None, stride)
    padded = np.pad(x[0], [(side // 2,) * 2] * 2 + [(0, 0)])
    exact = np.dstack([scipy.signal.correlate(padded, each.transpose(1, 2, 0), "valid") for each in weight])
    assert 0.001 < error(compiled(conv)(x)[0], exact[::stride, ::stride]).max() < 0.02
