"""Scoring a model on a split, on any number of hosts. Each image counts once."""

import functools
import itertools
import logging
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from reformer_jax.boxes import is_view, object_labels
from reformer_jax.data.dataset import Dataset, Split
from reformer_jax.data.regions import round_up
from reformer_jax.errors import UserError
from reformer_jax.formats.scene_file import scene_to_json, write_scenes
from reformer_jax.inference.decoding import Decoding
from reformer_jax.inference.input_checks import InputWatch, check_true_boxes
from reformer_jax.inference.prediction import linked_boxes, question_of, start_batch
from reformer_jax.inference.predictor import Predictor, Shape
from reformer_jax.inference.questions import Describe, links
from reformer_jax.metrics import graphs
from reformer_jax.metrics.captions import bad_ending_rate, score_captions
from reformer_jax.metrics.grounding import score_grounding
from reformer_jax.metrics.hallucination import find_hallucinations
from reformer_jax.metrics.significance import ScoreSheet
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import PackedCaptions
from reformer_jax.runtime import ahead, files, hosts, outputs, signals, streams
from reformer_jax.runtime.sharding import Placement
from reformer_jax.scene import Phrase, Scene

_logger = logging.getLogger(__name__)
BATCH_SIZE = 64
_USUAL_TOKENS = 128  # Of all an image's captions.
_ON_TRUE_BOXES = ("predcls", "sgcls")
_Images = Int[np.ndarray, " images"]

# What each task shows the model of a scene.
TASKS: dict[str, Callable[[Scene], Scene]] = {
    "predcls": lambda scene: scene.annotated.replace(scores=None),
    "sgcls": lambda scene: scene.annotated.replace(scores=None, labels=None),
    "sgdet": lambda scene: scene,
}


def check_output(path: Path) -> None:
    """Refuses now what `Evaluation.write` could not write."""
    for file in (path, *(_beside(path, task) for task in TASKS)):
        outputs.check(file)


def _beside(path: Path, task: str) -> Path:
    return path.parent / f"{path.stem}.{task}{path.suffix}"


def local_batches(
    split: Split, images: _Images, batch_size: int, placement: Placement, title: str
) -> Iterator[tuple[list[int], list[Scene]]]:
    """This host's share of each global batch, with its indices. It may be empty in the last."""
    rows = placement.local_rows(batch_size)
    starts = range(0, len(images), batch_size)

    def read(start: int) -> tuple[list[int], list[Scene]]:
        indices = images[(start + rows)[start + rows < len(images)]].tolist()
        return indices, split.read(indices)

    with closing(ahead.prefetch(read, starts, files.in_bucket(split.dataset.path))) as batches:
        for batch in streams.progress(batches, title, "batches", len(starts), shown=hosts.is_leader()):
            signals.check()
            yield batch


def obstacle(task: str, card: Card, split: Split) -> str | None:
    """Why a scene-graph task cannot be scored, with the remedy, or None if it can."""
    where = f"The split {split.name!r} of {split.dataset.path}"
    if task not in TASKS:
        return f"There is no task {task!r}. Use one of: {', '.join(TASKS)}."
    if "relations" not in card.outputs:
        return "The model predicts no relations. Train configs/joint.py or reformer.py with data.graphs."
    if not split.has_graph.any():
        return f"{where} has no graphs. Pack it with --graphs."
    has_features = _has_true_features(split)
    if task == "sgcls" and not ("labels" in card.outputs and has_features):
        return "SGCls names boxes from their features. Train and evaluate on graphs packed with --regions."
    if task == "predcls" and card.config.use_features and not (card.config.use_labels or has_features):
        return f"{where} has no features on its true boxes. Pack it with --regions."
    if task == "sgdet" and not split.has_truth.any():
        return f"{where} has no detections, which SGDet needs. Pack it with --detections."
    return None


def _has_true_features(split: Split) -> bool:
    return split[int((split.true_region_counts * split.has_graph).argmax())].annotated.features is not None


@functools.cache  # Once, and not at every validation.
def _note_lack_of_features(dataset: str) -> None:
    _logger.warning(
        "%s has no features on its true boxes, so PredCls shows the model only boxes and labels. To compare "
        "with published figures, pack it with --regions from `extract --boxes`.",
        dataset,
    )


@functools.lru_cache(maxsize=2)
def training_triplets(dataset: Dataset, card: Card) -> set[graphs.Triplet] | None:
    """What zR@K leaves out. mR@K averages over their predicates."""
    if "train" not in dataset.splits:
        return None
    known = (card.in_own_names(scene.annotated) for scene in dataset.split("train").annotations())
    return {name for graph in known if graph.labels for name in graphs.triplets(graph)}


def _linked_captions(scene: Scene) -> list[tuple[str, Sequence[Phrase]]]:
    """Those with phrases that name true boxes, and those phrases. Boxes with scores are a detector's."""
    if (scores := scene.annotated.scores) is not None and (scores < 1).any():
        return []
    with_boxes = ([phrase for phrase in phrases if phrase.boxes] for phrases in scene.phrases or ())
    return [pair for pair in zip(scene.captions, with_boxes, strict=False) if pair[1]]


class Evaluation:
    """Scores one model. With `keep`, `predictions` fills up: by "captions" or task, then by image."""

    def __init__(
        self,
        predictor: Predictor,
        decoding: Decoding | None = None,
        batch_size: int | None = None,
        keep: bool = False,
    ) -> None:
        self.predictor, self._decoding, self._keep = predictor, decoding or Decoding(), keep
        self._images_a_device = -(-(batch_size or BATCH_SIZE) // predictor.placement.size)
        self._watch = InputWatch(predictor.cards)
        self.predictions: dict[str, dict[int, dict[str, Any]]] = {}

    def everything(self, split: Split, task: str | None = None, java: bool = False) -> dict[str, float]:
        """Caption scores if they apply, and the recalls of `task`: by default, of all that apply."""
        card = self.predictor.card
        if task and (problem := obstacle(task, card, split)):
            raise UserError(problem)
        if not (split.region_counts.any() or split.true_region_counts.any()):
            raise UserError(
                f"The split {split.name!r} of {split.dataset.path} has no boxes. Pack it with --regions."
            )
        scores = {}
        if "captions" in card.outputs and split.caption_counts.any():
            scores = self.captions(split, java, with_chair=True) | self.grounding(split)
        scores |= self.graphs(split, [task] if task else TASKS)
        if not scores:
            raise UserError(
                f"The split {split.name!r} of {split.dataset.path} has nothing to score a model of "
                f"{' and '.join(card.outputs)} against. Use `reformer-jax predict` for results without scores."
            )
        self._watch.report()
        return scores

    def captions(self, split: Split, java: bool = False, with_chair: bool = False) -> dict[str, float]:
        images = np.flatnonzero(split.caption_counts)
        wanted = {"phrases"}.intersection(self.predictor.card.outputs if self._keep else ())
        question = question_of(self.predictor, self._decoding, ["captions", *wanted])

        def outcome(found: Scene, true: Scene) -> tuple[Any, ...]:
            return found.caption, true.captions, object_labels(true.annotated)

        rows = self._described("captions", question, split, images, outcome)
        candidates, references, labels = (list(column) for column in zip(*rows, strict=True))

        def score() -> dict[str, float]:
            sheet = score_captions(candidates, references, java)
            if with_chair and (invented := find_hallucinations(candidates, references, labels)):
                sheet |= invented.scores
            return self._kept_with("captions", sheet) | {"bad_endings": bad_ending_rate(candidates)}

        return hosts.on_leader(score)

    def grounding(self, split: Split) -> dict[str, float]:
        """On each image's own boxes, with the best that they allow, and on its true boxes with labels hidden."""
        card = self.predictor.card
        lengths = np.zeros(len(split), int)
        for image, scene in enumerate(split.annotations() if "phrases" in card.outputs else ()):
            lengths[image] = sum(len(card.caption_ids(caption)) + 1 for caption, _ in _linked_captions(scene))
        if not len(images := np.flatnonzero(lengths)):
            return {}
        tokens = round_up(lengths.max(), 32)
        scores = score_grounding(*self._grounded("grounding", split, images, tokens))
        if card.config.use_features and split[int(images[0])].annotated.features is not None:
            predicted, true, _ = self._grounded("sgcls", split, images, tokens)
            scores["labels_hidden"] = score_grounding(predicted, true)["accuracy"]
        return {f"grounding/{name}": value for name, value in scores.items()}

    def graphs(self, split: Split, tasks: Iterable[str] = TASKS) -> dict[str, float]:
        """The recalls of those of `tasks` that the model and the split allow."""
        possible = (task for task in tasks if not obstacle(task, self.predictor.card, split))
        return {name: value for task in possible for name, value in self._recalls(split, task).items()}

    def write(self, path: Path, finished: Callable[[Scene], Scene]) -> None:
        """Captions share `path` with the first task's graphs. Each further task has a file beside it."""
        by_task = {task: lines for task, lines in self.predictions.items() if task in TASKS}
        by_file = {_beside(path, task) if n else path: by_task[task] for n, task in enumerate(by_task)}
        first = by_file.setdefault(path, {})
        for image, line in self.predictions.get("captions", {}).items():
            graph = first.get(image, {})
            first[image] = (graph or line) | {key: line.get(key) for key in ("caption", "candidates")}
            if first[image]["boxes"] == line["boxes"]:
                first[image]["caption_phrases"] = line.get("caption_phrases")
            first[image]["metrics"] = line["metrics"] | graph.get("metrics", {})
        for file, lines in by_file.items():
            write_scenes(file, (finished(Scene(**lines[image])) for image in sorted(lines)))
            _logger.info("Wrote %s", file)

    def _recalls(self, split: Split, task: str) -> dict[str, float]:
        card = self.predictor.card
        if task == "predcls" and card.config.use_features and not _has_true_features(split):
            _note_lack_of_features(str(split.dataset.path))
        seen = training_triplets(split.dataset, card)
        # A model of several data sets is asked only for the predicates that this one has.
        known = [predicate for _, predicate, _ in seen or ()]
        left_out = set(card.predicate_ids(card.predicates)) - set(card.predicate_ids(known)) if known else ()
        hits = self._described(
            task,
            question_of(self._predictor_of(task), self._decoding, ["relations"], left_out),
            split,
            np.flatnonzero(split.has_graph & (split.has_truth if task == "sgdet" else True)),
            lambda found, true: graphs.image_hits(found, card.in_own_names(true), seen),
        )
        return self._kept_with(task, graphs.score_hits(hits, known), prefix=f"{task}/")

    def _kept_with(self, name: str, sheet: ScoreSheet, prefix: str = "") -> dict[str, float]:
        """The overall scores. Each prediction that is kept gets its own."""
        for place, line in enumerate(self.predictions[name].values()):
            line["metrics"] = {prefix + metric: value for metric, value in sheet.of_image(place).items()}
        return {prefix + metric: value for metric, value in sheet.corpus.items()}

    def _predictor_of(self, task: str) -> Predictor:
        return self.predictor.for_true_boxes if task in _ON_TRUE_BOXES else self.predictor

    def _described(
        self,
        task: str,
        question: Describe,
        split: Split,
        images: _Images,
        outcome: Callable[[Scene, Scene], Any],
    ) -> list[Any]:
        """`outcome(prediction, truth)` for each image."""

        def start(shown: list[Scene], truths: list[Scene], shape: Shape) -> Iterator[Any]:
            predicted = start_batch(self._predictor_of(task), question, shown, shape, several_a_pair=True)
            return (
                (outcome(found, true), scene_to_json(found) | {"id": true.id} if self._keep else None)
                for found, true in zip(predicted, truths, strict=True)
            )

        rows = self._run(task, split, images, start)
        self.predictions[task] = {
            image: line for image, (_, line) in zip(images.tolist(), rows, strict=True) if line
        }
        return [result for result, _ in rows]

    def _grounded(self, task: str, split: Split, images: _Images, tokens: int) -> list[list[Any]]:
        """For each true phrase: the boxes that its last word is linked to, its true boxes, and all on offer."""
        predictor = self._predictor_of(task)
        card = predictor.card

        def phrases(shown: Scene, true: Scene, answer: Any) -> list[Any]:
            rows, first_slot, offered = [], 0, shown.boxes[~is_view(shown)].tolist()
            for caption, linked in _linked_captions(true):
                starts = [word.start for word in card.caption_words(caption)]
                for begin, end, meant in linked:
                    of_last_word = answer.boxes[first_slot + bisect_left(starts, end)]
                    found = linked_boxes(shown, card, caption[begin:end], of_last_word)
                    rows.append(
                        (shown.boxes[[*found]].tolist(), true.annotated.boxes[[*meant]].tolist(), offered)
                    )
                first_slot += len(starts) + 1
            return rows

        def start(shown: list[Scene], truths: list[Scene], shape: Shape) -> Iterator[Any]:
            ids = [[card.caption_ids(caption) for caption, _ in _linked_captions(true)] for true in truths]
            packed = PackedCaptions.of(ids + [[]] * (shape[0] - len(ids)), tokens)
            return map(phrases, shown, truths, predictor.answers(links, shown, shape, packed))

        rows = self._run(task, split, images, start, tokens / _USUAL_TOKENS)
        return [list(column) for column in zip(*itertools.chain(*rows), strict=True)]

    def _run(
        self, task: str, split: Split, images: _Images, start: Callable[..., Iterator[Any]], length: float = 1
    ) -> list[Any]:
        """What `start(shown, truths, shape)` gives for each image, from all hosts, in the split's order."""
        card, placement = self.predictor.card, self.predictor.placement
        if task in _ON_TRUE_BOXES:
            width = split.true_region_counts[images].max()
            check_true_boxes(card, f"An image of the split {split.name!r} of {split.dataset.path}", width)
        else:
            width = min(split.region_counts[images].max(), card.max_regions)
        # Memory grows with the square of the regions, and of the captions' `length` against the usual.
        images_a_device = math.ceil(self._images_a_device / max(width / card.max_regions, length, 1) ** 2)
        size = placement.size * self._decoding.images_at_once(images_a_device, card.beam_size)
        shape = len(placement.local_rows(size)), round_up(width, 4)

        def started() -> Iterator[Iterator[tuple[int, Any]]]:
            for indices, truths in local_batches(split, images, size, placement, "scoring"):
                shown = [card.in_own_names(TASKS[task](true)) for true in truths] if task in TASKS else truths
                self._watch.check(shown, are_cut=task not in _ON_TRUE_BOXES)
                yield zip(indices, start(shown, truths, shape), strict=True)

        local = [row for batch in ahead.one_behind(started()) for row in batch]
        return [
            result for _, result in sorted(itertools.chain(*hosts.gather(local)), key=operator.itemgetter(0))
        ]
