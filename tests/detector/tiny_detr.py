"""A tiny DETR with seeded random weights, saved as `facebook/detr-resnet-50` is, and pictures for it."""

import json

import numpy as np
import safetensors.numpy
from PIL import Image

CLASSES = ["N/A", "person", "dog", "traffic light"]
CHANNELS = 32
_WIDTH, _HIDDEN, _QUERIES = 16, 24, 60


def save(folder, seed=0):
    random = np.random.RandomState(seed)  # Its stream is frozen across NumPy's releases.
    tensors = {}

    def weight(name, *shape, gain=1.0):
        tensors[f"{name}.weight"] = random.randn(*shape) * gain / np.sqrt(np.prod(shape[1:]))

    def linear(name, *shape, gain=1.0):
        weight(name, *shape, gain=gain)
        tensors[f"{name}.bias"] = random.randn(shape[0]) * 0.1

    def norm(name, width):
        tensors[f"{name}.weight"] = random.uniform(0.7, 1.3, width)
        tensors[f"{name}.bias"] = random.randn(width) * 0.1

    def conv(name, norm_name, outputs, inputs, kernel):
        weight(name, outputs, inputs, kernel, kernel)
        norm(norm_name, outputs)
        tensors[f"{norm_name}.running_mean"] = random.randn(outputs) * 0.1
        tensors[f"{norm_name}.running_var"] = random.uniform(0.5, 1.5, outputs)

    backbone = "model.backbone.conv_encoder.model"
    conv(f"{backbone}.conv1", f"{backbone}.bn1", 8, 3, 7)
    inputs = 8
    for stage, index, width in [(1, 0, 16), (2, 0, 20), (2, 1, 20), (3, 0, 24), (4, 0, CHANNELS)]:
        block, narrow = f"{backbone}.layer{stage}.{index}", width // 4
        for number, shape in enumerate([(narrow, inputs, 1), (narrow, narrow, 3), (width, narrow, 1)], 1):
            conv(f"{block}.conv{number}", f"{block}.bn{number}", *shape)
        if index == 0:
            conv(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1)
        inputs = width

    linear("model.input_projection", _WIDTH, CHANNELS, 1, 1)
    weight("model.query_position_embeddings", _QUERIES, _WIDTH, gain=12)
    for part, attentions in [("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])]:
        for layer in (f"model.{part}.layers.{index}" for index in range(2)):
            for attention in attentions:
                for projection in ("q", "k", "v", "out"):
                    linear(f"{layer}.{attention}.{projection}_proj", _WIDTH, _WIDTH)
                norm(f"{layer}.{attention}_layer_norm", _WIDTH)
            linear(f"{layer}.fc1", _HIDDEN, _WIDTH)
            linear(f"{layer}.fc2", _WIDTH, _HIDDEN)
            norm(f"{layer}.final_layer_norm", _WIDTH)
    norm("model.decoder.layernorm", _WIDTH)
    linear("class_labels_classifier", len(CLASSES) + 1, _WIDTH)
    for index, outputs in enumerate([_WIDTH, _WIDTH, 4]):
        linear(f"bbox_predictor.layers.{index}", outputs, _WIDTH, gain=1.5)

    config = {
        "id2label": dict(enumerate(CLASSES)),
        "d_model": _WIDTH,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 4,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: array.astype(np.float32) for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def picture(seed=0, width=96, height=64):
    """Six by four patches of random colour."""
    colours = np.random.RandomState(seed).randint(0, 256, (4, 6, 3)).astype(np.uint8)
    return Image.fromarray(colours[np.arange(height) * 4 // height][:, np.arange(width) * 6 // width])
