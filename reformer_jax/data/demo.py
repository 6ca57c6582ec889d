"""The demo's generated scenes. Relations follow from the boxes, and captions state them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Float

from reformer_jax.data.writing import write_dataset
from reformer_jax.runtime import caches, locks
from reformer_jax.scene import Relation, Scene

_VERSION = 1  # Names the cached copy: raise it when the scenes change.
_SPLITS = {"train": 1600, "val": 128, "test": 128}
_WIDTH, _HEIGHT, _FEATURE_DIM = 640, 480, 32
_FURNITURE = ("table", "chair", "bed", "shelf", "cart")
_SUBJECTS = ("cat", "dog", "bird", "ball", "book", "bag")
_CLUTTER = ("clock", "lamp", "plant", "cup")
_COLOURS = ("red", "blue", "green", "white", "black")
_PLACES = {"on": (0, -1), "under": (0, 1), "in front of": (0, 0), "left of": (-1, 0), "right of": (1, 0)}
_TEMPLATES = (
    "a {colour} {subject} {place} a {furniture}",
    "a {colour} {subject} is {place} the {furniture}",
    "there is a {colour} {subject} {place} a {furniture}",
)
_LOOKS = {
    name: np.random.default_rng(i).normal(size=_FEATURE_DIM)
    for i, name in enumerate(_FURNITURE + _SUBJECTS + _CLUTTER + _COLOURS)
}


def demo_folders() -> tuple[Path, Path]:
    """Packed graph and caption data. As in real life, they share no image and the second has no graphs."""
    folder = caches.cache_folder() / f"demo-{_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    with locks.in_turn(folder / ".lease"):
        if not (folder / "graphs").exists():
            write_dataset(folder / "graphs", (scene.replace(captions=()) for scene in generate(seed=0)))
        if not (folder / "captions").exists():
            write_dataset(folder / "captions", (scene.replace(relations=None) for scene in generate(seed=1)))
    return folder / "graphs", folder / "captions"


def generate(seed: int, splits: dict[str, int] = _SPLITS) -> Iterator[Scene]:
    """A piece of furniture, one thing placed by it, and clutter. Only the features show colours."""
    random = np.random.default_rng(seed)
    for split, count in splits.items():
        for number in range(count):
            yield _scene(random).replace(id=f"generated-{seed}-{split}-{number}", split=split)


def _scene(random: np.random.Generator) -> Scene:
    furniture, subject = (str(random.choice(names)) for names in (_FURNITURE, _SUBJECTS))
    labels = [furniture, subject, *random.choice(_CLUTTER, random.integers(4), replace=False).tolist()]
    colours = random.choice(_COLOURS, len(labels)).tolist()
    anchor = _box(random.uniform([260, 210], [380, 270]), random.uniform([190, 130], [270, 190]))
    boxes = [anchor, _placed(anchor, str(random.choice(list(_PLACES))), random)]
    boxes += [_box(random.uniform([40, 40], [600, 440]), random.uniform(40, 70, 2)) for _ in labels[2:]]
    relations = [(i, _place(box, anchor), 0) for i, box in enumerate(boxes) if i]
    words = {"colour": colours[1], "subject": subject, "place": relations[0][1], "furniture": furniture}
    features = [_LOOKS[label] + _LOOKS[colour] for label, colour in zip(labels, colours, strict=True)]
    order = random.permutation(len(labels)).tolist()
    return Scene(
        id="generated",
        width=_WIDTH,
        height=_HEIGHT,
        boxes=np.array(boxes)[order].round(),
        labels=[labels[i] for i in order],
        features=np.array(features)[order] + random.normal(size=(len(labels), _FEATURE_DIM)),
        feature_source="generated",
        captions=[template.format(**words) for template in _TEMPLATES],
        relations=[Relation(order.index(s), place, order.index(o)) for s, place, o in relations],
    )


def _box(centre: Float[np.ndarray, " 2"], size: Float[np.ndarray, " 2"]) -> Float[np.ndarray, " 4"]:
    return np.concatenate([centre - size / 2, centre + size / 2])


def _placed(
    anchor: Float[np.ndarray, " 4"], place: str, random: np.random.Generator
) -> Float[np.ndarray, " 4"]:
    size = random.uniform(65, 105, 2)
    direction = np.array(_PLACES[place])
    reach = (anchor[2:] - anchor[:2] + size) / 2
    offset = np.where(direction == 0, random.uniform(-30, 30, 2), direction * reach)
    return _box((anchor[:2] + anchor[2:]) / 2 + offset, size)


def _place(box: Float[np.ndarray, " 4"], anchor: Float[np.ndarray, " 4"]) -> str:
    x, y = (box[:2] + box[2:] - anchor[:2] - anchor[2:]) / (anchor[2:] - anchor[:2])
    if max(abs(x), abs(y)) < 1:
        return "in front of"
    if abs(x) > abs(y):
        return "left of" if x < 0 else "right of"
    return "under" if y > 0 else "on" if box[3] > anchor[1] - 10 else "above"
