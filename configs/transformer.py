"""The baseline of both papers: a plain transformer on region features, 3+3 layers at full size.

python -m reformer_jax.main --config=configs/transformer.py[:demo|small|paper]
"""

from ml_collections import ConfigDict

from reformer_jax.config_files import preset_config
from reformer_jax.presets import DEMO, REFORMER_PAPER, SMALL


def get_config(preset: str = "demo") -> ConfigDict:
    return preset_config(preset, {"demo": [DEMO], "small": [SMALL], "paper": [REFORMER_PAPER]})
