"""The post-processing layer: predicates for pairs of regions, and labels for regions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float, Int

from reformer_jax.model import geometry
from reformer_jax.model.card import Card
from reformer_jax.model.encoder import Encoded
from reformer_jax.model.layers import FeedForward, linear


class Role(NamedTuple):
    """What a region brings to a pair, as its subject or as its object."""

    term: Float[Array, "batch regions double_width"]
    embedded: Float[Array, "batch regions width"]
    boxes: Float[Array, "batch regions 4"]


class RelationHead(nnx.Module):
    """ReFormer eq. 8-9. W_r [head; tail] is A head + B tail, so it runs once a region, not once a pair."""

    def __init__(self, card: Card, rngs: nnx.Rngs) -> None:
        width = card.config.width
        self.head_tail = linear(width, width, rngs, fused=2)
        self.from_head = linear(width, 2 * width, rngs)
        self.from_tail = linear(width, 2 * width, rngs, bias=False)
        self.pair_geometry = card.config.pair_geometry
        if self.pair_geometry:
            self.from_geometry = FeedForward(13, 64, 2 * width, rngs)
        self.to_predicate = linear(2 * width, card.predicate_count, rngs)
        self.to_label = linear(width, card.label_count, rngs)

    def __call__(
        self, encoded: Encoded, pairs: Int[Array, "batch pairs 2"]
    ) -> Float[Array, "batch pairs predicates"]:
        """Logits for the listed (subject, object) pairs."""
        subjects, objects = self._roles(encoded)
        return self.logits(_select(subjects, pairs[..., 0]), _select(objects, pairs[..., 1]))

    def all_pairs(self, encoded: Encoded) -> Float[Array, "batch regions regions predicates"]:
        """Logits for every pair, a subject at a time, which keeps memory linear in the regions."""
        subjects, objects = self._roles(encoded)

        def row(subject: Role) -> Float[Array, "batch regions predicates"]:
            repeated = jax.tree.map(
                lambda one, many: jnp.broadcast_to(one[:, None], many.shape), subject, objects
            )
            return self.logits(repeated, objects)

        return lax.map(row, jax.tree.map(lambda x: x.swapaxes(0, 1), subjects)).swapaxes(0, 1)

    def labels(self, encoded: Encoded) -> Float[Array, "batch regions labels"]:
        """Logits of each region's own label, for SGCls."""
        return self.to_label(encoded.layers[-1]).astype(jnp.float32)

    def _roles(self, encoded: Encoded) -> tuple[Role, Role]:
        head, tail = jnp.split(self.head_tail(encoded.layers[-1]), 2, axis=-1)
        shared = encoded.embedded.astype(head.dtype), encoded.regions.boxes
        return Role(self.from_head(head), *shared), Role(self.from_tail(tail), *shared)

    def logits(self, subjects: Role, objects: Role) -> Float[Array, "batch pairs predicates"]:
        """For subjects and objects that are already paired. A head of your own overrides this."""
        relation = subjects.term + objects.term
        if self.pair_geometry:
            relation += self.from_geometry(geometry.pair_vector(subjects.boxes, objects.boxes))
        relation *= jnp.concatenate([subjects.embedded, objects.embedded], axis=-1)
        return self.to_predicate(relation).astype(jnp.float32)


def _select(role: Role, indices: Int[Array, "batch pairs"]) -> Role:
    """A gather written as a matmul, whose gradient is a matmul too and not a slow scatter."""
    chosen = jax.nn.one_hot(indices, role.boxes.shape[1])
    return jax.tree.map(
        lambda x: jnp.matmul(chosen.astype(x.dtype), x, precision=lax.Precision.HIGHEST), role
    )
