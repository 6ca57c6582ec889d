"""The product: ReFormer with the Object Relation Transformer's box attention, and four additions.

python -m reformer_jax.main --config=configs/joint.py[:demo|small|paper]
"""

from ml_collections import ConfigDict

from reformer_jax.config_files import preset_config
from reformer_jax.presets import DEMO, REFORMER_PAPER, SMALL

JOINT = {
    "model.use_boxes": True,
    "model.use_labels": True,
    "model.box_attention": True,
    "model.weighted_layers": True,
    "model.relation_head": True,
    # The additions: signed geometry in the head, soft inferred labels, real graphs in later stages, and links.
    "model.pair_geometry": True,
    "inferred_labels.soft": True,
    "graph_batch_share": 0.25,
    "phrase_weight": 1.0,
}


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(
        preset, {"demo": [DEMO, JOINT], "small": [SMALL, JOINT], "paper": [REFORMER_PAPER, JOINT]}
    )
