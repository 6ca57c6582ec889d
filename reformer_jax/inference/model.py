"""`load` and `Model`: a trained model, for use from Python."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

import jax
import numpy as np
from etils import epath
from PIL import Image

from reformer_jax import runtime
from reformer_jax.card import Card
from reformer_jax.data.regions import kept_boxes, round_up, to_regions
from reformer_jax.errors import UserError
from reformer_jax.formats.photos import read_photo
from reformer_jax.inference import programs
from reformer_jax.inference.explanation import Explanation
from reformer_jax.inference.fitness import InputWatch
from reformer_jax.inference.predictor import Predictor, Request
from reformer_jax.model.inputs import END, UNKNOWN_WORD
from reformer_jax.model.network import Weights
from reformer_jax.model_folder import load_model
from reformer_jax.scene import Scene
from reformer_jax.sharding import Placement

if TYPE_CHECKING:
    from reformer_jax.detector import Detector

SHIPPED_MODEL = Path(__file__).parents[1] / "pretrained"
Input = Scene | str | os.PathLike[str] | Image.Image | np.ndarray


def load(path: epath.PathLike | None = None) -> "Model":
    """Opens a model folder, or with no path the Flickr8k model that ships with the package."""
    runtime.enable_compilation_cache()
    return Model(*load_model(SHIPPED_MODEL if path is None else path))


class Model:
    """Describes scenes and photographs. `load` makes one."""

    def __init__(self, card: Card, weights: Weights) -> None:
        self._card, self._weights = card, weights

    @overload
    def describe(self, inputs: Input, *, beam: int | None = ..., batch_size: int = ...) -> Scene: ...
    @overload
    def describe(
        self, inputs: Iterable[Input], *, beam: int | None = ..., batch_size: int = ...
    ) -> list[Scene]: ...
    def describe(
        self, inputs: Input | Iterable[Input], *, beam: int | None = None, batch_size: int = 32
    ) -> Scene | list[Scene]:
        """The caption and scene graph of a scene or photograph (path, PIL image or array), or of several.

        A prediction keeps its input's id, boxes and labels, and lists its best 100 relations, best first.
        `beam` defaults to the model's own; 1 is greedy.
        """
        if isinstance(inputs, Scene | str | os.PathLike | Image.Image | np.ndarray):
            return self.describe([inputs], beam=beam, batch_size=batch_size)[0]
        return [found for _, found in self._stream(map(self._scene, inputs), beam, batch_size)]

    def explain(self, source: Input, *, beam: int | None = None) -> Explanation:
        """Like `describe`, with the model's attention. A notebook shows the result as a picture."""
        scene = self._scene(source)
        photo = None if isinstance(source, Scene) else read_photo(source)
        return self._explain(scene, self.describe(scene, beam=beam), photo)

    def evaluate(
        self,
        dataset: epath.PathLike,
        split: str = "test",
        *,
        task: str | None = None,
        beam: int | None = None,
        batch_size: int = 64,
        java: bool = False,
    ) -> dict[str, float]:
        """Scores, times 100, on a packed data set: every one that applies, or one graph `task`'s.

        `java` adds METEOR and SPICE where they can run.
        """
        from reformer_jax.data.records import Dataset
        from reformer_jax.inference.evaluation import TASKS, Evaluator

        _check_sizes(beam, batch_size)
        if task is not None and task not in TASKS:
            raise UserError(f"There is no task {task!r}. Use one of: {', '.join(TASKS)}.")
        evaluator = Evaluator(self._on(Placement.of()), batch_size)
        scores = evaluator.everything(Dataset(dataset).split(split), [task] if task else None, beam, java)
        evaluator.watch.report()
        return scores

    def _on(self, placement: Placement) -> Predictor:
        weights = placement.put_state(self._weights)
        return Predictor(self._card, weights, placement, runtime.matmul_dtype("auto"))

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return self._on(Placement.of(devices=jax.local_devices()[:1]))

    @functools.cached_property
    def _detector(self) -> "Detector":
        from reformer_jax.detector import DEFAULT_SOURCE, Detector

        card = self._card
        if card.config.use_features and card.feature_source is None:
            raise UserError(
                "This model was trained on features from an unnamed extractor, which cannot be made from a "
                "photograph here. Give it region files, or train on the output of `reformer-jax extract`."
            )
        return Detector.from_source(card.feature_source or DEFAULT_SOURCE)

    def _scene(self, source: Input) -> Scene:
        return source if isinstance(source, Scene) else next(iter(self._detector.detect([source])))

    def _stream(
        self, scenes: Iterable[Scene], beam: int | None, batch_size: int
    ) -> Iterator[tuple[Scene, Scene]]:
        """Each scene with its prediction."""
        _check_sizes(beam, batch_size)
        card, watch, scenes = self._card, InputWatch(self._card), iter(scenes)
        rows = regions = 0  # The padded shape only grows, so that few are compiled.
        while batch := list(itertools.islice(scenes, batch_size)):
            for scene in batch:
                watch.check(scene)
            rows = max(rows, min(batch_size, 1 << (len(batch) - 1).bit_length()))
            regions = max(regions, self._padded_regions(batch))
            request = Request(
                rows,
                regions,
                with_features=card.config.use_features,
                beams=(beam or card.beam_size) if "captions" in card.outputs else 0,
                graph="relations" in card.outputs,
            )
            yield from zip(batch, self._predictor(batch, request), strict=True)
        watch.report()

    def _padded_regions(self, scenes: Sequence[Scene]) -> int:
        return min(round_up(max(len(scene.boxes) for scene in scenes), 16), self._card.max_regions)

    def _explain(self, scene: Scene, found: Scene, photo: Image.Image | None) -> Explanation:
        card, predictor = self._card, self._predictor
        words = [card.word_ids.get(word, UNKNOWN_WORD) for word in (found.caption or "").split()]
        tokens = np.array([words + [END] * (card.config.max_words - len(words))], np.int32)
        regions = to_regions([scene], card, (1, self._padded_regions([scene])), card.config.use_features)
        from_words, from_boxes = jax.device_get(
            programs.attention(predictor.weights, regions, tokens, blueprint=card.blueprint(predictor.dtype))
        )
        kept, boxes = kept_boxes(scene, card.max_regions), len(scene.boxes)
        word_attention, box_attention = np.zeros((len(words), boxes)), np.zeros((boxes, boxes))
        word_attention[:, kept] = from_words[0, : len(words), : len(kept)]
        box_attention[np.ix_(kept, kept)] = from_boxes[0, : len(kept), : len(kept)]
        return Explanation(found, word_attention, box_attention, photo)


def _check_sizes(beam: int | None, batch_size: int) -> None:
    for name, value in {"beam": 1 if beam is None else beam, "batch size": batch_size}.items():
        if value < 1:
            raise UserError(f"The {name} is {value}. Give 1 or more.")
