"""Tiny networks, batches and runs that several test folders share."""

import functools
import json

import jax
import numpy as np
from etils import epath

from reformer_jax.config import ModelConfig
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.inference.folder import Trained
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Network

CONFIG = ModelConfig(
    width=16,
    heads=2,
    ffn_width=24,
    encoder_layers=2,
    decoder_layers=2,
    max_words=6,
    use_boxes=True,
    use_labels=True,
    box_width=8,
    label_width=8,
    box_attention=True,
    weighted_layers=True,
    relation_head=True,
    pair_geometry=True,
)


def card(words=11, **changes):
    """`words` counts the ids with a fixed meaning too. There are 7 label ids and 4 predicate ids."""
    names = (
        tuple(f"{kind}{i}" for i in range(count)) for kind, count in (("w", words - 2), ("l", 5), ("p", 3))
    )
    return Card(CONFIG, *names, feature_dim=5, outputs=("captions", "relations")).replace(**changes)


@functools.cache
def weights(card, seed=0):
    """Random everywhere, so that no zero bias or unit gain hides a mistake."""
    random = np.random.default_rng(seed)
    return {
        name: random.normal(name.endswith(("scale", "box_weights.bias")), 0.3, array.shape).astype(np.float32)
        for name, array in Network.shapes(card).items()
    }


def regions(counts, width, seed=0):
    """Padding holds random numbers too."""
    random = np.random.default_rng(seed)
    shape = len(counts), width
    corners = random.uniform(0, 0.5, (*shape, 2))
    return Regions(
        np.concatenate(
            [corners, corners + random.uniform(0.05, 0.5, (*shape, 2))], axis=-1, dtype=np.float32
        ),
        np.arange(width) < np.array(counts)[:, None],
        random.integers(7, size=shape, dtype=np.int32),
        random.normal(size=(*shape, 5)).astype(np.float16),
    )


def packed(rows, width):
    """From each image's list of captions, given without their END."""
    return PackedCaptions.of(rows, width)


def compiled(card, function, seed=0, dtype="float32"):
    """`function(network, *arguments)` as a compiled function of the arguments."""
    jitted = jax.jit(lambda weights, *arguments: function(Network.bind(card, weights, dtype), *arguments))
    return lambda *arguments: jax.device_get(jitted(weights(card, seed), *arguments))


def settings(graphs, captions, **overrides):
    """Overrides of the demo preset for a run of a few steps. Runs that share them share compiled steps."""
    return {
        "data.graphs": str(graphs),
        "data.captions": str(captions),
        "model.width": 16,
        "model.heads": 2,
        "model.ffn_width": 16,
        "model.encoder_layers": 1,
        "model.decoder_layers": 1,
        "model.dropout": 0.1,
        "model.input_dropout": 0.1,
        "model.max_words": 10,
        "scst.samples": 2,
        "log_every": 1,
        "checkpoint_every": 4,
        "beam_size": 2,
        **{f"{stage}.steps": 10 for stage in ("relations", "captions", "scst")},
        **{f"{stage}.batch_size": 8 for stage in ("relations", "captions", "scst")},
        **overrides,
    }


def config(data, name="joint", **overrides):
    return load_config(name, settings(*data, **overrides))


def stage(name, data, workdir, **overrides):
    """Ready to train from random weights."""
    from reformer_jax.training.run import Run, make_stage

    (plan,) = (each for each in Run(to_schema(config(data, **overrides))).stages if each.name == name)
    return make_stage(plan, {"init_from": Trained(plan.card, weights(plan.card))}, epath.Path(workdir))


def stages(config):
    """Those of a config, for their batches. They have no inferred labels."""
    from reformer_jax.training.run import STAGE_KINDS, Run

    return [STAGE_KINDS[plan.name](plan) for plan in Run(to_schema(config)).stages]


def flags(data, **overrides):
    return [f"--config.{key}={value}" for key, value in settings(*data, **overrides).items()]


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
