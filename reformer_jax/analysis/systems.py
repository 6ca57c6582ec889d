"""The scores of one system's results, with what the error analysis needs of each image."""

import collections
import functools
import logging
from collections.abc import Collection, Sequence

import numpy as np

from reformer_jax.analysis.pairing import NO_SIZE, some, some_images
from reformer_jax.boxes import object_labels
from reformer_jax.errors import UserError
from reformer_jax.metrics import graphs, significance
from reformer_jax.metrics.captions import bad_ending_rate, score_captions
from reformer_jax.metrics.hallucination import Mention, find_hallucinations
from reformer_jax.scene import Scene, name_key

_logger = logging.getLogger(__name__)

CUTOFF = 50  # The K at which predicates and single relations are judged.
_MANY_UNUSED = 0.05  # A share of the true relations' names.


class System:
    """One set of results. The mappings by image count from 0, and lack the images that they do not apply to."""

    def __init__(self, name: str, predictions: Sequence[Scene], truths: Sequence[Scene]) -> None:
        self.name, self.predictions, self.truths = name, predictions, truths
        self.sheet = significance.ScoreSheet()
        self.captions: dict[int, str] = {}
        self.mentioned: dict[int, list[Mention]] = {}
        self.invented: dict[int, list[Mention]] = {}
        self.graph_pairs: dict[int, tuple[Scene, Scene]] = {}  # Renamed and scaled, as they are compared.
        self.hits: dict[int, graphs.ImageHits] = {}

    def score_captions(self, java: bool, synonyms: Sequence[str] | None, by_character: bool) -> None:
        images = [image for image, truth in enumerate(self.truths) if truth.captions]
        lacking = [self.predictions[image].id for image in images if self.predictions[image].caption is None]
        if len(lacking) == len(images):
            return
        if lacking:
            remedy = 'Give each one a "caption", even if empty.'
            raise UserError(f"{self.name} has no caption for {some_images(lacking)}. {remedy}")
        if bare := [truth.id for truth in self.truths if not truth.captions]:
            _logger.warning("Caption scores leave out %s, for want of reference captions.", some_images(bare))
        self.captions = {image: self.predictions[image].caption or "" for image in images}
        candidates, truths = list(self.captions.values()), [self.truths[image] for image in images]
        references = [truth.captions for truth in truths]
        self._keep(score_captions(candidates, references, java, by_character=by_character), images)
        message = "%s: %d captions, of which %.2f%% end on an article or a preposition."
        _logger.info(message, self.name, len(candidates), bad_ending_rate(candidates))
        if found := find_hallucinations(candidates, references, list(map(object_labels, truths)), synonyms):
            self._keep(found.scores, images)
            self.mentioned = dict(zip(images, found.mentioned, strict=True))
            self.invented = dict(zip(images, found.invented, strict=True))
            _warn_of_weak_labels(truths)

    def score_graphs(
        self, names: graphs.Names, predicates: Sequence[str] | None, seen: Collection[graphs.Triplet] | None
    ) -> None:
        if all(prediction.relations is None for prediction in self.predictions):
            return
        resized = []
        for image, (prediction, truth) in enumerate(zip(self.predictions, self.truths, strict=True)):
            if truth.relations:
                if scaled := _at_size_of(truth, prediction):
                    resized.append(prediction.id)
                self.graph_pairs[image] = names.scene(scaled or prediction), names.scene(truth)
                self.hits[image] = graphs.image_hits(*self.graph_pairs[image], seen)
        if resized:
            message = "%s has %s at another size than the references. Their boxes are scaled to match."
            _logger.warning(message, self.name, some_images(resized))
        for kind in ("labels", "predicates"):
            if problem := self._foreign_names(kind, seen or (), is_renamed=bool(names.table)):
                message = "%s %s. If the model renames %s (data.names), give --names that model or its table."
                _logger.warning(message, self.name, problem, kind)
        self._keep(graphs.score_hits(list(self.hits.values()), predicates), list(self.hits))

    @functools.cached_property
    def taken_for(self) -> dict[int, list[str | None]]:
        """For each true relation, the predicate that it was given."""
        return {image: graphs.taken_for(*pair, CUTOFF) for image, pair in self.graph_pairs.items()}

    def _keep(self, sheet: significance.ScoreSheet, images: Sequence[int]) -> None:
        self.sheet |= sheet
        for metric, values in sheet.per_image.items():
            self.sheet.per_image[metric] = np.full(len(self.truths), np.nan)
            self.sheet.per_image[metric][images] = values

    def _foreign_names(self, kind: str, training: Collection[graphs.Triplet], is_renamed: bool) -> str | None:
        """A recall that is low because of two vocabularies says nothing of the graphs."""
        predictions, truths = ([pair[side] for pair in self.graph_pairs.values()] for side in (0, 1))
        predicted, true = (
            [t for scene in side for t in graphs.triplets(scene)] for side in (predictions, truths)
        )
        places = (0, 2) if kind == "labels" else (1,)
        ours, theirs, trained = (
            collections.Counter(triplet[place] for triplet in side for place in places)
            for side in (predicted, true, training)
        )
        used, known = set(ours), {*theirs, *trained}
        if kind == "labels":
            used |= {name_key(label) for scene in predictions for label in scene.labels or ()}
            known |= {name_key(label) for scene in truths for label in scene.labels or ()}
        foreign = [word for word, _ in ours.most_common() if word not in known]
        unused = [word for word, _ in theirs.most_common() if word not in used]
        share = sum(theirs[word] for word in unused) / max(theirs.total(), 1)
        # Any model leaves rare predicates out. Labels that vanish may have been merged into others.
        many = share > _MANY_UNUSED
        differ = (many or not is_renamed) if foreign else (many and kind == "labels")
        if not (ours and unused and differ):
            return None
        if share == 1:
            example = f"{min(ours)!r} against {unused[0]!r}"
            return f"shares no {kind} with the references ({example}), so nothing can be hit"
        problem = f"never uses {share:.0%} of the references' {kind} by count ({some(unused)})"
        return f"{problem}, and has some that they lack ({some(foreign)})" if foreign else problem


def _warn_of_weak_labels(truths: Sequence[Scene]) -> None:
    if unlabelled := [truth.id for truth in truths if truth.labels is None]:
        _logger.warning("CHAIR leaves out %s, for want of labels.", some_images(unlabelled))
    if any(truth.scores is not None and (truth.scores < 1).any() for truth in truths):
        _logger.warning(
            "The references' labels are a detector's, so CHAIR takes its word for what an image holds. "
            "For figures that compare with published ones, give true labels."
        )


def _at_size_of(truth: Scene, prediction: Scene) -> Scene | None:
    """None if it needs no scaling. Boxes that do not fit their own image say nothing of its scale."""
    ours, theirs = (prediction.width, prediction.height), (truth.width, truth.height)
    is_unknown = NO_SIZE in (ours, theirs) or prediction.boxes_stray or truth.boxes_stray
    if is_unknown or np.allclose(ours, theirs, 0.02):
        return None
    scale = np.tile(np.divide(theirs, ours), 2)
    return prediction.replace(boxes=prediction.boxes * scale, width=truth.width, height=truth.height)
