"""ReFormer as published (Yang, Liu and Wang): one encoder for the scene graph and the caption.

python -m reformer_jax.main --config=configs/reformer.py[:demo|small|paper]
"""

from ml_collections import ConfigDict

from reformer_jax.config_files import preset_config
from reformer_jax.presets import DEMO, REFORMER_PAPER, SMALL

REFORMER = {
    "model.use_boxes": True,
    "model.use_labels": True,
    "model.weighted_layers": True,
    "model.relation_head": True,
}


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(
        preset, {"demo": [DEMO, REFORMER], "small": [SMALL, REFORMER], "paper": [REFORMER_PAPER, REFORMER]}
    )
