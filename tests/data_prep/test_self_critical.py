import numpy as np
import pytest

from data_prep.shipped.self_critical import cider_and_bleu
from reformer_jax import Samples


def test_the_reward_adds_twice_a_smoothed_bleu():
    references = np.array([[[3, 4, 5, 6, 0, -1], [3, 7, 7, 7, 7, 0], [-1] * 6]])
    tokens = np.array([[[3, 4, 5, 6, 0, -1], [3, 4, 4, 0, -1, -1]]])
    exact, short = cider_and_bleu(Samples(tokens, np.ones((1, 2)), references, None, None))[0]
    # The second has 3 of 4 words, 1 of 3 pairs and nothing longer, and is 4 long where 5 is nearest.
    bleu = (4 / 5 * 2 / 4 * 1 / 3 * 1 / 2) ** 0.25 * np.exp(1 - 5 / 4)
    assert exact == pytest.approx(3) and short == pytest.approx(1 + 2 * bleu)
