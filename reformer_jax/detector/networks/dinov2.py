"""DINOv2 (Oquab et al. 2023) for inference. It describes boxes, and finds none."""

from flax import nnx
from jaxtyping import Array, UInt8

from reformer_jax.detector.networks.layers import LayerNorm, normalized
from reformer_jax.detector.networks.transformer import Block, BlockNames, Settings, VisionTransformer
from reformer_jax.detector.networks.weights import Checkpoint

_NAMES = BlockNames(
    ("norm1", "norm2"),
    ("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    "attention.output.dense",
    ("layer_scale1.lambda1", "layer_scale2.lambda1"),
)


class Dinov2(nnx.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        with checkpoint.config(model_type="dinov2", patch_size=14) as config:
            settings = Settings.of(config)
        tensors = checkpoint.tensors
        self.transformer = VisionTransformer(
            tensors / "embeddings.patch_embeddings.projection",
            tensors["embeddings.position_embeddings"][0],
            [Block(layer, settings, _NAMES) for layer in (tensors / "encoder.layer").numbered()],
            LayerNorm(tensors / "layernorm", settings.epsilon),
            class_token=tensors["embeddings.cls_token"],
        )

    def __call__(self, pixels: UInt8[Array, "batch height width 3"]) -> tuple[Array, Array | None]:
        """The map of patches, and the class token."""
        return self.transformer(normalized(pixels))
