"""The first stage: the encoder and the relation head learn true graphs."""

import functools
from statistics import fmean
from typing import Any

from flax import nnx

from reformer_jax.data.batches import GraphBatches
from reformer_jax.data.feature_table import FeatureTable
from reformer_jax.data.order import Order
from reformer_jax.inference.evaluation import Evaluation
from reformer_jax.inference.folder import Trained
from reformer_jax.model.network import Network, Weights
from reformer_jax.training.planning import cards as growth
from reformer_jax.training.stages import Batches, Scores, Stage, losses


class Relations(Stage):
    """Minimises L_r, and keeps the weights with the best mean of R@20, R@50 and R@100."""

    name, role, teaches = "relations", "graphs", "relations"

    @property
    def is_possible(self) -> bool:
        return super().is_possible and self.card.config.relation_head

    def grow(self, before: Stage | None) -> None:
        card = growth.with_inputs(self.card, self.source, self.config, self.glove, self.sources)
        self.card = growth.with_graphs(card, self.source, self.config)

    @functools.cached_property
    def _graphs(self) -> GraphBatches:
        return self._graph_batches(self.source, self.settings.batch_size, self.config.data.buckets)

    @property
    def order(self) -> Order:
        return self._graphs.order

    def batches(self, step: int) -> Batches:
        return Batches(graphs=self._graphs(step, self.placement.local_rows(self.settings.batch_size)))

    @property
    def tables(self) -> tuple[FeatureTable | None, FeatureTable | None]:
        return None, self._graphs.table

    def loss(self, network: Network, batches: Batches, constants: Any, rngs: nnx.Rngs) -> losses.Terms:
        batch = batches.graphs
        assert batch is not None
        encoded = network.encoder(batch.regions, rngs)
        return losses.graph_terms(network, encoded, batch, weight=1.0) | self._users_loss(
            network, encoded, batch
        )

    @property
    def frozen(self) -> tuple[str, ...]:
        return ("decoder.",)

    def validate(self, weights: Weights) -> tuple[float | None, Scores]:
        scores = self._graph_scores(Evaluation(self.model(Trained(self.card, weights))))
        recalls = [value for name, value in scores.items() if "/R@" in name]
        return fmean(recalls) if recalls else None, scores
