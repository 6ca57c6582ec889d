"""Turns a transformer of yahoo/object_relation_transformer or ImageCaptioning.pytorch into one of ours.

Their network is ours but for three conventions, each of which folds into the weights: the norm's divisor,
the sign of the size ratios, and the order of the words.
"""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from reformer_jax.config import ModelConfig, from_dict
from reformer_jax.errors import UserError
from reformer_jax.formats.parsing.report import MAX_BOXES
from reformer_jax.formats.torch_checkpoint import Infos, read_infos, read_state_dict
from reformer_jax.inference.folder import save_model
from reformer_jax.model.card import Card
from reformer_jax.model.network import Network, Weights
from reformer_jax.runtime import outputs

_logger = logging.getLogger(__name__)

_UNKNOWN = "UNK"
_BATCH_NORM_EPSILON = 1e-5
# Options that change the network or its input in a way that no weights can stand for, and their usual values.
_FIXED_OPTIONS = {"norm_att_feat": 0, "bos_idx": 0, "eos_idx": 0, "pad_idx": 0, "unk_idx": None}


def import_checkpoint(
    weights_path: str | os.PathLike[str], infos_path: str | os.PathLike[str], out: epath.PathLike
) -> None:
    """Writes the model folder `out`, which gives the captions that the peer's code gives."""
    outputs.check(out, kind="model")
    state, infos = read_state_dict(weights_path), read_infos(infos_path)
    if reason := _unsupported(infos):
        raise UserError(f"{infos_path} cannot be imported: {reason}. Use the peer's own code for this model.")
    try:
        card, weights = convert(state, infos)
    except ValueError as error:  # Ours, or NumPy's about shapes that do not fit together.
        raise UserError(
            f"{weights_path} cannot be imported with {infos_path}: {str(error).rstrip('.')}. "
            "Name the weights and the infos file of one healthy run."
        ) from None
    with outputs.replacing(out, "model") as stage:
        save_model(stage, card, weights)
    config, count = card.config, sum(array.size for array in weights.values())
    layers = f"{config.encoder_layers}+{config.decoder_layers} layers"
    sizes = f"{count:,} parameters, {len(card.words):,} words, features of {card.feature_dim} values"
    skip = ", with the legacy extra skip" if config.extra_skip else ""
    _logger.info("Wrote %s: %s, %s, %s%s.", out, infos.options["caption_model"], layers, sizes, skip)


def convert(state: Mapping[str, np.ndarray], infos: Infos) -> tuple[Card, Weights]:
    """Maps a state_dict, and refuses one that has anything too much, too little or in the wrong shape."""
    source = _Source(state)
    config = _model_config(source, infos.options)
    weights = _input_layer(source, infos.options) | _layers(source, config)
    weights |= _word_tables(source, infos.words)
    if config.box_attention:
        weights |= _box_weights(source, config)
    if source.unread:
        raise UserError(f"the weights have {min(source.unread)}, which these options give no use for")

    card = Card(
        config,
        words=tuple(word for word in infos.words if word != _UNKNOWN),
        feature_dim=len(weights["encoder.embedding.from_feature.kernel"]),
        # The peers read every region, the cells of a feature grid too.
        max_regions=MAX_BOXES,
        # The default of each peer's eval.py. Only ImageCaptioning.pytorch has the option max_length.
        beam_size=1 if "max_length" in infos.options else 2,
        outputs=("captions",),
    )
    for name, expected in Network.shapes(card).items():
        if weights[name].shape != expected.shape:
            raise UserError(f"{name} comes out as {weights[name].shape}, but should be {expected.shape}")
    return card, weights


class _Source:
    """A state_dict that knows which of its tensors nobody asked for."""

    def __init__(self, state: Mapping[str, np.ndarray]) -> None:
        # DataParallel adds the prefix.
        self._state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
        self.unread = {name for name in self._state if not name.endswith((".pe", ".num_batches_tracked"))}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._state:
            raise UserError(f"the weights lack {name}")
        tensor = self._state[name].astype(np.float32)
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} holds NaN or infinity")
        self.unread.discard(name)
        return tensor

    def count(self, pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in self._state)


def _unsupported(infos: Infos) -> str | None:
    options = infos.options
    kind = options.get("caption_model")
    if kind not in ("transformer", "relation_transformer"):
        return f"its caption_model is {kind!r}, not transformer or relation_transformer"
    unusual = [name for name, usual in _FIXED_OPTIONS.items() if options.get(name, usual) != usual]
    if options.get("use_bn") == 2:
        unusual.append("use_bn")
    if kind == "transformer" and options.get("use_box"):
        unusual.append("use_box")
    if unusual:
        return f"it was trained with {unusual[0]} = {options[unusual[0]]}, which has no counterpart here"
    if any(word.endswith("@@") for word in infos.words):
        return "its vocabulary holds BPE pieces, and models here write whole words"
    return None


def _model_config(source: _Source, options: Mapping[str, Any]) -> ModelConfig:
    """Sizes come from the weights. The options add what those cannot show."""
    ffn_width, width = source["model.encoder.layers.0.feed_forward.w_1.weight"].shape
    settings = {
        "width": width,
        "ffn_width": ffn_width,
        "encoder_layers": source.count(r"model\.encoder\.layers\.\d+\.feed_forward\.w_1\.bias"),
        "decoder_layers": source.count(r"model\.decoder\.layers\.\d+\.feed_forward\.w_1\.bias"),
        "heads": options.get("num_att_heads", 8),
        "dropout": options.get("dropout", 0.1),
        "input_dropout": options.get("drop_prob_lm", 0.5),
        "max_words": options.get("max_length") or options.get("seq_length", 16),
    }
    if options["caption_model"] == "relation_transformer":
        settings |= {
            "box_attention": True,
            "box_size_plus_one": True,
            "box_sinusoids": bool(options.get("box_trignometric_embedding", True)),
            "extra_skip": bool(options.get("legacy_extra_skip", False)),
        }
    plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in settings.items()}
    config = from_dict(ModelConfig, plain, "model.")
    if config.width % config.heads:
        raise UserError(f"a width of {width} does not divide into {config.heads} heads")
    return config


def _input_layer(source: _Source, options: Mapping[str, Any]) -> Weights:
    linear = "att_embed.1" if options.get("use_bn") else "att_embed.0"
    kernel, bias = source[f"{linear}.weight"].T, source[f"{linear}.bias"]
    if options.get("use_bn"):
        # At inference a batch norm only scales and shifts the features.
        deviation = np.sqrt(source["att_embed.0.running_var"] + _BATCH_NORM_EPSILON)
        scale = source["att_embed.0.weight"] / deviation
        shift = source["att_embed.0.bias"] - scale * source["att_embed.0.running_mean"]
        kernel, bias = scale[:, None] * kernel, bias + shift @ kernel
    return {"encoder.embedding.from_feature.kernel": kernel, "encoder.embedding.bias": bias}


def _layers(source: _Source, config: ModelConfig) -> Weights:
    weights: Weights = {}

    def linear(ours: str, *theirs: str) -> None:
        weights[f"{ours}.kernel"] = np.concatenate([source[f"{name}.weight"] for name in theirs]).T
        weights[f"{ours}.bias"] = np.concatenate([source[f"{name}.bias"] for name in theirs])

    def norm(ours: str, theirs: str) -> None:
        # Their variance divides by width - 1.
        weights[f"{ours}.scale"] = source[f"{theirs}.a_2"] * (1 - 1 / config.width) ** 0.5
        weights[f"{ours}.bias"] = source[f"{theirs}.b_2"]

    for stack, depth, sublayers in (
        ("encoder", config.encoder_layers, ("attention", "feed_forward")),
        ("decoder", config.decoder_layers, ("attention", "cross_attention", "feed_forward")),
    ):
        norm(f"{stack}.norm", f"model.{stack}.norm")
        for layer in range(depth):
            ours, theirs = f"{stack}.layers.{layer}", f"model.{stack}.layers.{layer}"
            for position, sublayer in enumerate(sublayers):
                norm(f"{ours}.{sublayer}_norm", f"{theirs}.sublayer.{position}.norm")
            query, key, value, output = (f"{theirs}.self_attn.linears.{i}" for i in range(4))
            linear(f"{ours}.attention.query_key_value", query, key, value)
            linear(f"{ours}.attention.output", output)
            linear(f"{ours}.feed_forward.expand", f"{theirs}.feed_forward.w_1")
            linear(f"{ours}.feed_forward.contract", f"{theirs}.feed_forward.w_2")
            if stack == "decoder":
                query, key, value, output = (f"{theirs}.src_attn.linears.{i}" for i in range(4))
                linear(f"{ours}.cross_attention.query", query)
                linear(f"{ours}.cross_attention.key_value", key, value)
                linear(f"{ours}.cross_attention.output", output)
    return weights


def _box_weights(source: _Source, config: ModelConfig) -> Weights:
    heads = [
        f"model.encoder.layers.{layer}.self_attn.WGs.{head}"
        for layer in range(config.encoder_layers)
        for head in range(config.heads)
    ]
    kernel = np.concatenate([source[f"{head}.weight"] for head in heads]).T
    # Their size ratios are the inverse of eq. 6's. That negates the two logarithms and their sines.
    kernel[slice(16, 32) if config.box_sinusoids else slice(2, 4)] *= -1
    bias = np.concatenate([source[f"{head}.bias"] for head in heads])
    return {"encoder.box_weights.kernel": kernel, "encoder.box_weights.bias": bias}


def _word_tables(source: _Source, words: Sequence[str]) -> Weights:
    """Their unknown word comes last, if they have one. Ours follows the end token."""
    tables = {
        "decoder.word_table": source["model.tgt_embed.0.lut.weight"],
        "decoder.output_kernel": source["model.generator.proj.weight"],
        "decoder.output_bias": source["model.generator.proj.bias"],
    }
    if any(len(table) != len(words) + 1 for table in tables.values()):
        raise UserError(
            f"the weights are for {len(tables['decoder.output_bias']) - 1} words, "
            f"but the vocabulary has {len(words)}"
        )
    unknown = words.index(_UNKNOWN) + 1 if _UNKNOWN in words else 0
    order = [0, unknown, *(number for number, word in enumerate(words, start=1) if word != _UNKNOWN)]
    tables = {name: table[order] for name, table in tables.items()}
    if not unknown:
        # A copy of the end token, so much less likely that it is never chosen.
        tables["decoder.output_bias"][1] -= 30
    return tables | {"decoder.output_kernel": tables["decoder.output_kernel"].T}
