"""Whether a model can make sense of its input, and what it cannot see of it."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from reformer_jax.boxes import VIEW_LABEL, is_view, object_labels
from reformer_jax.errors import UserError
from reformer_jax.feature_source import WEIGHTS_VARIABLES, extract_command
from reformer_jax.inference.folder import SHIPPED, read_card
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import UNKNOWN_LABEL
from reformer_jax.scene import Scene

_logger = logging.getLogger(__name__)
MOST_TRUE_BOXES = 512  # The memory of a graph grows with their square.


def require_output(card: Card, output: str) -> None:
    if output not in card.outputs:
        data = "data.graphs" if output == "relations" else "data.captions"
        raise UserError(f"This model predicts no {output}. Use one that was trained with {data}.")


def check_features(
    card: Card, where: str, dim: int, source: str | None, otherwise: str = "train on these"
) -> None:
    """Refuses features from another extractor than the model's, which would give fluent nonsense."""
    if card.config.use_features and not card.reads(dim, source):
        command = extract_command(card.feature_source)
        how = f"with `{command}`" if command else "the same way"
        if command and command == extract_command(source):
            variables = " or ".join(WEIGHTS_VARIABLES.values())
            how += f" and the model's own weights, named in {variables}"
        readers = (name for name, folder in SHIPPED.items() if read_card(folder).reads(dim, source))
        hint = next((f" The shipped model `{name}` reads these." for name in readers), "")
        raise UserError(
            f"{where} has {_describe(dim, source)}, but the model was trained on "
            f"{_describe(card.feature_dim, card.feature_source)}. Extract them {how}, or {otherwise}.{hint}"
        )


def check_inputs(card: Card, where: str, has_features: bool, has_labels: bool) -> None:
    """Refuses regions that carry none of the inputs that the model was trained with."""
    used = {"features": card.config.use_features, "labels": card.config.use_labels}
    is_given = (used["features"] and has_features) or (used["labels"] and has_labels)
    if (lack := " or ".join(filter(used.get, used))) and not is_given:
        raise UserError(f"{where} has no {lack}, and the model knows nothing else. Give its boxes {lack}.")


def check_true_boxes(card: Card, where: str, count: int) -> None:
    if count > (limit := max(MOST_TRUE_BOXES, card.max_regions)):
        raise UserError(f"{where} has {count} boxes, and a graph can join {limit}. Remove some of them.")


def shows_nothing(scene: Scene, card: Card) -> bool:
    """Whether a caption would be a guess: there is no box of an object, and no features of the picture."""
    has_features = card.config.use_features and scene.features is not None
    has_no_object = object_labels(scene) == [] or bool(is_view(scene).all())
    return not len(scene.boxes) or (has_no_object and not has_features)


class InputWatch:
    """Checks scenes for each member of a model, and afterwards reports what the model could not see in them."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = cards
        self._unknown: set[str] = set()
        self._cut: set[str | int] = set()
        self._empty: set[str | int] = set()

    def check(self, scenes: Iterable[Scene], are_cut: bool = True) -> None:
        for scene in scenes:
            for card in self._cards:
                self._check(scene, card)
            if are_cut and len(scene.boxes) > self._cards[0].max_regions:
                self._cut.add(scene.id)
            if all(shows_nothing(scene, card) for card in self._cards):
                self._empty.add(scene.id)

    def _check(self, scene: Scene, card: Card) -> None:
        where = f"image {scene.id!r}"
        if not len(scene.boxes):
            return
        check_inputs(card, where, scene.features is not None, scene.labels is not None)
        if scene.features is not None and card.config.use_features:
            check_features(card, where, scene.features.shape[1], scene.feature_source)
            if scene.features.dtype != np.float16 and np.abs(scene.features).max() > np.finfo(np.float16).max:
                raise UserError(f"{where} has features beyond float16's range. Scale them as in training.")
        if scene.labels and card.config.use_labels:
            ids = card.label_ids(scene.labels)
            self._unknown.update(
                name for name, i in zip(scene.labels, ids, strict=True) if i == UNKNOWN_LABEL
            )

    def report(self) -> None:
        self._unknown.discard(VIEW_LABEL)  # The detector's own addition, which no user can mend.
        if self._unknown:
            names = ", ".join(sorted(self._unknown)[:8])
            _logger.warning("The model does not know %d label(s), such as: %s.", len(self._unknown), names)
        if self._empty:
            message = '%d image(s), such as %r, have no "boxes" of objects, and get an empty caption.'
            _logger.warning(message, len(self._empty), min(self._empty, key=str))
        if self._cut:
            _logger.warning(
                "%d image(s), such as %r, have more than the model's %d regions. It saw the most confident, "
                "then the largest. Only a graph of true boxes is made from all.",
                len(self._cut),
                min(self._cut, key=str),
                self._cards[0].max_regions,
            )


def _describe(dim: int, source: str | None) -> str:
    return f"{dim}-number features" + (f" from {source!r}" if source else "")
