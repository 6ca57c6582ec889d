"""The terms of the loss, as sums with their divisors. A step divides them over the whole global batch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from reformer_jax.data.batches import Batch
from reformer_jax.data.pairs import PairTargets
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.inputs import BACKGROUND, NO_LABEL, PackedCaptions, log_probability
from reformer_jax.model.links import Links
from reformer_jax.model.network import Network


class Term(NamedTuple):
    """`total / divisor` is logged, and counts towards the loss by `weight`. The divisor depends on the batch alone."""

    total: Float[Array, ""]
    divisor: ArrayLike
    weight: float = 1.0


Terms = dict[str, Term]


def graph_terms(network: Network, encoded: Encoded, batch: Batch, weight: float) -> Terms:
    """L_r, and the loss of naming boxes, for whichever of those targets the batch has."""
    terms = {}
    if batch.pairs is not None:
        logits = network.relation_head(encoded, jnp.asarray(batch.pairs.pairs))
        if batch.unannotated is not None:
            logits = as_annotated(logits, batch.unannotated)
        pairs = jnp.sum(batch.pairs.weights, dtype=jnp.float32)
        terms["relation_loss"] = Term(relation_loss(logits, batch.pairs), pairs, weight)
    if batch.labels is not None:
        is_known, logits = batch.labels != NO_LABEL, network.relation_head.labels(encoded)
        total = -log_probability(logits, batch.labels).sum(where=is_known)
        terms["label_loss"] = Term(total, is_known.sum(), weight)
    return terms


def caption_loss(
    logits: Float[Array, "batch tokens words"], captions: PackedCaptions, smoothing: float = 0.0
) -> Float[Array, ""]:
    """L_c (ReFormer eq. 10). With smoothing it is the KL divergence from the smoothed target, as in ORT."""
    on_target = log_probability(logits, captions.targets)
    losses = -on_target
    if smoothing:
        elsewhere = smoothing / (logits.shape[-1] - 1)
        entropy = -(1 - smoothing) * np.log(1 - smoothing) - smoothing * np.log(elsewhere)
        on_others = logits.sum(axis=-1) - logits.shape[-1] * jax.nn.logsumexp(logits, axis=-1) - on_target
        losses = -(1 - smoothing) * on_target - elsewhere * on_others - entropy
    return jnp.where(captions.mask, losses, 0).sum()


def link_loss(links: Links, batch: Batch) -> Float[Array, ""]:
    """Where phrases end, and which regions they name."""
    assert batch.links is not None and batch.captions is not None
    is_end = batch.links.lengths > 0
    # A word outside the known phrases may be in one that nobody linked, so it counts for little.
    trust = jnp.where(batch.captions.positions > 0, jnp.where(is_end, 1, 0.1), 0)
    of_words = -(trust * log_probability(links.lengths, jnp.asarray(batch.links.lengths))).sum()
    of_boxes = optax.sigmoid_binary_cross_entropy(links.boxes, batch.links.boxes)
    return of_words + of_boxes.sum(where=is_end[..., None] & batch.regions.mask[:, None])


def relation_loss(logits: Float[Array, "batch pairs predicates"], targets: PairTargets) -> Float[Array, ""]:
    """L_r (ReFormer eq. 3), for true, hard or soft labels."""
    is_target = targets.predicates[..., None] == jnp.arange(logits.shape[-1])
    weights = jnp.where(is_target, targets.weights[..., None].astype(jnp.float32), 0).sum(axis=-2)
    return -(weights * jax.nn.log_softmax(logits)).sum()


def as_annotated(
    logits: Float[Array, "batch pairs predicates"], unannotated: Bool[Array, "batch predicates"]
) -> Float[Array, "batch pairs predicates"]:
    """Counts as background half the probability of the predicates that an image's data set never looked for.

    With none of it, a set of verbs alone would teach that nobody wears anything. With all of it, those
    predicates would be a second name for background, and "pants hitting with building" would cost nothing.
    """
    logits = jnp.where(unannotated[:, None], logits - np.log(2), logits)
    is_background = jnp.arange(logits.shape[-1]) == BACKGROUND
    background = jax.nn.logsumexp(logits, axis=-1, keepdims=True, where=unannotated[:, None] | is_background)
    return jnp.where(is_background, background, logits)
