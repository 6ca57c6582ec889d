"""The papers' equations, on arrays only. The names here are what a variant or a loop of your own builds on."""

from reformer_jax.config import ModelConfig
from reformer_jax.model import geometry
from reformer_jax.model.attention import CrossAttention, KeyValues, Memory, RegionAttention
from reformer_jax.model.card import Card
from reformer_jax.model.encoder import Encoded, Encoder
from reformer_jax.model.inputs import PackedCaptions, Regions
from reformer_jax.model.network import Network
from reformer_jax.model.relations import RelationHead, Role

__all__ = [
    "Card",
    "CrossAttention",
    "Encoded",
    "Encoder",
    "KeyValues",
    "Memory",
    "ModelConfig",
    "Network",
    "PackedCaptions",
    "RegionAttention",
    "Regions",
    "RelationHead",
    "Role",
    "geometry",
]
