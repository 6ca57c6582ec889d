"""The pretrained networks on the model hub."""

from reformer_jax.detector.networks.weights import HubModel
from reformer_jax.feature_source import WEIGHTS_VARIABLES

DETR = HubModel(
    "facebook/detr-resnet-50",
    "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    WEIGHTS_VARIABLES["detr"],
    megabytes=167,
)
DINOV2 = HubModel(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    WEIGHTS_VARIABLES["dinov2"],
    megabytes=88,
)
SIGLIP = HubModel(
    "google/siglip-base-patch16-224",
    "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    WEIGHTS_VARIABLES["siglip"],
    megabytes=813,
)
OWL_VIT = HubModel(
    "google/owlvit-base-patch32",
    "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    WEIGHTS_VARIABLES["owl-vit"],
    megabytes=615,
    files=("config.json", "vocab.json", "merges.txt", "model.safetensors"),
)
FASTER_RCNN = HubModel(
    "unc-nlp/frcnn-vg-finetuned",
    "main",  # Not pinned. A model's `feature_source` holds the digest of the weights that it needs.
    WEIGHTS_VARIABLES["faster-rcnn"],
    megabytes=262,
    files=("pytorch_model.bin",),
)
HUB_MODELS = {
    "detr": DETR,
    "dinov2": DINOV2,
    "siglip": SIGLIP,
    "owl-vit": OWL_VIT,
    "faster-rcnn": FASTER_RCNN,
}
