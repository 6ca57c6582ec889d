"""A run's data sets, opened and checked."""

import dataclasses
import logging

from reformer_jax.card import Card
from reformer_jax.config import DataConfig
from reformer_jax.data.corpus import Corpus
from reformer_jax.data.demo import demo_folders
from reformer_jax.data.records import Dataset, Split
from reformer_jax.errors import UserError
from reformer_jax.inference.fitness import knows_features

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Source:
    """One data set in one role, "graphs" or "captions"."""

    role: str
    dataset: Dataset
    train: Split
    corpus: Corpus

    @classmethod
    def open(cls, role: str, folder: str) -> "Source":
        try:
            dataset = Dataset(folder)
            train = dataset.split("train")
        except UserError as error:
            raise UserError(f"data.{role}: {error}") from None
        source = cls(role, dataset, train, Corpus.of(train))
        if not (source.corpus.predicates if role == "graphs" else source.corpus.words):
            lacking = "relations" if role == "graphs" else "captions"
            raise UserError(
                f"data.{role}: the train split of {folder} has no {lacking}. Pack it with --{role}."
            )
        return source

    @property
    def has_features(self) -> bool:
        return self.dataset.feature_dim > 0 and bool(self.train.has_features.any())

    @property
    def has_labels(self) -> bool:
        return bool(self.corpus.labels) and bool(self.train.has_labels.any())

    def seen_by(self, card: Card) -> "Source":
        """Without its features, if a later stage has trained the model on another extractor's."""
        if not self.has_features or knows_features(
            card, self.dataset.feature_dim, self.dataset.feature_source
        ):
            return self
        dataset = self.dataset.without_features()
        return dataclasses.replace(self, dataset=dataset, train=dataset.split("train"))

    def held_out(self, name: str) -> Split | None:
        """The split of that name, if it is there and has this role's annotations."""
        if name not in self.dataset.splits:
            return None
        split = self.dataset.split(name)
        return split if (split.has_graph if self.role == "graphs" else split.caption_counts).any() else None


def open_sources(data: DataConfig) -> dict[str, Source]:
    """By role. With no data named, the demo's generated scenes."""
    folders = {role: folder for role in ("graphs", "captions") if (folder := getattr(data, role))}
    if not folders:
        if not data.generated:
            raise UserError(
                "This preset needs data. Add --config.data.captions=FOLDER, --config.data.graphs=FOLDER or "
                "both; docs/data.md shows how to pack them. The demo preset runs without."
            )
        folders = dict(zip(("graphs", "captions"), map(str, demo_folders()), strict=True))
    return {role: Source.open(role, folder) for role, folder in folders.items()}
