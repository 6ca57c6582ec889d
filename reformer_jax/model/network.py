"""The whole network, and its weights as one flat dictionary."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from reformer_jax.config import chosen
from reformer_jax.errors import UserError
from reformer_jax.model import speedups
from reformer_jax.model.card import Card
from reformer_jax.model.decoder import Decoder
from reformer_jax.model.encoder import Encoder
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.links import LinkHead
from reformer_jax.model.randomness import random_key
from reformer_jax.model.relations import RelationHead

# Keyed by paths such as "encoder.layers.0.attention.output.kernel". A flat dictionary is the cheapest
# thing to pass to a compiled step, and is what a safetensors file holds.
Weights = dict[str, Any]


class Network(nnx.Module):
    """One encoder, read by a caption decoder and, if the card has them, the heads for relations and links."""

    def __init__(self, card: Card, rngs: nnx.Rngs) -> None:
        self.encoder = chosen(card.config.encoder, Encoder)(card, rngs)
        self.decoder = Decoder(card, rngs)
        if card.config.relation_head:
            self.relation_head = chosen(card.config.relations, RelationHead)(card, rngs)
        if "phrases" in card.outputs:
            self.link_head = LinkHead(card.config, rngs)

    def __call__(
        self, regions: Regions, captions: PackedCaptions, rngs: nnx.Rngs | None = None
    ) -> Float[Array, "batch tokens words"]:
        """The logits of each of `captions.targets`. With `rngs` there is dropout."""
        return self.decoder(self.decoder.memory(self.encoder(regions, rngs)), captions, rngs).logits

    def weights(self) -> Weights:
        """Its arrays, under their names in a model folder."""
        return _flat(nnx.state(self))

    @staticmethod
    def shapes(card: Card) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in _flat(_skeleton(card)[1]).items()}

    @staticmethod
    def fits(card: Card, weights: Mapping[str, Any]) -> bool:
        """Whether these are exactly the card's weights, by name and shape."""
        shapes = Network.shapes(card)
        return weights.keys() == shapes.keys() and all(
            weights[name].shape == shapes[name].shape for name in shapes
        )

    @staticmethod
    def bind(
        card: Card, weights: Mapping[str, Any], dtype: DTypeLike = "float32", platform: str | None = None
    ) -> "Network":
        """The network with these weights, which costs nothing inside a compiled function.

        Matmuls take `dtype` inputs. Naming a `platform` swaps in its `speedups`, which rule out `jax.jvp`.
        """
        graph, state = _skeleton(card)
        dtype = jnp.dtype(dtype)

        def fill(path: tuple, variable: nnx.Variable) -> nnx.Variable:
            # Cast here, so that no decoding step casts again, and so that a kernel which is used twice sends
            # one gradient between devices. Box attention stays in float32.
            is_cast = str(path[-1]).endswith("kernel") and "box_weights" not in path
            return variable.replace(jnp.asarray(weights[_name(path)], dtype if is_cast else None))

        network = nnx.merge(graph, nnx.map_state(fill, state))
        # An accelerator rounds float32 matmuls unless told not to.
        precision = lax.Precision.HIGHEST if dtype == jnp.float32 else None
        network.set_attributes(nnx.Any(nnx.Linear, Decoder), dtype=dtype, precision=precision)
        if platform == "cpu":
            speedups.tune_for_cpu(network, card.config)
        return network


@functools.lru_cache(maxsize=32)
def _skeleton(card: Card) -> tuple[nnx.GraphDef, nnx.State]:
    def build() -> tuple[nnx.GraphDef, nnx.State]:
        network = Network(card, nnx.Rngs(random_key(0)))
        for path, _ in nnx.to_flat_state(nnx.state(network, nnx.Not(nnx.Param))):
            raise UserError(
                f"{_name(path)} is state, but no nnx.Param, and a model holds only those. Make it one, compute it "
                "in __call__, or for random numbers use the rngs of the call."
            )
        return nnx.split(network)

    return jax.eval_shape(build)


def _name(path: tuple) -> str:
    return ".".join(map(str, path))


def _flat(state: nnx.State) -> Weights:
    # As a pytree, which is the one way to a variable's shape-only value that every Flax has.
    return {_name(path): jax.tree.leaves(variable)[0] for path, variable in nnx.to_flat_state(state)}
