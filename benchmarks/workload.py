"""The benchmark's generated data, and the product's own steps set up on it."""

import dataclasses
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from benchmarks.common import CAPTIONS, FEATURE, IMAGES, LONGEST, MAX_WORDS, REGIONS, SHORTEST, WORDS
from reformer_jax.config import Config
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference.decoding import Decoding
from reformer_jax.inference.folder import Trained
from reformer_jax.inference.questions import Describe
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import END, FIRST_WORD
from reformer_jax.model.network import Weights
from reformer_jax.runtime import caches
from reformer_jax.scene import Relation, Scene
from reformer_jax.training.feed import Feed
from reformer_jax.training.run import Run, make_stage
from reformer_jax.training.stages import Stage
from reformer_jax.training.stages.captions import Captions
from reformer_jax.training.step import Trainer

_PREDICATES, _LABELS = 50, 150
_BACKWARD = 3  # A matmul's two gradients each cost as much as it does.


def scenes(count: int, regions: int = REGIONS, feature: int = FEATURE) -> Iterator[Scene]:
    """Random features, boxes, graphs and captions. Every word occurs within the first 200 images."""
    random = np.random.default_rng(0)
    words = itertools.chain.from_iterable(iter(lambda: random.permutation(WORDS - FIRST_WORD).tolist(), None))
    for number in range(count):
        corners = random.uniform(0, 300, (regions, 2))
        lengths = random.integers(SHORTEST, LONGEST + 1, CAPTIONS)
        yield Scene(
            id=number,
            width=640,
            height=640,
            boxes=np.concatenate([corners, corners + random.uniform(20, 300, (regions, 2))], axis=1),
            labels=[f"label{i}" for i in random.integers(_LABELS, size=regions)],
            features=random.random((regions, feature), np.float32),
            captions=[" ".join(f"w{word}" for word in itertools.islice(words, length)) for length in lengths],
            relations=[Relation(i, f"p{random.integers(_PREDICATES)}", i + 1) for i in range(regions // 4)],
        )


def dataset(count: int = 400) -> Path:
    folder = caches.cache_folder() / f"benchmark-{count}"
    if not folder.exists():
        write_dataset(folder, scenes(count))
    return folder


def settings(overrides: Mapping[str, Any], images: int = IMAGES, relations: bool = False) -> dict[str, Any]:
    """Overrides of `transformer:paper`, which is 3+3 layers at width 512, that add box attention."""
    return {
        "model.box_attention": True,
        "model.post_norm": False,  # As in the peers that are timed beside it.
        "scst.encoder_dropout": False,
        "scst.decoder_dropout": False,
        "data.expects_glove": False,
        "model.relation_head": relations,
        "model.pair_geometry": relations,
        "inferred_labels.soft": True,
        "data.captions": str(dataset()),
        "data.graphs": str(dataset()) if relations else "",
        "data.min_word_count": 1,
        **{f"{stage}.batch_size": images for stage in ("relations", "captions", "scst")},
        **overrides,
    }


def config(overrides: Mapping[str, Any], **options: Any) -> Config:
    return to_schema(load_config("transformer:paper", settings(overrides, **options)))


def never_ending(weights: Weights) -> Weights:
    """Weights with which no caption ends early, so that sampling and beam search take every step."""
    bias = weights["decoder.output_bias"].copy()
    bias[END] = -1e4
    return weights | {"decoder.output_bias": bias}


@dataclasses.dataclass
class Work:
    """`call()` does one dispatch and waits for it. It cycles through `period` batches."""

    call: Callable[[], Any]
    period: int
    images: int
    flops: float  # A mean step's matmuls on real tokens and regions, each once. 0 where they are not counted.
    steps: float = 1  # In a mean call.


class Product:
    """The steps that `train` and `evaluate` run, on batches from the real input pipeline."""

    def __init__(self, config: Config, weights: Weights | None = None) -> None:
        self._config, self._plans = config, {plan.name: plan for plan in Run(config).stages}
        last = self._plans["scst"]
        self.card = last.card
        weights = weights or never_ending(last.placement.get_state(Captions(last).first_weights()))
        self._model = Trained(self.card, weights)

    def stage(self, name: str) -> Stage:
        with tempfile.TemporaryDirectory() as folder:
            return make_stage(self._plans[name], {"init_from": self._model}, epath.Path(folder))

    def training(self, name: str, period: int = 8) -> Work:
        stage, config = self.stage(name), self._config
        trainer = Trainer(stage, config.steps_per_dispatch)
        feed = Feed(stage, config.steps_per_dispatch, (config.log_every, config.checkpoint_every))
        state, runs = trainer.start(stage.first_weights()), list(itertools.islice(feed.runs(0), period))
        dispatches = [feed.dispatch(steps) for steps in runs]
        upcoming, uncompiled = itertools.cycle(dispatches), iter(dispatches)

        def call() -> Any:
            nonlocal state
            for dispatch in uncompiled:  # As the loop does before its first step.
                trainer.compile_ahead(dispatch)
            state, metrics = trainer.step(state, next(upcoming))
            return jax.block_until_ready((state, metrics))

        steps, images, length = runs[-1].stop, stage.plan.settings.batch_size, float(MAX_WORDS)
        if name == "captions":
            packed: Any = (stage.batches(step).captions for step in range(steps))
            length = sum(batch.captions.mask.sum() for batch in packed) / (steps * images * CAPTIONS)
        # Inputs need no gradient. In SCST, the forward pass is the one that draws the samples.
        inputs, layers = _image_flops(self.card)
        useful = images * (
            2 * inputs + _BACKWARD * (layers + CAPTIONS * length * _token_flops(self.card, length))
        )
        return Work(call, period, images, 0 if self.card.config.relation_head else useful, steps / period)

    def decoding(self, beams: int, period: int = 1) -> Work:
        stage, question = self.stage("scst"), Describe(self.card, Decoding(beams), ("captions",))
        model = stage.plan.predictor(self._model)
        batches: list[Any] = [stage.batches(step).captions for step in range(period)]
        upcoming = itertools.cycle((batch.regions, batch.seeds, batch.regions.mask) for batch in batches)

        def call() -> Any:
            regions, seeds, mask = next(upcoming)
            return jax.block_until_ready(model.ask(question, [regions], seeds, mask.astype("f4"), mask))

        images = stage.plan.settings.batch_size
        tokens = 1 + beams * (MAX_WORDS - 1)  # The first step has one distinct hypothesis.
        useful = images * (sum(_image_flops(self.card)) + tokens * _token_flops(self.card, MAX_WORDS))
        return Work(call, period, images, useful)


def _image_flops(card: Card) -> tuple[float, float]:
    """Of the layers that read an image's input, and of the others up to its cross-attention keys and values."""
    config, width = card.config, card.config.width
    geometry = REGIONS * 64 * config.heads * config.encoder_layers if config.box_attention else 0
    layer = 4 * width**2 + 2 * width * config.ffn_width + 2 * REGIONS * width
    others = config.encoder_layers * layer + config.decoder_layers * 2 * width**2
    return 2 * REGIONS * (card.feature_dim * width + geometry), 2 * REGIONS * others


def _token_flops(card: Card, length: float) -> float:
    """In a caption of that length, of which a token on average attends to half."""
    config, width = card.config, card.config.width
    layer = 6 * width**2 + 2 * width * config.ffn_width + 2 * (REGIONS + (length + 1) / 2) * width
    return 2 * (config.decoder_layers * layer + width * card.word_count)


def named(name: str, overrides: Mapping[str, Any], images: int) -> Work:
    """A row of `benchmarks.speed`."""
    if name.endswith("with dropout"):
        overrides = {**overrides, "scst.encoder_dropout": True, "scst.decoder_dropout": True}
    product = Product(config(overrides, images=images, relations=name.endswith("relation head")))
    if name.startswith("cross-entropy"):
        return product.training("captions", period=8)
    if name.startswith("SCST"):
        return product.training("scst", period=2)
    return product.decoding(5 if name == "beam 5" else 1, period=4)
