"""A tiny SigLIP and a tiny OWL-ViT with seeded random weights, saved as the hub's are."""

import json
import string

import numpy as np
import safetensors.numpy

WIDTH = 12
_TOWER = {"hidden_size": WIDTH, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 3}
_MERGES = ["p h", "ph o", "t o</w>", "pho to</w>", "o f</w>"]
_PIECES = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
_VOCABULARY = ["!", *_PIECES, *(m.replace(" ", "") for m in _MERGES), "<|startoftext|>", "<|endoftext|>"]


class _Weights(dict):
    def __init__(self, seed):
        self.random = np.random.RandomState(seed)

    def table(self, name, *shape):
        self[name] = self.random.randn(*shape)

    def linear(self, name, *shape, bias=True):
        self[f"{name}.weight"] = self.random.randn(*shape) / np.sqrt(np.prod(shape[1:]))
        if bias:
            self[f"{name}.bias"] = self.random.randn(shape[0]) * 0.1

    def norm(self, name):
        self[f"{name}.weight"] = self.random.uniform(0.7, 1.3, WIDTH)
        self[f"{name}.bias"] = self.random.randn(WIDTH) * 0.1

    def mlp(self, name):
        self.linear(f"{name}.mlp.fc1", 20, WIDTH)
        self.linear(f"{name}.mlp.fc2", WIDTH, 20)

    def tower(self, name, positions, *norms):
        self.table(f"{name}.embeddings.position_embedding.weight", positions, WIDTH)
        for layer in (f"{name}.encoder.layers.{index}" for index in range(2)):
            for part in ("q", "k", "v", "out"):
                self.linear(f"{layer}.self_attn.{part}_proj", WIDTH, WIDTH)
            self.mlp(layer)
            self.norm(f"{layer}.layer_norm1")
            self.norm(f"{layer}.layer_norm2")
        for norm in norms:
            self.norm(f"{name}.{norm}")

    def save(self, folder, config):
        (folder / "config.json").write_text(json.dumps(config))
        arrays = {name: array.astype(np.float32) for name, array in self.items()}
        safetensors.numpy.save_file(arrays, folder / "model.safetensors")
        return folder


def save_siglip(folder, seed=0):
    weights = _Weights(seed)
    weights.linear("vision_model.embeddings.patch_embedding", WIDTH, 3, 8, 8)
    weights.tower("vision_model", 16, "post_layernorm", "head.layernorm")
    weights.table("vision_model.head.probe", 1, 1, WIDTH)
    weights["vision_model.head.attention.in_proj_weight"] = weights.random.randn(3 * WIDTH, WIDTH) / 3
    weights.table("vision_model.head.attention.in_proj_bias", 3 * WIDTH)
    weights.linear("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    weights.mlp("vision_model.head")
    vision = _TOWER | {"patch_size": 8, "image_size": 32}
    return weights.save(folder, {"model_type": "siglip", "vision_config": vision})


def save_owl_vit(folder, seed=0):
    weights = _Weights(seed)
    weights.linear("owlvit.vision_model.embeddings.patch_embedding", WIDTH, 3, 32, 32, bias=False)
    weights.table("owlvit.vision_model.embeddings.class_embedding", WIDTH)
    weights.tower("owlvit.vision_model", 1 + 16, "pre_layernorm", "post_layernorm")
    weights.table("owlvit.text_model.embeddings.token_embedding.weight", len(_VOCABULARY), WIDTH)
    weights.tower("owlvit.text_model", 24, "final_layer_norm")
    weights.linear("owlvit.text_projection", WIDTH, WIDTH, bias=False)
    weights.norm("layer_norm")
    for name in ("box_head.dense0", "box_head.dense1", "class_head.dense0"):
        weights.linear(name, WIDTH, WIDTH)
    for name, outputs in {
        "box_head.dense2": 4,
        "class_head.logit_shift": 1,
        "class_head.logit_scale": 1,
    }.items():
        weights.linear(name, outputs, WIDTH)
    (folder / "vocab.json").write_text(json.dumps({piece: i for i, piece in enumerate(_VOCABULARY)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *_MERGES]))
    tower = _TOWER | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-2}
    config = {
        "model_type": "owlvit",
        "projection_dim": WIDTH,
        "vision_config": tower | {"patch_size": 32, "image_size": 128},
        "text_config": tower | {"vocab_size": len(_VOCABULARY), "max_position_embeddings": 24},
    }
    return weights.save(folder, config)
