"""The tables of both papers: for each row the model behind it, how it is scored, and the published numbers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reformer_jax.presets import for_stages


class Training(NamedTuple):
    """A model to train. Rows that share a `name` share its work folder. The last three name its inputs."""

    name: str
    config: str
    settings: Mapping[str, Any] = {}
    captions: str = ""
    graphs: str = ""
    glove: bool = True


class Row(NamedTuple):
    """`task` is one of scene graphs. Without one the row scores captions."""

    title: str
    training: Training
    published: str  # As printed, a number for each column.
    split: str = "test"
    beam: int | None = None
    task: str | None = None


class Table(NamedTuple):
    """With `p_values`, its two rows are compared by a paired t-test."""

    columns: str
    rows: list[Row]
    p_values: str = ""


def _reformer(name: str, settings: Mapping[str, Any]) -> Training:
    # The recipe has removed COCO's held-out images. Ids that the two sets still share are other pictures.
    return Training(name, "reformer:paper", {"data.overlap": "ignore", **settings}, "coco", "vg150")


def _transformer(layers: int, weighted: bool = False) -> Training:
    depth = {"model.encoder_layers": layers, "model.decoder_layers": layers}
    name = f"transformer-{layers}-weighted" if weighted else f"transformer-{layers}"
    return Training(name, "transformer:paper", {**depth, "model.weighted_layers": weighted}, "coco")


def _ort_ablation(name: str, box_attention: bool = False, order: str = "none") -> Training:
    """Its section 4: cross-entropy alone, at batches of 15. Only its best model had the extra skip."""
    settings = {"model.box_attention": box_attention, "model.region_order": order, "model.extra_skip": False}
    settings |= {**for_stages("captions", batch_size=16), "scst.steps": 0, "beam_size": 1}
    return Training(f"ort-{name}", "ort:paper", settings, "coco-100", glove=False)


_REFORMER = _reformer("reformer", {})
_FROZEN = _reformer("reformer-frozen", {"freeze_encoder": True})
_NO_RELATION_LOSS = _reformer("reformer-no-relation-loss", {"relation_weight": 0.0})
_LAST_LAYER = _reformer("reformer-last-layer", {"model.weighted_layers": False})
# The benchmark trains on detections for SGDet, and on true boxes for the other two tasks.
_ON_DETECTIONS = Training("graphs-detected", "reformer:paper", graphs="vg150")
_ON_TRUE_BOXES = Training("graphs-true", "reformer:paper", graphs="vg150-true")
_ORT = Training("ort", "ort:paper", captions="coco-100", glove=False)
_STANDARD, _GEOMETRIC = _ort_ablation("standard"), _ort_ablation("geometric", box_attention=True)
_ORT_COLUMNS = "CIDEr-D SPICE BLEU-1 BLEU-4 METEOR ROUGE-L"

TABLES = {
    "reformer-1": Table(
        "BLEU-1 BLEU-4 METEOR ROUGE-L CIDEr-D SPICE",
        [Row("ReFormer", _REFORMER, "82.3 39.8 29.7 59.8 131.9 23.0")],
    ),
    "reformer-2": Table(
        "BLEU-4 METEOR ROUGE-L CIDEr-D SPICE",
        [
            Row("Transformer, 2 layers", _transformer(2), "35.7 27.4 56.4 121.3 20.5"),
            Row("Transformer, 3 layers", _transformer(3), "36.5 27.8 57.0 123.6 21.1"),
            Row("Transformer, 4 layers", _transformer(4), "36.3 27.6 56.5 121.5 20.8"),
            Row("Transformer, 5 layers", _transformer(5), "36.1 27.5 56.8 121.9 20.7"),
            Row("Weighted transformer", _transformer(3, weighted=True), "37.3 28.4 57.5 125.4 21.7"),
            Row("ReFormer", _REFORMER, "39.8 29.7 59.8 131.2 23.0"),
            Row("Frozen encoder", _FROZEN, "38.5 28.7 58.3 128.9 22.1"),
            Row("Without L_r", _NO_RELATION_LOSS, "38.9 28.8 58.7 129.4 22.3"),
            Row("Without the weighted sum", _LAST_LAYER, "39.3 29.2 58.9 130.3 22.5"),
        ],
    ),
    "reformer-3": Table(
        "R@20 R@50 R@100",
        [
            Row("SGDet", _ON_DETECTIONS, "25.4 33.0 37.2", task="sgdet"),
            Row("SGCls", _ON_TRUE_BOXES, "36.6 40.1 41.1", task="sgcls"),
            Row("PredCls", _ON_TRUE_BOXES, "60.5 66.7 68.1", task="predcls"),
        ],
    ),
    "ort-1": Table(_ORT_COLUMNS, [Row("ORT", _ORT, "128.3 22.6 80.5 38.6 28.7 58.4")]),
    "ort-2": Table(
        "CIDEr-D",
        [
            Row("No encoding", _STANDARD, "111.0"),
            Row("Ordered by size", _ort_ablation("by-size", order="size"), "108.7"),
            Row("Ordered left to right", _ort_ablation("left-to-right", order="left_to_right"), "110.2"),
            Row("Ordered top to bottom", _ort_ablation("top-to-bottom", order="top_to_bottom"), "109.1"),
            Row("Geometric attention", _GEOMETRIC, "112.6"),
        ],
    ),
    "ort-3": Table(
        _ORT_COLUMNS,
        [
            Row("Transformer, val", _STANDARD, "110.5 20.8 75.2 33.3 27.6 55.8", "val"),
            Row("Transformer, test", _STANDARD, "111.0 20.9 75.0 32.8 27.5 55.6"),
            Row("ORT, val", _GEOMETRIC, "113.2 21.0 76.1 34.4 27.7 56.4", "val"),
            Row("ORT, test", _GEOMETRIC, "112.6 20.8 75.6 33.5 27.6 56.0"),
            Row("ORT with beam 2, val", _GEOMETRIC, "114.7 21.1 76.5 35.5 27.9 56.6", "val", beam=2),
            Row("ORT with beam 2, test", _GEOMETRIC, "115.4 21.2 76.6 35.5 28.0 56.6", beam=2),
        ],
    ),
    "ort-4": Table(
        _ORT_COLUMNS,
        [
            Row("Transformer", _STANDARD, "113.21 21.04 75.60 34.58 27.79 56.02", beam=2),
            Row("ORT", _GEOMETRIC, "115.37 21.24 76.63 35.49 27.98 56.58", beam=2),
        ],
        p_values="0.01 0.15 <0.001 0.051 0.24 0.01",
    ),
    "ort-5": Table(
        "SPICE SPICE-Object SPICE-Relation SPICE-Attribute SPICE-Color SPICE-Count SPICE-Size",
        [
            Row("Transformer", _STANDARD, "21.04 37.83 5.88 11.31 14.88 11.30 5.82", beam=2),
            Row("ORT", _GEOMETRIC, "21.24 37.92 6.31 11.37 15.49 17.51 6.38", beam=2),
        ],
        p_values="0.15 0.64 0.01 0.81 0.35 <0.001 0.34",
    ),
}
