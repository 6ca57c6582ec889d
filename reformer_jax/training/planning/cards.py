"""How a model's card grows with each stage's data. Names are only ever added, so old ones keep their ids."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from reformer_jax.config import Config, ModelConfig, code_in
from reformer_jax.errors import UserError
from reformer_jax.formats.names import read_names
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import UNKNOWN_LABEL
from reformer_jax.scene import name_key
from reformer_jax.training.planning.first_weights import Vectors, name_vector
from reformer_jax.training.planning.sources import Sources, TrainingData

_logger = logging.getLogger(__name__)
Vocabularies = Mapping[str, Sequence[str]]  # Words, labels and predicates.
_LONGEST_CAPTION = 256  # Words. Self-critical training takes memory by the square of it.


def first_card(config: Config, start: Card | None, sources: Sources) -> Card:
    """That of `init_from`, whose architecture stays, or else one without inputs, which the data will add."""
    wanted = config.model
    card = start or Card(ModelConfig(**vars(wanted))).replace(use_features=False, use_labels=False)
    return card.replace(
        **{name: getattr(wanted, name) for name in ("dropout", "input_dropout", "feature_dropout")},
        **code_in(wanted),
        max_words=max(card.config.max_words, wanted.max_words or _words_needed(sources.get("captions"))),
        repeatable_words=wanted.repeatable_words or card.config.repeatable_words,
        max_regions=config.data.max_regions,
        beam_size=config.beam_size,
        min_confidence=config.min_confidence or card.min_confidence,
        names=read_names(config.data.names) if config.data.names else card.names,
    )


def _words_needed(captions: TrainingData | None) -> int:
    longest = int(np.diff(captions.corpus.caption_starts).max()) if captions else 0
    if captions and longest > _LONGEST_CAPTION:
        last = np.diff(captions.corpus.caption_starts).argmax()
        image = captions.train[captions.corpus.image_starts.searchsorted(last, side="right") - 1]
        raise UserError(
            f"data.captions: image {image.id!r} has a caption of {longest} words. Set "
            f"--config.model.max_words={longest} to learn it whole, or a smaller number to cut captions there."
        )
    return max(longest, ModelConfig().max_words)


def for_relations(card: Card, config: Config, sources: Sources, glove: Vectors) -> Card:
    card = _with_inputs(card, sources["graphs"], config, glove, sources)
    return _with_graphs(card, sources["graphs"], config)


def for_captions(
    card: Card, config: Config, sources: Sources, glove: Vectors, infers_labels: bool, sees_graphs: bool
) -> Card:
    captions, least = sources["captions"], config.data.min_word_count
    if config.freeze_encoder and not card.outputs:
        raise UserError(
            "freeze_encoder would freeze an untrained encoder. Run the relations stage first, or set init_from."
        )
    if infers_labels and not config.inferred_labels.force:
        _check_teacher(card, captions)
    had, card = card, _with_inputs(card, captions, config, glove, sources)
    if config.freeze_encoder and had.config.use_labels:  # A new label would stay random, and spoil the graph.
        card = card.replace(labels=had.labels)
    if sees_graphs:
        card = _with_graphs(card, sources["graphs"], config)
    words = _extended(card.words, captions.corpus.frequent_words(least))
    if not words:
        raise UserError(
            f"No word of {captions.dataset.path} occurs data.min_word_count = {least} times. "
            "Use --config.data.min_word_count=1."
        )
    return card.replace(words=words, outputs=_extended(card.outputs, ["captions"]))


def with_stored_names(card: Card, stage: str, stored: Vocabularies) -> Card:
    """Those that the stage began with, so that a release which splits words differently moves no trained id."""
    kept = card.replace(**{kind: tuple(names) for kind, names in stored.items()})
    if kept != card:
        _logger.warning("%s began with another vocabulary than the data now gives, and keeps it.", stage)
    frequencies = dict(zip(card.predicates, card.predicate_frequencies, strict=False))
    return kept.replace(
        predicate_frequencies=tuple(frequencies.get(name, 0.0) for name in kept.predicates if frequencies)
    )


def _check_teacher(teacher: Card, source: TrainingData) -> None:
    """Refuses a model whose relation labels for this data would be guesses."""
    remedy = "--config.inferred_labels.force=True infers labels anyway"
    try:
        source.check_features(teacher, "give the graph data these")
    except UserError as error:
        raise UserError(f"Relation labels cannot be inferred across extractors. {error} {remedy}.") from None
    features = teacher.config.use_features and source.has_features
    shared = set(teacher.label_ids(source.corpus.labels)) - {UNKNOWN_LABEL}
    if not features and not (teacher.config.use_labels and source.has_labels and shared):
        raise UserError(
            f"The graph data and {source.dataset.path} have only boxes in common, so inferred relation labels "
            f"would be guesses. Pack both with labels, or both with one extractor's features. {remedy}; "
            "--config.relation_weight=0 does without."
        )


def _with_inputs(card: Card, source: TrainingData, config: Config, glove: Vectors, sources: Sources) -> Card:
    """Adds the inputs that the config wants and this data has."""
    wanted, dataset, had = config.model, source.dataset, card.config
    if source.has_features and (wanted.use_features or had.use_features):
        if not config.inferred_labels.force:
            source.check_features(card, "train on these")
        elif had.use_features and not card.reads(dataset.feature_dim, dataset.feature_source):
            _logger.warning("The extractor has changed, so what the model learned of features is lost.")
        if config.freeze_encoder and not had.use_features and source.role == "captions":
            _logger.warning("The frozen encoder was trained without features, so the captions' go unused.")
        card = card.replace(
            use_features=True, feature_dim=dataset.feature_dim, feature_source=dataset.feature_source
        )
    stand_in = wanted.use_features and (not source.has_features or source.mixes_inputs)
    if stand_in and not source.has_labels and not had.use_boxes:
        raise UserError(
            f"data.{source.role}: {dataset.path} has neither features nor labels. Pack it with --regions."
        )
    if source.has_labels and (wanted.use_labels or had.use_labels or stand_in):
        if stand_in:
            extent = " in some sets" if source.mixes_inputs else ""
            _logger.info("data.%s has no features%s: labels stand in for them.", source.role, extent)
        # GloVe lets the first stage know the later stages' labels without seeing them.
        every = (name for each in sources.values() for name in each.corpus.labels)
        by_glove = [name for name in every if name_vector(name, glove) is not None]
        labels = _with_names(card, "label", [*source.corpus.labels, *by_glove])
        card = card.replace(use_labels=True, labels=labels)
    return card


def _with_graphs(card: Card, graphs: TrainingData, config: Config) -> Card:
    trains_unlabelled = config.data.hide_labels or not (card.config.use_labels and graphs.has_labels)
    has_features = card.config.use_features and graphs.has_features
    names_boxes = has_features and graphs.corpus.labels and trains_unlabelled
    card = card.replace(
        labels=_with_names(card, "label", graphs.corpus.labels),
        predicates=_with_names(card, "predicate", graphs.corpus.predicates),
        outputs=_extended(card.outputs, ["relations", "labels"] if names_boxes else ["relations"]),
    )
    return card.replace(predicate_frequencies=graphs.predicate_frequencies(card))


def _with_names(card: Card, kind: str, names: Iterable[str]) -> tuple[str, ...]:
    """Adds each name that is not there under some spelling."""
    old = getattr(card, f"{kind}s")
    spellings = {name_key(name): name for name in old}
    renamed = [card.renamed(kind, name) for name in names]
    return _extended(old, [spellings.setdefault(name_key(name), name) for name in renamed])


def _extended(old: tuple[str, ...], new: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*old, *new)))
