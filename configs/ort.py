"""The Object Relation Transformer (Herdade et al. 2019), as its released code computes it.

python -m reformer_jax.main --config=configs/ort.py[:demo|small|paper]
"""

from ml_collections import ConfigDict

from reformer_jax.config_files import preset_config
from reformer_jax.presets import DEMO, SMALL, for_stages

ORT = {"model.box_attention": True, "model.box_size_plus_one": True}

# The best model of the paper's section 4. What the paper leaves out comes from its released code.
PAPER = {
    "model.encoder_layers": 6,
    "model.decoder_layers": 6,
    "model.input_dropout": 0.5,  # code
    "model.extra_skip": True,  # code
    "data.min_word_count": 6,  # code
    "data.max_regions": 100,
    **for_stages("captions", "scst", epochs=30, batch_size=10),
    **for_stages("captions", "scst", clip_value=0.1, validate_every=6000),  # code
    **for_stages("captions", learning_rate=(512 * 20_000) ** -0.5, warmup_steps=20_000),
    **for_stages("scst", learning_rate=5e-4 * 0.8**10, schedule="staircase", baseline="greedy"),  # code
    "beam_size": 5,
}


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(preset, {"demo": [DEMO, ORT], "small": [SMALL, ORT], "paper": [PAPER, ORT]})
