"""The sizes and schedules that the shipped configs share. Each config adds its architecture."""

from typing import Any


def for_stages(*stages: str, **settings: Any) -> dict[str, Any]:
    """The same settings under each stage's name."""
    return {f"{stage}.{key}": value for stage in stages for key, value in settings.items()}


SMALL = {
    "model.width": 128,
    "model.heads": 4,
    "model.ffn_width": 256,
    "model.encoder_layers": 2,
    "model.decoder_layers": 2,
    "model.box_width": 64,
    "model.label_width": 128,
    "model.tie_embeddings": True,
    "model.standardize_features": True,
    "data.min_word_count": 4,
    "data.max_regions": 32,
    "data.buckets": 2,
    "data.background_weight": 0.2,
    "data.box_jitter": 0.15,
    "data.unknown_labels": 0.05,
    **for_stages("relations", "captions", "scst", schedule="linear", clip_norm=1.0),
    **for_stages("relations", "captions", learning_rate=3e-3, warmup_steps=50),
    "relations.epochs": 22,
    "relations.weight_decay": 0.5,
    "captions.weight_decay": 0.2,
    "captions.epochs": 10,
    "scst.epochs": 6,
    "scst.learning_rate": 2e-4,
    "checkpoint_every": 250,
}

DEMO = {
    **SMALL,
    "model.width": 64,
    "model.ffn_width": 128,
    "model.box_width": 32,
    "model.label_width": 32,
    "model.dropout": 0.0,
    "model.input_dropout": 0.0,
    "data.generated": True,
    "data.min_word_count": 1,
    "data.buckets": 1,
    "data.background_weight": 1.0,
    "data.box_jitter": 0.0,
    "data.unknown_labels": 0.02,
    **for_stages("relations", "captions", learning_rate=4e-3, warmup_steps=20, weight_decay=0.05),
    "relations.epochs": 5,
    "captions.epochs": 10,
    "scst.epochs": 2,
}

# ReFormer, section 4.2.1. The schema's defaults are its widths, heads, layers, dropout and relation_weight.
# "Ours" marks what the paper leaves open. docs/architecture.md derives those values.
REFORMER_PAPER = {
    "model.post_norm": True,  # 3.3.2
    "data.min_word_count": 5,  # 4.1
    "data.expects_glove": True,
    **for_stages("captions", learning_rate=(512 * 10_000) ** -0.5, warmup_steps=10_000),
    **for_stages("scst", learning_rate=5e-6, schedule="constant"),
    # Ours: the schedules.
    "round_up_batches": True,
    **for_stages("relations", learning_rate=(512 * 10_000) ** -0.5, warmup_steps=10_000),
    **for_stages("relations", "captions", "scst", batch_size=16, beta2=0.98),
    "relations.epochs": 15,  # About the 50,000 updates of the scene-graph benchmark's models.
    "captions.epochs": 30,  # As ORT.
    "scst.epochs": 48,  # ORT's 340,000 updates.
    # Ours: as in the peers' code.
    "model.ffn_width": 2048,
    "model.max_words": 16,
    **for_stages("scst", samples=5, baseline="mean_of_others", encoder_dropout=True, decoder_dropout=True),
    "beam_size": 5,
    "data.max_regions": 80,  # The benchmark's, for graphs. The paper's 10 to 50 are `extract --regions paper`.
    # Ours alone.
    "model.input_dropout": 0.1,
    "data.pairs_per_image": 128,
    "inferred_labels.pairs": 64,
    "data.hide_labels": 0.2,  # SGCls learns from those images.
    "data.hide_features": 0.05,
    "data.unknown_labels": 0.02,
}
