"""The published weights against real rows of bottom-up features. docs/photographs.md says how to run this."""

import itertools
import os

import numpy as np
import pytest

from reformer_jax.boxes import iou
from reformer_jax.detector import Detector
from reformer_jax.formats.joining import read_regions
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.photo_files import find_photos

pytestmark = pytest.mark.slow

_ROWS, _PHOTOS = "REFORMER_JAX_TEST_BOTTOM_UP_ROWS", "REFORMER_JAX_TEST_BOTTOM_UP_PHOTOS"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The first ten rows that have a photograph, with their classes as numbers."""
    if not (os.environ.get(_ROWS) and os.environ.get(_PHOTOS)):
        pytest.skip(f"needs a TSV of 36 regions an image in {_ROWS}, and its photographs in {_PHOTOS}")
    numbers = tmp_path_factory.mktemp("classes") / "numbers.txt"
    numbers.write_text("\n".join(map(str, range(1600))))
    photos = {image_key(photo.id): photo for photo in find_photos([os.environ[_PHOTOS]])}
    rows = (row for row in read_regions(os.environ[_ROWS], labels=numbers) if image_key(row.id) in photos)
    found = [(photos[image_key(row.id)], row) for row in itertools.islice(rows, 10)]
    assert found, "no row has a photograph"
    return found


@pytest.fixture(scope="module")
def port(pairs, real_faster_rcnn):
    return Detector.from_source("bottom-up")


def unit(features):
    features = features.astype(np.float32)
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def test_caffes_boxes_get_nearly_caffes_features_and_classes(port, pairs):
    cosines, is_nearest, same_class = [], [], []
    for (_, row), ours in zip(pairs, port.pool(pairs), strict=True):
        similarity = unit(ours.features) @ unit(row.features).T
        cosines += list(similarity.diagonal())
        is_nearest += list(similarity.argmax(axis=1) == np.arange(len(row.boxes)))
        if row.labels:
            same_class += list(ours.class_scores[:, :-1].argmax(axis=1) == np.array(row.labels, int))
    print(f"mean cosine {np.mean(cosines):.4f}, nearest to its own row {np.mean(is_nearest):.1%}")
    print(f"same class for {sum(same_class)} of {len(same_class)}")
    assert np.mean(cosines) > 0.9 and np.mean(is_nearest) > 0.8 and sum(same_class) >= 0.7 * len(same_class)


def test_most_of_caffes_boxes_are_found(port, pairs):
    scenes = port.detect(photo for photo, _ in pairs)
    overlaps = [iou(row.boxes, ours.boxes).max(axis=1) for (_, row), ours in zip(pairs, scenes, strict=True)]
    found = np.mean(np.concatenate(overlaps) > 0.5)
    print(f"{found:.1%} of the rows' boxes are found, at an overlap of 0.5")
    assert found > 0.6
