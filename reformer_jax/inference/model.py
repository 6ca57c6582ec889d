"""`load` and `Model`: a trained model, and what can be asked of it."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Unpack, overload

import jax
import numpy as np
from etils import epath
from jaxtyping import Float
from PIL import Image

from reformer_jax.config_files import UsersCode, named_code
from reformer_jax.data.regions import kept_boxes, round_up, to_regions
from reformer_jax.errors import UserError
from reformer_jax.figures.explanation import Explanation
from reformer_jax.figures.selection import shown_relations
from reformer_jax.formats.photos import read_photo
from reformer_jax.inference import questions
from reformer_jax.inference.decoding import Choices, Decoding, check_batch_size
from reformer_jax.inference.folder import SHIPPED_MODEL, Trained, load_model, save_model
from reformer_jax.inference.input_checks import InputWatch, require_output
from reformer_jax.inference.photographs import Input, detector_for, each_image, is_one_image
from reformer_jax.inference.prediction import linked_phrases, predictions, steered
from reformer_jax.inference.predictor import Predictor
from reformer_jax.inference.steering import Box, checked_wishes
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Network
from reformer_jax.runtime import caches, devices, files, hosts, outputs
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import Scene

_CAPTIONS_AT_ONCE = 32  # They share one row, whose attention grows with its square.
_Array = Float[np.ndarray, "..."]


class Wishes(Choices, total=False):
    """The keywords of `describe`."""

    about: Sequence[Box]
    stating: Sequence[tuple[Box, str, Box]]


def load(
    path: epath.PathLike | Sequence[epath.PathLike] | None = None,
    *,
    precision: str = "auto",
    classes: Sequence[str] | None = None,
    code: UsersCode = (),
) -> "Model":
    """Opens a model folder or `hf://OWNER/NAME`, a list of them as an ensemble, or else the shipped model.

    Args:
        precision: Of matmul inputs: "float32", "bfloat16", or "auto" for what the chip is quick at.
        classes: What the detector looks for in photographs.
        code: A model's own classes or feature extractor, or the Python file that defines them.
    """
    caches.enable_compilation_cache()
    paths = path if isinstance(path, list | tuple) else [SHIPPED_MODEL if path is None else path]
    if not paths:
        raise UserError("The list of models is empty. Name at least one.")
    known = named_code(code)
    return Model(
        *(load_model(each, known) for each in paths), precision=precision, classes=classes, code=known
    )


class Model:
    """One trained network, or an ensemble that averages their probabilities. `load` makes one.

    An input is a `Scene`, or a photograph as a path, a PIL image or an array. A method that takes `inputs`
    gives one result for one input, and a list for several or for a folder or archive. `card` holds its
    architecture and vocabularies.
    """

    def __init__(self, *members: Trained, precision: str = "auto", **detecting: Any) -> None:
        one_device = Placement.of(devices=jax.local_devices()[:1])
        dtype = devices.matmul_dtype(precision, width=members[0].card.config.width)
        self.predictor = Predictor(members, dtype, one_device)
        self.card, self._options = self.predictor.card, {"precision": precision, **detecting}

    @overload
    def describe(  # type: ignore[overload-overlap]  # A string is iterable too.
        self, inputs: Input, *, batch_size: int = ..., **choices: Unpack[Wishes]
    ) -> Scene: ...
    @overload
    def describe(
        self, inputs: Iterable[Input], *, batch_size: int = ..., **choices: Unpack[Wishes]
    ) -> list[Scene]: ...
    def describe(
        self, inputs: Any, *, batch_size: int = 32, **choices: Unpack[Wishes]
    ) -> Scene | list[Scene]:
        """The caption and scene graph of each input.

        A prediction keeps its input's id, boxes and labels, and lists its best 100 relations, best first. The
        `choices` are `beam` (1 is greedy), `n_best`, `samples`, `temperature`, `top_p`, `seed`,
        `length_penalty`, `no_repeat_ngram` and `tail`. `about=[3, 7]` asks for a caption that names those
        boxes, and `stating=[(3, "riding", 7)]` for one that says that relation. A label may stand for a number.
        """
        pairs = self.predictions(self._scenes(inputs), batch_size, **choices)
        return _as_given(inputs, (found for _, found in pairs))

    def explain(self, source: Input, caption: str | None = None, **choices: Unpack[Wishes]) -> Explanation:
        """Like `describe`, with the attention behind its caption or yours. A notebook shows it as a picture."""
        scene = self._one_scene(source, "explain")
        found = self.describe(scene, **choices)
        if caption is not None:
            require_output(self.card, "captions")
            found = found.replace(caption=caption, candidates=None, caption_phrases=None)
            if "phrases" in self.card.outputs:
                ids = self.card.caption_ids(caption)
                links = self.predictor.about_captions(questions.links, scene, [ids])
                found = found.replace(caption_phrases=linked_phrases(scene, self.card, caption, links))
            found = self._finished(found)
        photo = None if isinstance(source, Scene) else read_photo(source)
        return explained(self.predictor, scene, found, photo)

    @overload
    def encode(self, inputs: Input, *, batch_size: int = ...) -> _Array: ...  # type: ignore[overload-overlap]
    @overload
    def encode(self, inputs: Iterable[Input], *, batch_size: int = ...) -> list[_Array]: ...
    def encode(self, inputs: Any, *, batch_size: int = 32) -> _Array | list[_Array]:
        """The last encoder layer's state of each box, as [boxes, width]. An ensemble's lie side by side.

        Boxes beyond the model's `max_regions`, which it does not see, get NaN.
        """
        states = self.predictor.about_boxes(questions.region_states, self._scenes(inputs), batch_size)
        return _as_given(inputs, states)

    @overload
    def predicate_probabilities(self, inputs: Input, *, batch_size: int = ...) -> _Array: ...  # type: ignore[overload-overlap]
    @overload
    def predicate_probabilities(self, inputs: Iterable[Input], *, batch_size: int = ...) -> list[_Array]: ...
    def predicate_probabilities(self, inputs: Any, *, batch_size: int = 32) -> _Array | list[_Array]:
        """For every pair of boxes, as [subject, object, 1 + predicates]: no relation, then `card.predicates`.

        A box paired with itself gets NaN, as do boxes beyond the model's `max_regions`.
        """
        require_output(self.card, "relations")
        question = questions.predicate_probabilities
        return _as_given(inputs, self.predictor.about_boxes(question, self._scenes(inputs), batch_size))

    @overload
    def log_probability(self, source: Input, captions: str) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def log_probability(self, source: Input, captions: Iterable[str]) -> list[float]: ...
    def log_probability(self, source: Input, captions: str | Iterable[str]) -> float | list[float]:
        """The natural logarithm of the probability of a caption, or of each of several, for one image.

        A word that the model lacks counts as its unknown word. The end token counts too, except after exactly
        `max_words` words, where decoding stops without one.
        """
        require_output(self.card, "captions")
        scene = self._one_scene(source, "log_probability")
        totals = []
        ids = map(self.card.caption_ids, [captions] if isinstance(captions, str) else captions)
        while some := list(itertools.islice(ids, _CAPTIONS_AT_ONCE)):
            tokens = self.predictor.about_captions(questions.token_log_probabilities, scene, some)
            end = 0
            for words in some:
                start, end = end, end + len(words) + 1
                was_cut = len(words) == self.card.config.max_words
                totals.append(float(tokens[start : end - 1 if was_cut else end].sum()))
        return totals[0] if isinstance(captions, str) else totals

    def evaluate(
        self,
        dataset: epath.PathLike,
        split: str = "test",
        *,
        task: str | None = None,
        batch_size: int = 64,
        java: bool = False,
        out: str | os.PathLike[str] | None = None,
        **choices: Unpack[Choices],
    ) -> dict[str, float]:
        """Scores, times 100, on a packed data set: every one that applies, or one graph `task`'s.

        `java` adds METEOR and SPICE where they can run. `out` names a scene file for the predictions, each with
        its own scores. The `choices` are those of `describe`, but for `about` and `stating`.
        """
        # Both are slow to import.
        from reformer_jax.data.dataset import Dataset
        from reformer_jax.inference.evaluation import Evaluation, check_output

        check_batch_size(batch_size)
        if not isinstance(dataset, str | os.PathLike):
            raise UserError(
                f"`evaluate` takes the folder of a packed data set, not a {type(dataset).__name__}. "
                "Pack scenes first, with reformer_jax.pack(FOLDER, scenes)."
            )
        scenes = Dataset(dataset).split(split)
        if path := files.local_path(out) if out else None:
            hosts.on_leader(check_output, path)
        on_all_devices = dataclasses.replace(self.predictor, placement=Placement.of())
        evaluation = Evaluation(on_all_devices, Decoding(**choices), batch_size, keep=bool(path))
        scores = evaluation.everything(scenes, task, java)
        if path:
            hosts.on_leader(evaluation.write, path, self._finished)
        return scores

    def network(self) -> Network:
        """A copy of the NNX module, in float32, to inspect or to train in a loop of your own."""
        card, weights = self._only_member()
        return Network.bind(card, jax.tree.map(np.array, weights))

    def with_network(self, network: Network) -> "Model":
        """This model with the weights of `network`."""
        card, weights = self._only_member().card, jax.device_get(network.weights())
        if not Network.fits(card, weights):
            raise UserError("This network has other weights than the model. Start from its `network()`.")
        return Model(Trained(card, weights), **self._options)

    def batch(self, scenes: Sequence[Scene]) -> tuple[Regions, PackedCaptions]:
        """The scenes' regions and reference captions, padded, as `network()` takes them."""
        card = self._only_member().card
        InputWatch([card]).check(scenes)
        captions = [[card.caption_ids(text) for text in scene.captions] for scene in scenes]
        tokens = max((sum(len(words) + 1 for words in row) for row in captions), default=0)
        shape = len(scenes), self.predictor.padded_width(scenes)
        regions = to_regions(scenes, card, shape, card.config.use_features)
        return regions, PackedCaptions.of(captions, round_up(tokens, 16))

    def save(self, folder: epath.PathLike) -> None:
        """Writes a new model folder."""
        with outputs.replacing(folder, "model") as stage:
            save_model(stage, *self._only_member())

    def __repr__(self) -> str:
        members, kinds = self.predictor.members, " and ".join(self.card.outputs)
        count = sum(array.size for member in members for array in member.weights.values())
        return f"<Model of {kinds}: {len(members)} network(s), {count:,} parameters>"

    @functools.cached_property
    def detector(self) -> Any:
        with_features = (card for card in self.predictor.cards if card.config.use_features)
        return detector_for(next(with_features, self.card), **self._options)

    def predictions(
        self, scenes: Iterable[Scene], batch_size: int, about: Any = (), stating: Any = (), **choices: Any
    ) -> Iterator[tuple[Scene, Scene]]:
        """Each scene with its prediction, as they come. This is not part of the stable interface."""
        decoding, (about, stating) = Decoding(**choices), checked_wishes(about, stating)
        if not (about or stating):
            pairs = predictions(self.predictor, scenes, decoding, batch_size)
        elif decoding.samples:
            raise UserError("about and stating steer a search, and samples are drawn. Use n_best instead.")
        else:
            require_output(self.card, "captions")
            pairs = ((scene, steered(self.predictor, scene, decoding, about, stating)) for scene in scenes)
        return ((scene, self._finished(found)) for scene, found in pairs)

    def _finished(self, found: Scene) -> Scene:
        """With the relations to show, after any that were asked for, and the names that a scorer needs."""
        if found.relations is None:
            return found
        stated = [relation for relation in found.graph or () if relation.probability is None]
        graph = shown_relations(found, self.card.min_confidence, asked_for=stated)
        return found.replace(graph=graph, renamings=self.card.names or None)

    def _only_member(self) -> Trained:
        if len(self.predictor.members) > 1:
            raise UserError("An ensemble has several networks. Load one of its models by itself.")
        return self.predictor.members[0]

    def _scenes(self, inputs: Any) -> Iterator[Scene]:
        """Scenes as they are, and photographs through the detector."""
        for are_scenes, run in itertools.groupby(each_image(inputs), lambda each: isinstance(each, Scene)):
            sources: Iterator[Any] = run
            yield from sources if are_scenes else self.detector.detect(sources)

    def _one_scene(self, source: Input, method: str) -> Scene:
        if isinstance(source, str | os.PathLike) and not is_one_image(source):
            raise UserError(
                f"{source} holds several, and `{method}` takes one image. Name a photograph in it."
            )
        (scene,) = self._scenes([source])
        return scene


def explained(predictor: Predictor, scene: Scene, found: Scene, photo: Image.Image | None) -> Explanation:
    """The attention behind `found`, a prediction for `scene`."""
    caption = found.caption or ""
    words = predictor.card.caption_words(caption)
    from_words, from_boxes = predictor.about_captions(
        questions.attention, scene, [[word.id for word in words]]
    )
    kept = kept_boxes(scene, predictor.card.max_regions)
    # A written word such as "farmer's" gets the mean of its tokens. The prediction has no views.
    is_part = np.arange(len(caption.split()))[:, None] == [word.chunk for word in words]
    to_words = is_part / np.maximum(is_part.sum(axis=1, keepdims=True), 1)
    to_boxes = kept[:, None] == np.arange(len(found.boxes))
    word_attention = to_words @ from_words[: len(words), : len(kept)] @ to_boxes
    return Explanation(
        found, word_attention, to_boxes.T @ from_boxes[: len(kept), : len(kept)] @ to_boxes, photo
    )


def _as_given(inputs: Any, results: Iterable[Any]) -> Any:
    listed = list(results)
    return listed[0] if is_one_image(inputs) else listed
