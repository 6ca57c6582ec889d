"""What each stage minimises. Stages differ in this, never in their loop."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, UInt32

from reformer_jax.data.batches import Batch
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import NO_LABEL
from reformer_jax.model.network import Network
from reformer_jax.model.noise import NO_NOISE, Noise
from reformer_jax.training import losses
from reformer_jax.training.ngrams import NgramTable
from reformer_jax.training.self_critical import SelfCritical

Metrics = dict[str, Float[Array, ""]]


class Batches(NamedTuple):
    """What a step trains on: captioned images, images with true graphs, or both."""

    captions: Batch | None = None
    graphs: Batch | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """L = L_c + relation_weight * L_r (ReFormer eq. 12), from whichever targets the batches hold.

    `self_critical` replaces L_c in the last stage.
    """

    relation_weight: float
    label_smoothing: float = 0.0
    self_critical: SelfCritical | None = None

    def counts(self, batches: Batches) -> Metrics:
        """Each metric's divisor. It covers the global batch, so devices and microbatches simply add up."""
        counts = {}
        if (batch := batches.captions) is not None:
            if batch.captions is not None:
                counts["caption_loss"] = batch.captions.mask.sum()
            if batch.references is not None and self.self_critical:
                samples = len(batch.references) * self.self_critical.samples
                counts |= dict.fromkeys(("reward", "baseline", "advantage", "length"), jnp.asarray(samples))
                # Per token, like L_c, but by the references' mean length, which is known before sampling.
                is_token = batch.references >= 0
                counts["scst_loss"] = samples * is_token.sum() / jnp.maximum(is_token[..., 0].sum(), 1)
            if batch.pairs is not None:
                counts["inferred_relation_loss"] = batch.pairs.weights.sum(dtype=jnp.float32)
        if (batch := batches.graphs) is not None and batch.pairs is not None:
            counts["relation_loss"] = jnp.sum(batch.pairs.weights)
            if batch.labels is not None:
                counts["label_loss"] = (batch.labels != NO_LABEL).sum()
        return {name: jnp.maximum(count, 1).astype(jnp.float32) for name, count in counts.items()}

    def __call__(
        self,
        network: Network,
        batches: Batches,
        counts: Metrics,
        table: NgramTable | None,
        noise: Noise,
        image_seeds: UInt32[Array, " batch"] | None,
    ) -> tuple[Float[Array, ""], Metrics]:
        sums: Metrics = {}
        if (batch := batches.captions) is not None:
            is_noisy = self.self_critical is None or self.self_critical.encoder_dropout
            encoded = network.encoder(batch.regions, noise if is_noisy else NO_NOISE)
            memory = network.decoder.memory(encoded)
            if self.self_critical:
                assert batch.references is not None and table is not None and image_seeds is not None
                loss, sums = self.self_critical(network.decoder, memory, batch.references, table, image_seeds)
                sums["scst_loss"] = loss
            elif batch.captions is not None:
                logits = network.decoder(memory, batch.captions, noise).logits
                sums["caption_loss"] = losses.caption_loss(logits, batch.captions, self.label_smoothing)
            sums |= {
                f"inferred_{name}": value for name, value in _graph_losses(network, encoded, batch).items()
            }
        if (batch := batches.graphs) is not None:
            sums |= _graph_losses(network, network.encoder(batch.regions, noise), batch)

        metrics = {name: value / counts[name] for name, value in sums.items()}
        weights = {"caption_loss": 1.0, "scst_loss": 1.0}
        weights |= dict.fromkeys(
            ("relation_loss", "inferred_relation_loss", "label_loss"), self.relation_weight
        )
        loss = sum(
            (weight * metrics[name] for name, weight in weights.items() if name in metrics), jnp.float32(0)
        )
        return loss, {"loss": loss, **metrics}


def _graph_losses(network: Network, encoded: Encoded, batch: Batch) -> Metrics:
    sums = {}
    if batch.pairs is not None:
        logits = network.relation_head(encoded, jnp.asarray(batch.pairs.pairs))
        if batch.unannotated is not None:
            logits = losses.as_annotated(logits, batch.unannotated)
        sums["relation_loss"] = losses.relation_loss(logits, batch.pairs)
    if batch.labels is not None:
        sums["label_loss"] = losses.label_loss(network.relation_head.labels(encoded), batch.labels)
    return sums
