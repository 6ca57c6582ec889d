"""A PyTorch encoder-decoder of the same size from Hugging Face Transformers. Needs the benchmark extra."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import BartConfig, BartForConditionalGeneration
from transformers.modeling_outputs import BaseModelOutput

from benchmarks.common import CAPTIONS, FEATURE, LONGEST, MAX_WORDS, REGIONS, SHORTEST, WORDS


def steps(images: int, in_bfloat16: bool) -> dict[str, Callable[[], Any]]:
    """Written as well as the library allows: an image is encoded once, and decoding uses its cache."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"layers": 3, "attention_heads": 8, "ffn_dim": 2048}
    config = BartConfig(
        vocab_size=WORDS,
        d_model=512,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        activation_function="relu",
        attention_dropout=0.1,
        activation_dropout=0.1,
        max_position_embeddings=64,
        forced_eos_token_id=None,
    )
    model, embed = BartForConditionalGeneration(config).to(device), torch.nn.Linear(FEATURE, 512).to(device)
    optimizer = torch.optim.Adam([*model.parameters(), *embed.parameters()], lr=1e-6, fused=True)
    features = torch.rand(images, REGIONS, FEATURE, device=device)
    targets = torch.randint(4, WORDS, (images * CAPTIONS, LONGEST + 1), device=device)
    lengths = torch.randint(SHORTEST, LONGEST + 1, (len(targets), 1), device=device)
    targets[torch.arange(LONGEST + 1, device=device) > lengths] = -100
    precision = torch.autocast(device, torch.bfloat16, enabled=in_bfloat16)

    def encode(copies: int) -> BaseModelOutput:
        hidden = model.get_encoder()(inputs_embeds=embed(features).relu()).last_hidden_state
        return BaseModelOutput(last_hidden_state=hidden.repeat_interleave(copies, dim=0))

    def cross_entropy() -> float:
        model.train()
        optimizer.zero_grad()
        with precision:
            loss = model(encoder_outputs=encode(CAPTIONS), labels=targets).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    def beam() -> Any:
        model.eval()
        with torch.no_grad(), precision:
            lengths = {"min_new_tokens": MAX_WORDS, "max_new_tokens": MAX_WORDS}
            return model.generate(encoder_outputs=encode(1), num_beams=5, use_cache=True, **lengths).cpu()

    return {"cross-entropy": cross_entropy, "beam 5": beam}
