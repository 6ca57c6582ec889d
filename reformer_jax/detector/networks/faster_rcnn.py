"""Faster R-CNN (Ren et al. 2015) for inference, as Anderson et al. (2018) trained it on Visual Genome.

A picture lies in the top left of a canvas of fixed size, and whatever is beyond it is kept at zero. So it
gives what it would give alone, and one program serves pictures of many sizes. Boxes are in the canvas's pixels.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from reformer_jax.detector.networks import suppression
from reformer_jax.detector.networks.layers import Linear, Mlp, corners
from reformer_jax.detector.networks.resnet import Bottleneck, FoldedConv
from reformer_jax.detector.networks.roi_pool import Maxima, roi_pool, window_maxima
from reformer_jax.detector.networks.suppression import Boxes
from reformer_jax.detector.networks.weights import Tensors
from reformer_jax.feature_source import MOST_PROPOSALS, RegionRule

STRIDE = 16  # Pixels to a cell of the backbone's map.
BOXES_AT_ONCE = 10
_CANDIDATES, _PROPOSAL_OVERLAP = 6000, 0.7
_DELTA_UNITS = (0.1, 0.1, 0.2, 0.2)  # Of the box head's outputs.
_MOST_GROWTH = math.log(1000 / 16)

Canvas = Float[Array, "height width 3"]
Size = Int[Array, " 2"]  # Width, then height.


class Proposals(NamedTuple):
    """What the heads make of some boxes.

    Attributes:
        labels: The likeliest of the classes looked for.
        refined_boxes: Where the box head moves each box, for that class.
        class_scores: Probabilities, the last for the background.
    """

    boxes: Boxes
    features: Float[Array, "boxes feature"]
    labels: Int[Array, " boxes"]
    refined_boxes: Boxes
    class_scores: Float[Array, "boxes classes"]
    attribute_scores: Float[Array, "boxes attributes"]


class Backbone(nnx.Module):
    """Caffe's ResNet up to its fourth stage, which is known as C4."""

    def __init__(self, tensors: Tensors) -> None:
        self.stem = _conv(tensors / "stem.conv1", stride=2)
        self.blocks = nnx.List(
            _bottleneck(block, stride=2 if stage > 2 and index == 0 else 1)
            for stage in (2, 3, 4)
            for index, block in enumerate((tensors / f"res{stage}").numbered())
        )

    def __call__(
        self, canvas: Canvas, size: Size
    ) -> tuple[Float[Array, "y x channels"], Bool[Array, "y x 1"]]:
        """The feature map, and which of its cells belong to the picture."""
        x, size = nnx.relu(self.stem(canvas[None])), (size + 1) // 2
        x, size = nnx.max_pool(x * _inside(x.shape[1:3], size), (3, 3), (2, 2), ((0, 1), (0, 1))), size // 2
        inside = _inside(x.shape[1:3], size)
        for block in self.blocks:
            inside = inside[:: block.narrow.stride, :: block.narrow.stride]
            x = block(x, inside)
        return x[0] * inside, inside


class Proposer(nnx.Module):
    """The region proposal network: it scores and moves a dozen anchor boxes at each cell."""

    def __init__(self, tensors: Tensors) -> None:
        self.mix = FoldedConv(tensors / "rpn_head.conv")
        self.to_score = Linear(tensors / "rpn_head.objectness_logits")
        self.to_deltas = Linear(tensors / "rpn_head.anchor_deltas")
        self.anchors = nnx.Param(tensors["anchor_generator.cell_anchors.0"])

    def __call__(
        self, feature_map: Float[Array, "y x channels"], inside: Bool[Array, "y x 1"], size: Size
    ) -> tuple[Boxes, Bool[Array, " boxes"]]:
        """`MOST_PROPOSALS` boxes, best first, and which of them are not padding."""
        x = nnx.relu(self.mix(feature_map[None]))[0]
        rows, columns = jnp.indices(x.shape[:2]) * STRIDE
        anchors = jnp.stack([columns, rows] * 2, axis=-1)[:, :, None] + self.anchors[...]
        scores = jnp.where(inside, self.to_score(x), -jnp.inf).ravel()
        scores, best = jax.lax.top_k(scores, min(_CANDIDATES, len(scores)))
        boxes = _moved(anchors.reshape(-1, 4)[best], self.to_deltas(x).reshape(-1, 4)[best], size)
        scores = jnp.where((boxes[:, 2:] > boxes[:, :2]).all(axis=1), scores, -jnp.inf)
        scores = suppression.suppress(boxes, scores, _PROPOSAL_OVERLAP, MOST_PROPOSALS)
        scores, best = jax.lax.top_k(scores, MOST_PROPOSALS)
        return boxes[best], scores > -jnp.inf


class FasterRcnn(nnx.Module):
    """Built from tensors named as in Detectron2, which also give its depth and widths.

    Args:
        classes: The numbers of the classes to look for.
    """

    def __init__(self, tensors: Tensors, rule: RegionRule, classes: Int[np.ndarray, " wanted"]) -> None:
        self.backbone = Backbone(tensors / "backbone")
        self.proposer = Proposer(tensors / "proposal_generator")
        last_stage, heads = tensors / "roi_heads.res5", tensors / "roi_heads.box_predictor"
        self.last_stage = nnx.List(_bottleneck(block, dilation=2) for block in last_stage.numbered())
        self.to_class = Linear(heads / "cls_score")
        self.to_deltas = Linear(heads / "bbox_pred")
        self.class_embedding = nnx.Param(heads["cls_embedding.weight"])
        self.to_attribute = Mlp([heads / "fc_attr", heads / "attr_score"])
        self.rule, self.classes = rule, nnx.Variable(classes)

    def __call__(self, canvas: Canvas, size: Size) -> tuple[Proposals, Int[Array, ""]]:
        """The picture's regions, best first, and how many of them the rule keeps."""
        feature_map, inside = self.backbone(canvas, size)
        proposals, is_real = self.proposer(feature_map, inside, size)
        regions = self.describe(window_maxima(feature_map), size, proposals)
        scores = jnp.where(is_real[:, None], regions.class_scores[:, self.classes[...]], -jnp.inf)
        if self.rule.refine:
            regions = regions._replace(boxes=regions.refined_boxes)
            confidence = suppression.across_classes(regions.boxes, scores, self.rule)
        else:
            confidence = suppression.within_classes(regions.boxes, scores, self.rule)
        order, count = suppression.choose(confidence, self.rule)
        return Proposals(*(field[order] for field in regions)), count

    def maxima(self, canvas: Canvas, size: Size) -> Maxima:
        """All that `describe` needs of a picture."""
        return window_maxima(self.backbone(canvas, size)[0])

    def describe(self, maxima: Maxima, size: Size, boxes: Boxes) -> Proposals:
        """The boxes lie within the picture, and their count is a multiple of `BOXES_AT_ONCE`."""

        def last_stage(some: Boxes) -> Float[Array, "boxes feature"]:
            x = jax.vmap(roi_pool, (None, 0))(maxima, some / STRIDE)
            for block in self.last_stage:
                x = block(x)
            return x.mean(axis=(1, 2))

        # Nine tenths of the work. For all 300 boxes at once, one layer's output would take 480 MB.
        features = jax.lax.map(last_stage, boxes.reshape(-1, BOXES_AT_ONCE, 4)).reshape(len(boxes), -1)
        logits, classes = self.to_class(features), self.classes[...]
        labels = classes[logits[:, classes].argmax(axis=1)]
        deltas = self.to_deltas(features).reshape(len(boxes), -1, 4)[jnp.arange(len(boxes)), labels]
        refined = _moved(boxes, deltas * jnp.array(_DELTA_UNITS), size)
        with_class = jnp.hstack([features, self.class_embedding[...][logits.argmax(axis=1)]])
        attributes = self.to_attribute(with_class)[:, :-1]  # The last stands for having none.
        return Proposals(boxes, features, labels, refined, nnx.softmax(logits), nnx.softmax(attributes))


def _conv(tensors: Tensors, stride: int = 1, dilation: int = 1) -> FoldedConv:
    return FoldedConv(tensors, tensors / "norm", stride, dilation)


def _bottleneck(tensors: Tensors, stride: int = 1, dilation: int = 1) -> Bottleneck:
    """Caffe's strides in its first convolution, where torchvision's does in its second."""
    return Bottleneck(
        _conv(tensors / "conv1", stride),
        _conv(tensors / "conv2", dilation=dilation),
        _conv(tensors / "conv3"),
        _conv(tensors / "shortcut", stride) if "shortcut" in tensors else None,
    )


def _inside(shape: tuple[int, ...], size: Size) -> Bool[Array, "y x 1"]:
    rows, columns = jnp.indices(shape)
    return ((columns < size[0]) & (rows < size[1]))[..., None]


def _moved(boxes: Boxes, deltas: Float[Array, "boxes 4"], size: Size) -> Boxes:
    """Eq. 2 of Ren et al. solved for the box, which is then cut to the picture."""
    sides = boxes[:, 2:] - boxes[:, :2]
    centres = boxes[:, :2] + sides / 2 + deltas[:, :2] * sides
    sides *= jnp.exp(deltas[:, 2:].clip(max=_MOST_GROWTH))
    return corners(jnp.hstack([centres, sides])).clip(0, jnp.tile(size, 2))
