"""The scores of one system's results, with what the error analysis needs of each image."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from reformer_jax.analysis.names import Names
from reformer_jax.analysis.pairing import NO_SIZE, some_images
from reformer_jax.boxes import object_labels
from reformer_jax.errors import UserError
from reformer_jax.metrics import graphs, significance
from reformer_jax.metrics.captions import bad_ending_rate, score_captions
from reformer_jax.metrics.hallucination import Mention, find_hallucinations
from reformer_jax.metrics.wording import Wording
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)

CUTOFF = 50  # The K at which predicates and single relations are judged.


@dataclasses.dataclass(frozen=True)
class System:
    """One set of results. The mappings by image count from 0, and lack the images that they do not apply to."""

    name: str
    predictions: Sequence[Scene]
    truths: Sequence[Scene]
    overall: dict[str, float] = dataclasses.field(default_factory=dict)
    per_image: dict[str, Float[np.ndarray, " images"]] = dataclasses.field(default_factory=dict)
    captions: dict[int, str] = dataclasses.field(default_factory=dict)
    caption_tallies: dict[str, significance.Tally] = dataclasses.field(default_factory=dict)
    mentioned: dict[int, list[Mention]] = dataclasses.field(default_factory=dict)
    invented: dict[int, list[Mention]] = dataclasses.field(default_factory=dict)
    # As they are compared.
    graph_pairs: dict[int, tuple[Scene, Scene]] = dataclasses.field(default_factory=dict)
    hits: dict[int, graphs.ImageHits] = dataclasses.field(default_factory=dict)
    predicates: Sequence[str] | None = None

    def interval_above(self, other: "System", metric: str) -> tuple[float, float]:
        """The paired 95% confidence interval of its score minus the other's."""
        return significance.interval(self.resamples[metric] - other.resamples[metric])

    def score_captions(self, java: bool, synonyms: Sequence[str] | None = None) -> None:
        images = [image for image, truth in enumerate(self.truths) if truth.captions]
        lacking = [self.predictions[image].id for image in images if self.predictions[image].caption is None]
        if len(lacking) == len(images):
            return
        if lacking:
            raise UserError(
                f'{self.name} has no caption for {some_images(lacking)}. Give each one a "caption", even if empty.'
            )
        if unreferenced := [truth.id for truth in self.truths if not truth.captions]:
            _logger.warning(
                "Caption scores leave out %s, for want of reference captions.", some_images(unreferenced)
            )
        self.captions.update({image: self.predictions[image].caption or "" for image in images})
        candidates, truths = list(self.captions.values()), [self.truths[image] for image in images]
        references = [truth.captions for truth in truths]
        self._keep(score_captions(candidates, references, java))
        _logger.info(
            "%s: %d captions, of which %.2f%% end on an article or a preposition.",
            *(self.name, len(candidates), bad_ending_rate(candidates)),
        )
        if found := find_hallucinations(candidates, references, list(map(object_labels, truths)), synonyms):
            self._keep(found.scores)
            self.mentioned.update(zip(images, found.mentioned, strict=True))
            self.invented.update(zip(images, found.invented, strict=True))
            _warn_of_weak_labels(truths)

    def score_graphs(self, names: Names, seen: Collection[graphs.Triplet] | None) -> None:
        if all(prediction.relations is None for prediction in self.predictions):
            return
        pairs = enumerate(zip(self.predictions, self.truths, strict=True))
        annotated = {image: pair for image, pair in pairs if pair[1].relations}
        if resized := [pair[0].id for pair in annotated.values() if _is_resized(*pair)]:
            _logger.warning(
                "%s has %s at another size than the references. Their boxes are scaled to match.",
                *(self.name, some_images(resized)),
            )
        for image, (prediction, truth) in annotated.items():
            self.graph_pairs[image] = names.scene(_at_size_of(truth, prediction)), names.scene(truth)
            self.hits[image] = graphs.image_hits(*self.graph_pairs[image], seen)
        if annotated:
            predictions, truths = zip(*self.graph_pairs.values(), strict=True)
            names.warn_of_foreign(self.name, predictions, truths, seen or ())
        self.overall.update(recalls := graphs.recalls(self.hits.values(), self.predicates))
        # mR@K is a mean over predicates, so an image has no value of its own.
        for metric in (metric for metric in recalls if not metric.startswith("mR")):
            shares = {
                image: graphs.shares(hits, metric).get("all", np.nan) for image, hits in self.hits.items()
            }
            self.per_image[metric] = self._for_all_images(shares)

    @functools.cached_property
    def resamples(self) -> dict[str, Float[np.ndarray, " resamples"]]:
        of_graphs = graphs.score_hits(list(self.hits.values()), self.predicates).tallies if self.hits else {}
        found = significance.resampled(self.caption_tallies) | significance.resampled(of_graphs)
        return {metric: found[metric] for metric in self.overall}

    @functools.cached_property
    def wording(self) -> Wording:
        return Wording.of(list(self.captions.values()))

    @functools.cached_property
    def taken_for(self) -> dict[int, list[str | None]]:
        """For each true relation, the predicate that it was given. Images that R@K leaves out are left out."""
        pairs = self.graph_pairs.items()
        return {image: graphs.taken_for(*pair, CUTOFF) for image, pair in pairs if pair[0].relations}

    def _keep(self, scores: significance.ScoreSheet) -> None:
        self.overall.update(scores.corpus)
        self.caption_tallies.update(scores.tallies)
        for metric, values in scores.per_image.items():
            self.per_image[metric] = self._for_all_images(dict(zip(self.captions, values, strict=True)))

    def _for_all_images(self, values: Mapping[int, float]) -> Float[np.ndarray, " images"]:
        return np.array([values.get(image, np.nan) for image in range(len(self.truths))])


def _warn_of_weak_labels(truths: Sequence[Scene]) -> None:
    if unlabelled := [truth.id for truth in truths if truth.labels is None]:
        _logger.warning("CHAIR leaves out %s, for want of labels.", some_images(unlabelled))
    if any(truth.scores is not None and (truth.scores < 1).any() for truth in truths):
        _logger.warning(
            "The references' labels are a detector's, so CHAIR takes its word for what an image holds. "
            "For figures that compare with published ones, give true labels."
        )


def _is_resized(prediction: Scene, truth: Scene) -> bool:
    """Boxes that do not fit their own image say nothing of its scale."""
    sizes = [(scene.width, scene.height) for scene in (prediction, truth)]
    return not (
        np.allclose(sizes[0], sizes[1], rtol=0.02)
        or prediction.boxes_stray
        or truth.boxes_stray
        or NO_SIZE in sizes
    )


def _at_size_of(truth: Scene, prediction: Scene) -> Scene:
    if not _is_resized(prediction, truth):
        return prediction
    scale = [truth.width / prediction.width, truth.height / prediction.height] * 2
    return prediction.replace(boxes=prediction.boxes * scale, width=truth.width, height=truth.height)
