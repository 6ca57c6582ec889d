"""Calls the model, losses and decoders of a checkout of ruotianluo/ImageCaptioning.pytorch on generated batches."""

import contextlib
import importlib
import io
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pycocoevalcap.cider.cider import Cider

from benchmarks.common import CAPTIONS, FEATURE, LONGEST, MAX_WORDS, REGIONS, SHORTEST, WORDS


def steps(checkout: Path, images: int, in_bfloat16: bool) -> dict[str, Callable[[], Any]]:
    """Its quickest choices: the key/value cache, and our SCST baseline, which needs no greedy pass."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, losses = (part.to(device) for part in _model_and_losses(checkout))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    precision = torch.autocast(device, torch.bfloat16, enabled=in_bfloat16)

    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST + 1, (images, CAPTIONS, 1))
    words = random.integers(1, WORDS, (images, CAPTIONS, MAX_WORDS)) * (np.arange(MAX_WORDS) < lengths)
    labels = torch.tensor(np.pad(words, [(0, 0), (0, 0), (1, 1)]), device=device)
    masks = torch.tensor(np.arange(MAX_WORDS + 2) < lengths + 2, device=device).float()
    features = torch.rand(images, REGIONS, FEATURE, device=device)
    inputs = features.mean(dim=1), features

    def update(is_self_critical: bool) -> float:
        model.train()
        optimizer.zero_grad()
        with precision, contextlib.redirect_stdout(io.StringIO()):
            targets = labels, masks, None, list(words), torch.arange(images)
            loss = losses(*inputs, *targets, False, is_self_critical, False)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        return loss.item()

    def decode(beams: int) -> Any:
        model.eval()
        with torch.no_grad(), precision:
            return model(*inputs, None, opt={"beam_size": beams, "sample_n": 1}, mode="sample")[0].cpu()

    return {
        "cross-entropy": lambda: update(False),
        "SCST": lambda: update(True),
        "beam 5": lambda: decode(5),
        "greedy": lambda: decode(1),
    }


def _model_and_losses(checkout: Path) -> tuple[Any, Any]:
    sys.path.insert(0, str(checkout))
    with contextlib.redirect_stdout(io.StringIO()):
        cached, wrapper, rewards = (
            importlib.import_module(f"captioning.{name}")
            for name in ("models.cachedTransformer", "modules.loss_wrapper", "utils.rewards")
        )
    # Its own scorer is a submodule that reads COCO's frequencies from a download.
    vars(rewards)["CiderD_scorer"] = SimpleNamespace(
        compute_score=lambda references, captions: Cider().compute_score(
            references, {entry["image_id"]: entry["caption"] for entry in captions}
        )
    )
    options = Namespace(
        vocab={str(word): f"w{word}" for word in range(1, WORDS)},
        vocab_size=WORDS - 1,
        max_length=MAX_WORDS,
        num_layers=3,
        input_encoding_size=512,
        rnn_size=2048,
        att_hid_size=512,
        fc_feat_size=FEATURE,
        att_feat_size=FEATURE,
        drop_prob_lm=0.5,
        label_smoothing=0,
        structure_loss_type="new_self_critical",
        structure_loss_weight=1,
        struc_use_logsoftmax=False,
        train_sample_method="sample",
        train_sample_n=CAPTIONS,
        train_beam_size=1,
        use_ppo=False,
        cider_reward_weight=1,
        bleu_reward_weight=0,
        entropy_reward_weight=0,
        self_cider_reward_weight=0,
    )
    model = cached.TransformerModel(options)
    model.model.generator.proj.bias.data[0] = -1e4  # As for ours, no caption ends early.
    return model, wrapper.LossWrapper(model, options)
