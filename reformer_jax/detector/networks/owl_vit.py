"""OWL-ViT (Minderer et al. 2022) for inference: a box for each patch, scored against any list of names."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from reformer_jax.detector.networks.layers import LayerNorm, Linear, Mlp, corners, normalized
from reformer_jax.detector.networks.transformer import ACTIVATIONS, Block, Settings, VisionTransformer
from reformer_jax.detector.networks.weights import Checkpoint, expect
from reformer_jax.errors import UserError

_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_CLIP_PIECES = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class OwlVit(nnx.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        with checkpoint.config(model_type="owlvit") as config:
            settings = Settings.of(expect(config["vision_config"], patch_size=32))
        tensors = checkpoint.tensors
        tower = tensors / "owlvit.vision_model"
        self.transformer = VisionTransformer(
            tower / "embeddings.patch_embedding",
            tower["embeddings.position_embedding.weight"],
            [Block(layer, settings) for layer in (tower / "encoder.layers").numbered()],
            LayerNorm(tower / "post_layernorm", settings.epsilon),
            class_token=tower["embeddings.class_embedding"],
            first_norm=LayerNorm(tower / "pre_layernorm", settings.epsilon),
        )
        self.norm = LayerNorm(tensors / "layer_norm", settings.epsilon)
        self.to_box = Mlp([tensors / f"box_head.dense{index}" for index in range(3)], ACTIVATIONS["gelu"])
        self.to_embedding = Linear(tensors / "class_head.dense0")
        self.to_shift = Linear(tensors / "class_head.logit_shift")
        self.to_scale = Linear(tensors / "class_head.logit_scale")

    def __call__(
        self, pixels: UInt8[Array, "batch height width 3"]
    ) -> tuple[
        Float[Array, "batch cells embedding"], Float[Array, "batch cells 1"], Float[Array, "batch cells 4"]
    ]:
        """A box's logit for a name is its embedding times the name's, plus its bias. Then the boxes' corners."""
        cells, class_token = self.transformer(normalized(pixels, _CLIP_MEAN, _CLIP_DEVIATION))
        assert class_token is not None
        batch, rows, columns, width = cells.shape
        x = self.norm(cells.reshape(batch, -1, width) * class_token[:, None])
        scale = nnx.elu(self.to_scale(x)) + 1
        embeddings, biases = scale * _unit(self.to_embedding(x)), scale * self.to_shift(x)
        return embeddings, biases, corners(nnx.sigmoid(self.to_box(x) + _box_prior(rows, columns)))


class OwlVitText(nnx.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        with checkpoint.config() as config:
            settings = Settings.of(config["text_config"])
        tower = checkpoint.tensors / "owlvit.text_model"
        self.tokens = nnx.Param(tower["embeddings.token_embedding.weight"])
        self.positions = nnx.Param(tower["embeddings.position_embedding.weight"])
        self.blocks = nnx.List(Block(layer, settings) for layer in (tower / "encoder.layers").numbered())
        self.norm = LayerNorm(tower / "final_layer_norm", settings.epsilon)
        self.projection = Linear(checkpoint.tensors / "owlvit.text_projection", bias=False)

    def __call__(self, tokens: Int[Array, "names tokens"]) -> Float[Array, "names embedding"]:
        """Read at each name's end token, which has the highest id and sees none of the padding after it."""
        length = tokens.shape[1]
        x = self.tokens[...][tokens] + self.positions[...][:length]
        for block in self.blocks:
            x = block(x, jnp.tri(length, dtype=bool))
        return _unit(self.projection(self.norm(x[jnp.arange(len(x)), tokens.argmax(axis=1)])))


def tokenize(checkpoint: Checkpoint, names: Sequence[str]) -> Int[np.ndarray, "names tokens"]:
    """CLIP's byte pairs, between its start and end tokens and padded with zeros."""
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    files = [str(checkpoint.file(name)) for name in ("vocab.json", "merges.txt")]
    try:
        tokenizer = Tokenizer(models.BPE.from_file(*files, end_of_word_suffix="</w>"))
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"{' or '.join(files)} cannot be read ({error}). Copy both again.") from error
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_CLIP_PIECES), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    start, end = map(tokenizer.token_to_id, ("<|startoftext|>", "<|endoftext|>"))
    rows = [[start, *tokenizer.encode(name).ids, end] for name in names]
    limit = len(checkpoint.tensors["owlvit.text_model.embeddings.position_embedding.weight"])
    for name, row in zip(names, rows, strict=True):
        if len(row) > limit:
            raise UserError(f"the class {name!r} is longer than OWL-ViT's {limit - 2} tokens. Shorten it.")
    longest = max(map(len, rows))
    return np.array([row + [0] * (longest - len(row)) for row in rows], np.int32)


def _unit(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 1e-6)


def _box_prior(rows: int, columns: int) -> Float[np.ndarray, "cells 4"]:
    """The logits of a box as large as a cell, centred on that cell's far corner."""
    size = 1 / np.array([columns, rows])
    centres = (np.indices((rows, columns)).reshape(2, -1).T[:, ::-1] + 1) * size
    prior = np.hstack([centres, np.broadcast_to(size, centres.shape)])
    return (np.log(prior + 1e-4) - np.log1p(1e-4 - prior)).astype(np.float32)
