"""The first stage: the encoder and the relation head learn true graphs."""

from statistics import fmean
from typing import Any

from flax import nnx

from reformer_jax.model.network import Network
from reformer_jax.training.stages import Batches, Stage, losses


class Relations(Stage):
    """Minimises L_r, and keeps the weights with the best mean of R@20, R@50 and R@100."""

    teaches = "relations"

    def loss(self, network: Network, batches: Batches, constants: Any, rngs: nnx.Rngs) -> losses.Terms:
        batch = batches.graphs
        assert batch is not None
        encoded = network.encoder(batch.regions, rngs)
        terms = losses.graph_terms(network, encoded, batch, weight=1.0)
        return terms | self._users_loss(network, encoded, batch)

    @property
    def frozen(self) -> list[str]:
        return ["decoder.", "link_head."]

    def best_by(self, scores: dict[str, float]) -> float | None:
        recalls = [value for name, value in scores.items() if "/R@" in name]
        return fmean(recalls) if recalls else None
