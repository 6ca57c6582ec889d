"""The second stage: the whole model learns captions, and keeps its graph."""

from typing import Any, cast

from flax import nnx

from reformer_jax.config import CaptionsConfig
from reformer_jax.data.batches import Batch
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.network import Network
from reformer_jax.training.stages import Batches, Stage, losses


class Captions(Stage):
    """Minimises L_c + relation_weight * L_r (ReFormer eq. 12), and keeps the weights with the best CIDEr-D.

    L_r comes from the labels that the model of the first stage infers for the captioned images, and from a
    share of true graphs.
    """

    teaches = "captions"

    def loss(self, network: Network, batches: Batches, constants: Any, rngs: nnx.Rngs) -> losses.Terms:
        (batch, graphs), weight = batches, self.plan.relation_weight
        assert batch is not None
        encoded, terms = self._caption_terms(network, batch, constants, rngs)
        for name, term in losses.graph_terms(network, encoded, batch, weight).items():
            terms[f"inferred_{name}"] = term
        if graphs is not None:
            terms |= losses.graph_terms(network, network.encoder(graphs.regions, rngs), graphs, weight)
        return terms | self._users_loss(network, encoded, batch)

    def _caption_terms(
        self, network: Network, batch: Batch, constants: Any, rngs: nnx.Rngs
    ) -> tuple[Encoded, losses.Terms]:
        assert batch.captions is not None
        settings = cast(CaptionsConfig, self.plan.settings)
        encoded = network.encoder(batch.regions, rngs)
        logits = network.decoder(network.decoder.memory(encoded), batch.captions, rngs).logits
        total = losses.caption_loss(logits, batch.captions, settings.label_smoothing)
        return encoded, {"caption_loss": losses.Term(total, batch.captions.mask.sum())}

    @property
    def frozen(self) -> list[str]:
        frozen = ["encoder."] if self.plan.freeze_encoder else []
        return frozen if self.plan.keeps_graph else [*frozen, "relation_head."]

    def best_by(self, scores: dict[str, float]) -> float | None:
        return scores.get("CIDEr-D")
