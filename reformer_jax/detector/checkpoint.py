"""The checkpoints of DETR and DINOv2: their weights, and the few settings that shapes do not tell."""

import dataclasses

from reformer_jax.detector.hub import Folder, HubModel, Tensors

DETR = HubModel(
    "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", "REFORMER_JAX_DETECTOR_WEIGHTS"
)
DINOV2 = HubModel(
    "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", "REFORMER_JAX_DINOV2_WEIGHTS"
)


@dataclasses.dataclass(frozen=True)
class DetrCheckpoint:
    tensors: Tensors
    class_names: tuple[str, ...]
    encoder_heads: int
    decoder_heads: int


@dataclasses.dataclass(frozen=True)
class Dinov2Checkpoint:
    tensors: Tensors
    heads: int
    epsilon: float


def load_detr(folder: Folder = None) -> DetrCheckpoint:
    with DETR.config(folder) as config:
        names = {int(index): name for index, name in config["id2label"].items()}
        heads = int(config["encoder_attention_heads"]), int(config["decoder_attention_heads"])
        if config.get("dilation") or config.get("activation_function", "relu") != "relu":
            raise ValueError("it has dilation, or no ReLU")
        _check_heads(config["d_model"], *heads)
    tensors = DETR.tensors(folder)
    classes = len(tensors["class_labels_classifier.bias"]) - 1
    return DetrCheckpoint(tensors, tuple(names.get(index, "N/A") for index in range(classes)), *heads)


def load_dinov2(folder: Folder = None) -> Dinov2Checkpoint:
    with DINOV2.config(folder) as config:
        heads, epsilon = int(config["num_attention_heads"]), float(config["layer_norm_eps"])
        if (config["model_type"], config["hidden_act"], config["patch_size"]) != ("dinov2", "gelu", 14):
            raise ValueError("it has another model_type, hidden_act or patch_size")
        _check_heads(config["hidden_size"], heads)
    return Dinov2Checkpoint(DINOV2.tensors(folder), heads, epsilon)


def _check_heads(width: int, *counts: int) -> None:
    if any(count < 1 or width % count for count in counts):
        raise ValueError(f"its attention heads do not divide its width, {width}")
