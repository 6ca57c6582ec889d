import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax.metrics.grounding import score_grounding

BOX = st.tuples(*[st.integers(0, 7)] * 4).map(lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3]))


def pixels(boxes):
    xs, ys = ([box[side] for box in boxes for side in sides] for sides in ((0, 2), (1, 3)))
    return (
        set(itertools.product(range(min(xs), max(xs) + 1), range(min(ys), max(ys) + 1))) if boxes else set()
    )


def fits(ours, theirs):
    return 2 * len(pixels(ours) & pixels(theirs)) >= len(pixels(ours) | pixels(theirs))


@given(st.lists(BOX, max_size=2), st.lists(BOX, min_size=1, max_size=3), st.lists(BOX, max_size=6))
def test_scores_equal_counting_pixels_for_every_set(ours, theirs, candidates):
    sets = (chosen for n in range(7) for chosen in itertools.combinations(candidates, n))
    assert score_grounding([ours], [theirs], [candidates]) == {
        "accuracy": 100 * fits(ours, theirs),
        "best_box": 100 * any(fits([box], theirs) for box in candidates),
        "ceiling": 100 * any(fits(chosen, theirs) for chosen in sets),
    }


def test_the_ceiling_may_take_four_boxes():
    sides = np.array([[0, 14, 1, 15], [28, 14, 29, 15], [14, 0, 15, 1], [14, 28, 15, 29]])
    scores = score_grounding([sides, sides[:3]], [[[-3, -3, 32, 32]]] * 2, [sides, sides[:3]])
    assert scores == {"accuracy": 50, "best_box": 0, "ceiling": 50}


def test_no_predicted_box_is_a_miss_and_no_true_box_is_left_out():
    box = [[0, 0, 9, 9]]
    assert score_grounding([box, [], box], [box, box, []]) == {"accuracy": 50}
    assert score_grounding([box], [[]]) == {}
