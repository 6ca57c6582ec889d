"""Builds the shipped model. Run it again to go on where it stopped.

python -m data_prep.shipped DATA SYDNEY WORK
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import reformer_jax
from data_prep import recipe
from data_prep.shipped import self_critical, surgery
from data_prep.shipped.photographs import Photographs
from data_prep.shipped.sets import NAMES, Extent, Sets
from reformer_jax.inference.folder import CARD_FILE, load_model, save_model
from reformer_jax.model.card import Card
from reformer_jax.model.network import Weights
from reformer_jax.runtime.devices import keep_freed_memory


class Round(NamedTuple):
    """Each goes on from the model of the last. `captions` has how often an epoch shows each image of a set."""

    extent: Extent
    captions: dict[str, float]
    settings: dict[str, Any]
    share: float = 1.0  # Of its weights in the model. The rest are those that it began with.
    sizes: dict[str, int] | None = None  # To which the model grows first.
    graphs: dict[str, float] | None = None  # Beside or in place of those of `GRAPHS`.


ALL = Extent(flickr=6000, related=4828, others=30_540, detected=6000, lends=True, validates=False)
ROUNDS = [
    Round(
        Extent(flickr=6000, related=4828, others=10_330, detected=500, lends=False),
        {"fair": 2.5, "biased": 1.0, "flickr": 0.6, "layouts": 0.3},
        {"captions.steps": 2700, "captions.learning_rate": 8e-4},
    ),
    Round(
        Extent(flickr=2500, related=1000, others=0, detected=1000, lends=True),
        {"fair": 2.5, "biased": 1.6, "flickr": 2.0, "layouts": 0.3},
        {"captions.steps": 2200, "captions.learning_rate": 6e-4, "data.max_regions": 20},
    ),
    Round(
        Extent(flickr=2700, related=1000, others=0, detected=2700, lends=True, validates=False),
        {"fair": 2.0, "biased": 1.4, "flickr": 2.2, "layouts": 0.3},
        {
            "captions.steps": 1800,
            "captions.learning_rate": 5e-4,
            "data.max_regions": 20,
            "phrase_weight": 2.0,
        },
        share=0.5,
    ),
    Round(
        ALL,
        {"fair": 3.0, "biased": 1.0, "flickr": 2.2, "layouts": 0.45},
        {
            "captions.steps": 4000,
            "captions.learning_rate": 7e-4,
            "data.max_regions": 20,
            "phrase_weight": 2.0,
        },
    ),
    Round(
        ALL,
        {"fair": 2.5, "biased": 1.0, "flickr": 1.8, "layouts": 0.7},
        {
            "captions.steps": 7000,
            "captions.learning_rate": 8e-4,
            "data.max_regions": 20,
            "phrase_weight": 2.0,
        },
        sizes={"decoder_layers": 3, "ffn_width": 768},
    ),
    Round(
        ALL._replace(draws=4),
        {"fair": 2.0, "biased": 1.0, "flickr": 1.6, "layouts": 0.35},
        {
            "captions.steps": 6000,
            "captions.learning_rate": 7e-4,
            "data.max_regions": 20,
            "model.feature_dropout": 0.4,
            "phrase_weight": 2.0,
            "seed": 1,
        },
        graphs={"vrd": 2.5, "verbs": 2.0, "stated": 0.8},
    ),
]
SELF_CRITICAL: list[tuple[dict[str, float], int]] = [  # The captions and steps of each run.
    ({"fair": 2, "biased": 1}, 2000),
    ({"fair": 2, "biased": 1, "layouts": 0.075}, 1300),
    ({"fair": 3, "biased": 1, "flickr": 0.15}, 1300),
]
GRAPHS = {"vrd": 2.0, "genome": 0.5, "verbs": 1.5, "places": 0.7, "entities": 0.9, "parsed": 1.3}
SETTINGS: dict[str, Any] = {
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
    "captions.warmup_steps": 100,
    "captions.weight_decay": 0.1,
    "captions.label_smoothing": 0.1,
    "captions.validate_every": 1350,
    "scst.steps": 0,
    "checkpoint_every": 500,
    "report_split": "none",
}
DECODING = {"beam_size": 0, "repeatable_words": 0, "max_regions": 32, "min_confidence": 0.3}

_parser = argparse.ArgumentParser(description=__doc__)
_parser.add_argument("data", type=Path, help="the folder of annotations and photographs")
_parser.add_argument("sydney", type=Path, help="the clone with COCO's other photographs")
_parser.add_argument("work", type=Path, help="for the cache, the packed sets and the run")


@recipe.command(_parser)
def main(args: argparse.Namespace) -> None:
    keep_freed_memory()
    photographs, start = Photographs(args.work), "coco-6k"
    for number, (extent, captions, settings, share, sizes, graphs) in enumerate(ROUNDS, 1):
        folder = args.work / f"round-{number}"
        if not (folder / "model" / CARD_FILE).exists():
            sets = Sets(args.data, args.sydney, photographs, folder / "sets", extent)
            graphs = GRAPHS | (graphs or {})
            mixtures = {"data.captions": _mixture(sets, captions), "data.graphs": _mixture(sets, graphs)}
            if sizes:
                card, weights = load_model(start)
                start, card = str(folder / "grown"), card.replace(**sizes)
                save_model(start, card, surgery.grown(card, weights))
            config = reformer_jax.load_config(
                "joint:small", SETTINGS | settings | mixtures | {"init_from": start}
            )
            reformer_jax.train(config, folder / "run")
            (card, weights), earlier = load_model(folder / "run"), load_model(start)
            if extent.draws > 1:  # Its new words only seem common, since each draw counts.
                card = card.replace(words=earlier.card.words)
            _save(folder, card, surgery.blended(surgery.trimmed(card, weights), earlier.weights, share))
        start = str(folder / "model")

    folder = args.work / f"round-{len(ROUNDS) + 1}"
    if not (folder / "model" / CARD_FILE).exists():
        sets = Sets(args.data, args.sydney, photographs, Path(start).parent / "sets", ROUNDS[-1].extent)
        runs = [
            SETTINGS | {"data.captions": _mixture(sets, captions), "scst.steps": steps, "seed": seed}
            for seed, (captions, steps) in enumerate(SELF_CRITICAL)
        ]
        _save(folder, load_model(start).card, self_critical.train(start, runs, folder))


def _mixture(sets: Sets, weights: dict[str, float]) -> str:
    return ",".join(f"{sets.folder(name)}@{weight}" for name, weight in weights.items())


def _save(folder: Path, card: Card, weights: Weights) -> None:
    halves = {name: array.astype(np.float16) for name, array in weights.items()}
    save_model(folder / "model", card.replace(**DECODING), halves)


if __name__ == "__main__":
    sys.exit(main())
