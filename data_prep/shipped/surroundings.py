"""Generated boxes of clothes and surroundings, for the images that the detectors have not read.

COCO's true boxes have no grass and no shirts, and OWL-ViT finds them in most photographs. An image borrows them from
a detected one with similar captions, so that the model learns to name them when it is asked to, and else not to.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from reformer_jax.boxes import areas, iou
from reformer_jax.data.caption_graphs import WORN, spellings
from reformer_jax.detector.classes import BEYOND_COCO
from reformer_jax.scene import Scene
from reformer_jax.text import tokenize

_NEAREST, _FOUND_IF_NAMED = 3, 0.6
_NAMED_BY = {word: label for label in BEYOND_COCO for word in spellings(label)}


class Surroundings:
    def __init__(self, detected: Sequence[Scene]) -> None:
        self._lenders, words = detected, [_words(scene) for scene in detected]
        self._rows = {word: row for row, word in enumerate(sorted(set().union(*words)))}
        has_word = np.zeros((len(self._rows), len(detected)), np.float32)
        for column, own in enumerate(words):
            has_word[[self._rows[word] for word in own], column] = 1
        rarity = np.log(len(detected) / has_word.sum(axis=1, keepdims=True))
        self._weights = has_word * rarity**2 / np.linalg.norm(has_word * rarity, axis=0)
        self._has = {label: np.array([label in (s.labels or ()) for s in detected]) for label in BEYOND_COCO}

    def added_to(self, scene: Scene, random: np.random.Generator) -> Scene:
        """Those of one lender, and often those that the captions name. Kinds that the scene has stay its own."""
        words = sorted(_words(scene))
        likeness = self._weights[[self._rows[word] for word in words if word in self._rows]].sum(axis=0)
        nearest = int(random.choice(np.argsort(-likeness, kind="stable")[:_NEAREST]))
        lenders = {label: nearest for label, has in self._has.items() if has[nearest]}
        for label in dict.fromkeys(_NAMED_BY[word] for word in words if word in _NAMED_BY):
            if label not in lenders and self._has[label].any() and random.random() < _FOUND_IF_NAMED:
                lenders[label] = int(np.where(self._has[label], likeness, -1).argmax())
        boxes, labels = scene.boxes.tolist(), list(scene.labels or ())
        for label in sorted(lenders.keys() - set(labels)):
            lender = self._lenders[lenders[label]]
            for box in lender.boxes[_having(lender, label)[:2]]:
                if (moved := _moved(box, lender, scene, label in WORN)) is not None:
                    boxes.append(moved.tolist())
                    labels.append(label)
        return scene.replace(boxes=boxes, labels=labels)


def _words(scene: Scene) -> set[str]:
    return {word for text in (*scene.captions, *(scene.labels or ())) for word in tokenize(text)}


def _having(scene: Scene, label: str) -> Int[np.ndarray, " boxes"]:
    """The largest first."""
    order = np.argsort(-areas(scene.boxes), kind="stable")
    return order[np.array(scene.labels or (), str)[order] == label]


def _moved(
    box: Float[np.ndarray, " 4"], lender: Scene, scene: Scene, is_worn: bool
) -> Float[np.ndarray, " 4"] | None:
    """It keeps its place in the picture, or on the person of the same rank by size, if there is one."""
    old, new = (np.array([0, 0, each.width, each.height]) for each in (lender, scene))
    if is_worn:
        theirs, ours = lender.boxes[_having(lender, "person")], scene.boxes[_having(scene, "person")]
        if not len(theirs) or (rank := iou(box[None], theirs).argmax()) >= len(ours):
            return None
        old, new = theirs[rank], ours[rank]
    shares = ((box.reshape(2, 2) - old[:2]) / (old[2:] - old[:2])).clip(0, 1)
    return (new[:2] + shares * (new[2:] - new[:2])).ravel()
