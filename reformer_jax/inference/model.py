"""`load` and `Model`: a trained model, for use from Python."""

import os
from collections.abc import Iterable
from typing import overload

import numpy as np
from etils import epath
from PIL import Image

from reformer_jax.errors import UserError
from reformer_jax.formats.photos import read_photo
from reformer_jax.inference.describer import Describer, Input, check_sizes, open_model
from reformer_jax.inference.explanation import Explanation
from reformer_jax.scene import Scene
from reformer_jax.sharding import Placement


def load(path: epath.PathLike | None = None, *, precision: str = "auto") -> "Model":
    """Opens a model folder, or with no path the Flickr8k model that ships with the package.

    `precision` is that of matmul inputs: "float32", "bfloat16", or "auto" for bfloat16 on a TPU or GPU.
    """
    return Model(Describer(*open_model(path), precision))


class Model:
    """Describes scenes and photographs. `load` makes one."""

    def __init__(self, describer: Describer) -> None:
        self._describer = describer

    @overload
    def describe(  # type: ignore[overload-overlap]  # A string is iterable too.
        self, inputs: Input, *, beam: int | None = ..., batch_size: int = ...
    ) -> Scene: ...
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
        scenes = self._describer.scenes(inputs)
        return [found for _, found in self._describer.stream(scenes, beam, batch_size)]

    def explain(self, source: Input, *, beam: int | None = None) -> Explanation:
        """Like `describe`, with the model's attention. A notebook shows the result as a picture."""
        (scene,) = self._describer.scenes([source])
        photo = None if isinstance(source, Scene) else read_photo(source)
        return self._describer.explain(scene, self.describe(scene, beam=beam), photo)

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

        check_sizes(beam, batch_size)
        if task is not None and task not in TASKS:
            raise UserError(f"There is no task {task!r}. Use one of: {', '.join(TASKS)}.")
        evaluator = Evaluator(self._describer.on(Placement.of()), batch_size)
        scores = evaluator.everything(Dataset(dataset).split(split), [task] if task else None, beam, java)
        evaluator.watch.report()
        return scores
