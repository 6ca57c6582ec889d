"""Builds the shipped model. Run it again to go on where it stopped.

python -m data_prep.shipped DATA SYDNEY WORK
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

import reformer_jax
from data_prep import recipe
from data_prep.shipped.sets import NAMES, Sets
from reformer_jax.inference.folder import load_model, save_model

# How often an epoch shows each image of a set.
CAPTIONS = {"fair": 2.5, "biased": 1.0, "flickr": 0.6, "layouts": 0.3}
GRAPHS = {"vrd": 2.0, "genome": 0.5, "verbs": 1.5, "places": 0.7, "entities": 0.9, "parsed": 1.3}
SETTINGS: dict[str, Any] = {
    "init_from": "coco-6k",
    "model.max_words": 20,
    "model.feature_dropout": 0.2,
    "data.names": str(NAMES),
    "data.min_word_count": 8,
    "data.captions_per_image": 2,
    "data.pairs_per_image": 48,
    "data.hide_labels": 0.1,
    "data.unknown_labels": 0.02,
    "inferred_labels.pairs": 0,
    "relation_weight": 0.25,
    "phrase_weight": 1.5,
    "relations.steps": 0,
    "captions.batch_size": 64,
    "captions.steps": 2700,
    "captions.learning_rate": 8e-4,
    "captions.warmup_steps": 100,
    "captions.weight_decay": 0.1,
    "captions.label_smoothing": 0.1,
    "captions.validate_every": 1350,
    "scst.steps": 0,
    "checkpoint_every": 450,
    "report_split": "none",
}
DECODING = {"beam_size": 3, "min_confidence": 0.4}  # Chosen on the validation photographs.

_parser = argparse.ArgumentParser(description=__doc__)
_parser.add_argument("data", type=Path, help="the folder of annotations and photographs")
_parser.add_argument("sydney", type=Path, help="the clone with COCO's other photographs")
_parser.add_argument("work", type=Path, help="for the cache, the packed sets and the run")
_parser.add_argument("--photographs", type=int, default=27_000, help="how many to train on, of 47,210")
_parser.add_argument(
    "--detected", type=int, default=500, help="how many of Flickr's 6,000 the detectors read"
)


@recipe.command(_parser)
def main(args: argparse.Namespace) -> None:
    sets = Sets(args.data, args.sydney, args.work, args.photographs, args.detected)
    mixtures = {
        f"data.{role}": ",".join(f"{sets.folder(name)}@{weight}" for name, weight in weights.items())
        for role, weights in (("captions", CAPTIONS), ("graphs", GRAPHS))
    }
    reformer_jax.train(reformer_jax.load_config("joint:small", SETTINGS | mixtures), args.work / "run")
    card, weights = load_model(args.work / "run")
    halves = {name: array.astype(np.float16) for name, array in weights.items()}
    save_model(args.work / "model", card.replace(**DECODING), halves)


if __name__ == "__main__":
    sys.exit(main())
