"""A relation head that adds a bilinear score of each pair's two regions to ReFormer's logits.

reformer-jax train --config=examples/bilinear_relations.py
reformer-jax predict SCENES --model runs/bilinear_relations-demo --code examples/bilinear_relations.py
"""

import jax
from flax import nnx
from ml_collections import ConfigDict

import reformer_jax
from reformer_jax.model import Card, RelationHead, Role


class BilinearHead(RelationHead):
    rank = 32

    def __init__(self, card: Card, rngs: nnx.Rngs) -> None:
        super().__init__(card, rngs)
        self.as_subject = nnx.Linear(card.config.width, self.rank, rngs=rngs)
        self.as_object = nnx.Linear(card.config.width, self.rank, rngs=rngs)
        # From zero, so that a trained model which is given this class begins as it was.
        self.to_score = nnx.Linear(
            self.rank, card.predicate_count, kernel_init=nnx.initializers.zeros, rngs=rngs
        )

    def logits(self, subjects: Role, objects: Role) -> jax.Array:
        """Training and prediction both come here, with arrays of batch x pairs."""
        product = self.as_subject(subjects.embedded) * self.as_object(objects.embedded)
        return super().logits(subjects, objects) + self.to_score(product)


def get_config(preset: str = "demo") -> ConfigDict:
    config = reformer_jax.load_config(f"joint:{preset}")
    config.model.relations = BilinearHead
    return config
