"""Bottom-up features (Anderson et al. 2018): Faster R-CNN both finds a photograph's boxes and describes them."""

import dataclasses
import difflib
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import DTypeLike
from PIL import Image

from reformer_jax.detector.network import compiled, in_groups
from reformer_jax.detector.networks.faster_rcnn import BOXES_AT_ONCE, STRIDE, FasterRcnn, Proposals
from reformer_jax.detector.networks.weights import FASTER_RCNN, Checkpoint, Folder, announce_downloads
from reformer_jax.errors import UserError
from reformer_jax.feature_source import NAMES_VARIABLE, BottomUpRecipe
from reformer_jax.formats.parsing.piece import read_classes
from reformer_jax.runtime.files import local_path
from reformer_jax.scene import Scene, name_key

NAMES_FILE = "objects_vocab.txt"
_NAMES_REMEDY = (
    f"Get data/genome/1600-400-20/{NAMES_FILE} from github.com/peteanderson80/bottom-up-attention, "
    f"and name it in {NAMES_VARIABLE} or put it in the folder of weights"
)
_BGR_MEAN = np.array([102.9801, 115.9465, 122.7717], np.float32)
_LONGEST = 1000 / 600  # The long side's limit, in short sides.

Canvas = tuple[Float[np.ndarray, "height width 3"], Int[np.ndarray, " 2"]]  # With the picture's size.

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ClassifiedScene(Scene):
    """A scene with all that Faster R-CNN's heads say of its boxes.

    Attributes:
        class_scores: The probability of each of the 1,600 classes, then of the background.
        attribute_scores: The probability of each of the 400 attributes.
        refined_boxes: Where the box head moves each box.
    """

    class_scores: Float[np.ndarray, "regions classes"] | None = None
    attribute_scores: Float[np.ndarray, "regions attributes"] | None = None
    refined_boxes: Float[np.ndarray, "regions 4"] | None = None


class BottomUp:
    """Makes scenes with Faster R-CNN. One photograph's proposals fill a device, so there are no batches."""

    takes_batches = False

    def __init__(
        self, recipe: BottomUpRecipe, weights: Folder, labels: Folder = None, dtype: DTypeLike = np.float32
    ) -> None:
        checkpoint = Checkpoint(FASTER_RCNN, weights, dtype)
        announce_downloads([checkpoint])
        count = len(checkpoint.tensors["roi_heads.box_predictor.cls_score.bias"]) - 1
        names = _class_names(recipe, labels or os.environ.get(NAMES_VARIABLE), checkpoint, count)
        self._names = np.array(names or [f"#{number}" for number in range(count)])
        classes = _numbers(recipe.classes, names) if recipe.classes else np.arange(count)
        self.network = jax.device_put(FasterRcnn(checkpoint.tensors, recipe.rule, classes))
        self._detect, self._maxima, self._describe = (
            compiled(self.network, method) for method in ("__call__", "maxima", "describe")
        )
        self.checkpoints = {"faster-rcnn": checkpoint}
        digests = {"faster-rcnn": checkpoint.digest}
        self.recipe = dataclasses.replace(recipe, named=bool(names), digests=digests)

    def prepare(self, image: Image.Image, detects: bool) -> Canvas:
        return on_canvas(image, self.recipe.size)

    def scenes(
        self, prepared: list[tuple[Scene, Canvas]], detects: bool, batch_size: int, lanes: object
    ) -> Iterator[Scene]:
        for scene, (canvas, size) in prepared:
            if detects:
                regions, count = jax.device_get(self._detect(canvas, size))
                regions = Proposals(*(field[:count] for field in regions))
                boxes = _unscaled(regions.boxes, scene, size)
                yield self._described(scene.replace(boxes=boxes), regions, size)
            else:
                yield self._pooled(scene, self._maxima(canvas, size), size)

    def _pooled(self, scene: Scene, maxima: jax.Array, size: np.ndarray, is_truth: bool = False) -> Scene:
        corner = np.tile(size, 2)
        boxes = (scene.boxes * corner / ([scene.width, scene.height] * 2)).clip(0, corner).astype(np.float32)
        parts = [self._describe(maxima, size, some) for some in in_groups(boxes, BOXES_AT_ONCE)]
        regions = jax.tree.map(lambda *fields: np.concatenate(fields)[: len(boxes)], *parts)
        scene = scene.replace(truth=scene.truth and self._pooled(scene.truth, maxima, size, is_truth=True))
        return self._described(scene, regions, size, is_annotated=is_truth or scene.relations is not None)

    def _described(self, scene: Scene, regions: Any, size: np.ndarray, is_annotated: bool = False) -> Scene:
        fields = {
            "features": regions.features.astype(np.float16),
            "feature_source": str(self.recipe),
            "class_scores": regions.class_scores,
            "attribute_scores": regions.attribute_scores,
            "refined_boxes": _unscaled(regions.refined_boxes, scene, size),
        }
        if scene.labels is None and not is_annotated:  # In a true graph, guesses would pass for the truth.
            scores = regions.class_scores[np.arange(len(regions.labels)), regions.labels]
            fields |= {"labels": self._names[regions.labels], "scores": scores.round(4)}
        return ClassifiedScene(**vars(scene) | fields)


def on_canvas(image: Image.Image, short_side: int) -> Canvas:
    """Scaled as in Caffe, bilinearly with no smoothing, and laid on a lying or a standing canvas."""
    long_side = short_side * _LONGEST
    scale = min(short_side / min(image.size), long_side / max(image.size))
    width, height = (max(int(side * scale + 0.5), STRIDE) for side in image.size)
    shape = np.ceil(np.array([short_side, round(long_side)]) / STRIDE).astype(int) * STRIDE
    canvas = np.zeros((*(shape if width >= height else shape[::-1]), 3), np.float32)
    pixels = np.asarray(image)[:, :, ::-1]
    for count in (height, width):
        pixels = _resampled(pixels, count).swapaxes(0, 1)
    canvas[:height, :width] = pixels - _BGR_MEAN
    return canvas, np.array([width, height], np.int32)


def _resampled(rows: np.ndarray, count: int) -> Float[np.ndarray, "count _ 3"]:
    """Positions are rounded as PyTorch's are. Pillow's differ enough to turn near ties between boxes."""
    step, last = np.float32(len(rows) / count), len(rows) - 1
    positions = ((np.arange(count) + 0.5) * step - 0.5).clip(0, last).astype(np.float32)
    before, shares = positions.astype(int), positions[:, None, None] % 1
    return rows[before] * (1 - shares) + rows[np.minimum(before + 1, last)] * shares


def _unscaled(boxes: Any, scene: Scene, size: np.ndarray) -> Float[np.ndarray, "regions 4"]:
    return (boxes / np.tile(size, 2) * ([scene.width, scene.height] * 2)).round(2).astype(np.float32)


def _class_names(recipe: BottomUpRecipe, given: Folder, checkpoint: Checkpoint, count: int) -> list[str]:
    """The weights hold no names. Without any the classes go by number, as they do in `pack`."""
    if recipe.named is False and not recipe.classes:
        return []
    path = local_path(given) if given else checkpoint.path.with_name(NAMES_FILE)
    if not given and not path.is_file():
        if recipe.named or recipe.classes:
            raise UserError(f"Faster R-CNN needs the names of its classes for this. {_NAMES_REMEDY}.")
        logger.warning("Faster R-CNN's classes are left as numbers, such as #7. %s.", _NAMES_REMEDY)
        return []
    names = read_classes(path)
    if sorted(names) != list(range(count)):
        raise UserError(f"{path} names {len(names)} classes, and Faster R-CNN has {count}. {_NAMES_REMEDY}.")
    return [names[number] for number in range(count)]


def _numbers(classes: Sequence[str], names: list[str]) -> Int[np.ndarray, " classes"]:
    numbers = {name_key(name): number for number, name in enumerate(names)}
    for name in classes:
        if name_key(name) not in numbers:
            nearest = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
            raise UserError(
                f"Faster R-CNN has no class {name!r}. Use its own names, of which the nearest are: {nearest}."
            )
    return np.array([numbers[name_key(name)] for name in classes])
