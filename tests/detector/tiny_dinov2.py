"""A tiny DINOv2 with seeded random weights, saved as `facebook/dinov2-small` is."""

import json

import numpy as np
import safetensors.numpy

WIDTH = 12
_LAYERS, _GRID = 2, 5


def save(folder, seed=0):
    random = np.random.RandomState(seed)
    tensors = {
        "embeddings.cls_token": random.randn(1, 1, WIDTH),
        "embeddings.position_embeddings": random.randn(1, 1 + _GRID**2, WIDTH),
    }

    def linear(name, *shape):
        tensors[f"{name}.weight"] = random.randn(*shape) / np.sqrt(np.prod(shape[1:]))
        tensors[f"{name}.bias"] = random.randn(shape[0]) * 0.1

    def norm(name):
        tensors[f"{name}.weight"] = random.uniform(0.7, 1.3, WIDTH)
        tensors[f"{name}.bias"] = random.randn(WIDTH) * 0.1

    linear("embeddings.patch_embeddings.projection", WIDTH, 3, 14, 14)
    for layer in (f"encoder.layer.{index}" for index in range(_LAYERS)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            linear(f"{layer}.attention.{name}", WIDTH, WIDTH)
        linear(f"{layer}.mlp.fc1", 4 * WIDTH, WIDTH)
        linear(f"{layer}.mlp.fc2", WIDTH, 4 * WIDTH)
        for number in (1, 2):
            norm(f"{layer}.norm{number}")
            tensors[f"{layer}.layer_scale{number}.lambda1"] = random.uniform(0.5, 1.5, WIDTH)
    norm("layernorm")

    config = {
        "model_type": "dinov2",
        "hidden_size": WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 3,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-2,
        "patch_size": 14,
        "image_size": 14 * _GRID,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: array.astype(np.float32) for name, array in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder
