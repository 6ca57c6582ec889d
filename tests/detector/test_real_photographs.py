"""The real weights on COCO photographs. With `-m slow -s` this prints the figures of docs/photographs.md."""

import json

import numpy as np
import pytest
from PIL import Image

from reformer_jax.detector import Detector
from reformer_jax.formats.photo_files import find_photos
from reformer_jax.formats.photos import read_photo

pytestmark = pytest.mark.usefixtures("real_detr")


@pytest.fixture(scope="module")
def photos(real_data):
    return find_photos([real_data / "coco_val2017/photos"])


def overlap(box, other):
    width, height = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(0)
    return width * height / (np.prod(box[2:] - box[:2]) + np.prod(other[2:] - other[:2]) - width * height)


def cosines(first, second):
    first, second = (
        rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in map(np.float32, (first, second))
    )
    return first @ second.T


@pytest.mark.parametrize(
    ("count", "size"),
    [(4, 320), *(pytest.param(40, size, marks=pytest.mark.slow) for size in (256, 320, 384, 576))],
)
def test_labelled_boxes_are_found(real_data, photos, count, size):
    coco = json.loads((real_data / "coco_val2017/instances_val2017.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    large, every, sure = [], [], []
    for scene in Detector(size=size, features="detr", regions="10-50").detect(photos[:count], batch_size=1):
        assert scene.features.shape[1] == 2048
        right = np.zeros(len(scene.boxes), bool)
        for true in (each for each in coco["annotations"] if each["image_id"] == int(scene.id[:-4])):
            x, y, width, height = true["bbox"]
            close = [overlap(np.array([x, y, x + width, y + height]), box) >= 0.5 for box in scene.boxes]
            hits = close & (np.array(scene.labels) == names[true["category_id"]])
            right |= hits
            every.append(hits.any())
            if width * height > 0.02 * scene.width * scene.height:
                large.append(hits[1:11].any())
        sure += list(right[1:][scene.scores[1:] >= 0.9])
    for name, hits in {"large boxes in the top 10": large, "all boxes": every, "right at 0.9": sure}.items():
        print(f"\nsize {size}, {name}: {np.mean(hits):.0%} of {len(hits)}", end="")
    assert np.mean(large) > 0.55 and np.mean(sure) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("features", ["detr", "dinov2"])
def test_small_soft_copies_give_nearly_the_same_features(photos, real_dinov2, features):
    def soft_copy(photo):
        image = read_photo(photo)
        size = [round(side * 224 / min(image.size)) for side in image.size]
        return image.resize((224, 224), Image.Resampling.BILINEAR).resize(size)

    detector = Detector(features=features, regions="10-50")
    sharp = list(detector.detect(photos, batch_size=1))
    soft = list(detector.pool(zip(map(soft_copy, photos), sharp, strict=True), batch_size=1))
    regions = np.hstack(
        [cosines(a.features, b.features).diagonal() for a, b in zip(sharp, soft, strict=True)]
    )
    wholes = cosines(*([scene.features[0] for scene in scenes] for scenes in (sharp, soft)))
    others = wholes[~np.eye(len(wholes), dtype=bool)]
    for name, values in {"whole images": wholes.diagonal(), "regions": regions, "unrelated": others}.items():
        print(f"\n{features}, mean cosine, {name}: {values.mean():.2f}", end="")
    assert (wholes.argmax(axis=1) == np.arange(len(wholes))).all() and regions.mean() > 0.9
