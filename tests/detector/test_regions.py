import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax.detector.regions import choose_detections, pool_features, pool_tokens

FEATURE_MAP = np.random.default_rng(0).random((3, 5, 7), dtype=np.float32)


def tiles(count, side=0.1001):
    starts = np.stack(np.divmod(np.arange(count), 9), axis=1) * 0.11
    return np.hstack([starts, starts + side])


def span(cells):
    return st.lists(st.integers(0, cells * 4), min_size=2, max_size=2, unique=True).map(sorted)


@given(span(5), span(3))
def test_pooling_equals_a_crop_of_the_enlarged_map(xs, ys):
    crop = FEATURE_MAP.repeat(4, axis=0).repeat(4, axis=1)[slice(*ys), slice(*xs)]
    expected = np.sqrt((crop**2).mean(axis=(0, 1)) / (crop**2).mean())
    box = np.array([[xs[0] / 20, ys[0] / 12, xs[1] / 20, ys[1] / 12]])
    np.testing.assert_allclose(pool_features(FEATURE_MAP, box)[0], expected, rtol=1e-4)


def test_empty_and_outside_boxes_take_the_nearest_cell():
    boxes = np.array([[0.5, 0.5, 0.5, 0.5], [1, 1, 1, 1], [-3, 2, -2, 9]])
    cells = FEATURE_MAP[[1, 2, 2], [2, 4, 0]]
    expected = cells / np.sqrt((cells**2).mean(axis=1, keepdims=True))
    np.testing.assert_allclose(pool_features(FEATURE_MAP, boxes), expected, rtol=1e-4)


@given(span(5), span(3))
def test_token_feature_is_a_crops_mean_then_the_class_token(xs, ys):
    crop = FEATURE_MAP.repeat(4, axis=0).repeat(4, axis=1)[slice(*ys), slice(*xs)]
    class_token = np.arange(FEATURE_MAP.shape[-1])
    box = np.array([[xs[0] / 20, ys[0] / 12, xs[1] / 20, ys[1] / 12]])
    expected = [*crop.mean(axis=(0, 1)), *class_token]
    np.testing.assert_allclose(pool_tokens(FEATURE_MAP, class_token, box)[0], expected, rtol=1e-4)


def test_silent_map_gives_zeros():
    assert not pool_features(FEATURE_MAP * 0, tiles(2)).any()


@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 0.5))
def test_any_guesses_give_9_to_49_distinct_detections_best_first(seed, least_score, spread):
    random = np.random.default_rng(seed)
    starts, scores = random.uniform(0, spread, (100, 2)), random.uniform(least_score, 1, 100)
    boxes = np.hstack([starts, starts + spread / 2])
    chosen = choose_detections(boxes, random.integers(0, 9, 100), scores)
    assert 9 <= len(set(chosen)) == len(chosen) <= 49
    assert (np.diff(scores[chosen]) <= 0).all()


def test_confident_duplicate_goes_unless_it_names_another_class():
    boxes, classes = tiles(20), np.zeros(20, int)
    boxes[[1, 2]], classes[2] = boxes[0], 1
    assert choose_detections(boxes, classes, np.linspace(0.99, 0.6, 20)).tolist() == [0, *range(2, 20)]


def test_doubtful_boxes_only_fill_up_and_only_in_new_places():
    boxes, scores = tiles(20), np.append(0.9, np.linspace(0.4, 0.1, 19))
    boxes[1] = boxes[0]
    assert choose_detections(boxes, np.arange(20), scores).tolist() == [0, *range(2, 10)]


def test_small_boxes_need_a_higher_score():
    boxes = np.vstack([tiles(2, side=0.05), tiles(12)[2:]])
    scores = np.array([0.95, 0.85] + [0.6] * 10)
    assert choose_detections(boxes, np.zeros(12, int), scores).tolist() == [0, *range(2, 12)]
