"""The second stage: the whole model learns captions, and keeps its graph."""

from typing import Any, cast

import jax.numpy as jnp
from flax import nnx

from reformer_jax.config import CaptionsConfig
from reformer_jax.data.batches import Batch
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.network import Network
from reformer_jax.training.stages import Batches, Stage, losses


class Captions(Stage):
    """Minimises L_c + relation_weight * L_r (ReFormer eq. 12), and keeps the weights with the best CIDEr-D.

    L_r comes from the labels that the model of the first stage infers for the captioned images, and from a
    share of true graphs. Where phrases are linked to boxes, it also learns those links.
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
        memory, links = network.decoder.memory(encoded), batch.links if self.plan.phrase_weight else None
        if links is not None:
            memory = memory._replace(cue=network.link_head.cue(encoded, jnp.asarray(links.about)))
        decoded = network.decoder(memory, batch.captions, rngs)
        total = losses.caption_loss(decoded.logits, batch.captions, settings.label_smoothing)
        terms = {"caption_loss": losses.Term(total, tokens := batch.captions.mask.sum())}
        if links is not None:
            found = network.link_head(encoded, decoded.states, batch.captions, rngs)
            terms["link_loss"] = losses.Term(losses.link_loss(found, batch), tokens, self.plan.phrase_weight)
        return encoded, terms

    @property
    def frozen(self) -> list[str]:
        is_trained = {
            "encoder.": not self.plan.freeze_encoder,
            "relation_head.": self.plan.keeps_graph,
            "link_head.": self.plan.phrase_weight > 0,
        }
        return [part for part in is_trained if not is_trained[part]]

    def best_by(self, scores: dict[str, float]) -> float | None:
        return scores.get("CIDEr-D", scores.get("ROUGE-L"))  # One image has no CIDEr-D.
