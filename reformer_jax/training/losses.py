"""The terms of the loss, as sums. Objectives divide them by counts over the whole global batch."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from reformer_jax.data.pairs import PairTargets
from reformer_jax.model.inputs import BACKGROUND, NO_LABEL, PackedCaptions


@jax.custom_vjp
def log_probability(
    logits: Float[Array, "*rows classes"], targets: Int[Array, "*rows"]
) -> Float[Array, "*rows"]:
    """Of each target. The logits are the step's largest array, so the gradient is written out as one pass."""
    return _forward(logits, targets)[0]


def _forward(logits: Array, targets: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    normaliser = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1, mode="clip")
    return (chosen - normaliser)[..., 0], (logits, targets, normaliser)


def _backward(saved: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, None]:
    logits, targets, normaliser = saved
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return gradient[..., None] * (is_target - jnp.exp(logits - normaliser)), None


log_probability.defvjp(_forward, _backward)


def caption_loss(
    logits: Float[Array, "batch tokens words"], captions: PackedCaptions, smoothing: float = 0.0
) -> Float[Array, ""]:
    """L_c (ReFormer eq. 10). With smoothing it is the KL divergence from the smoothed target, as in ORT."""
    on_target = log_probability(logits, captions.targets)
    losses = -on_target
    if smoothing:
        elsewhere = smoothing / (logits.shape[-1] - 1)
        entropy = -(1 - smoothing) * np.log(1 - smoothing) - smoothing * np.log(elsewhere)
        on_others = jax.nn.log_softmax(logits).sum(axis=-1) - on_target
        losses = -(1 - smoothing) * on_target - elsewhere * on_others - entropy
    return jnp.where(captions.mask, losses, 0).sum()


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


def label_loss(
    logits: Float[Array, "batch regions labels"], labels: Int[Array, "batch regions"]
) -> Float[Array, ""]:
    return -jnp.where(labels != NO_LABEL, log_probability(logits, labels), 0).sum()
