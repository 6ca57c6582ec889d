"""Describes a packed data set from its index, without reading features."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from reformer_jax.data import layout
from reformer_jax.data.dataset import Dataset

_COMMONEST = 10
_ROWS = {
    "images": "images",
    "with_features": "  with features",
    "with_labels": "  with labels",
    "with_captions": "  with captions",
    "with_graph": "  with a graph",
    "with_detections": "  with detections",
    "without_regions": "  without regions",
    "regions": "regions",
    "regions_per_image": "  an image",
    "captions": "captions",
    "words_per_caption": "  words in one",
    "phrases": "phrases with boxes",
    "relations": "relations",
}


def summarise(dataset: Dataset) -> dict[str, Any]:
    """Counts for each split, the commonest names, and the notes of packing. Ranges are least, mean, most."""
    labels: collections.Counter[str] = collections.Counter()
    predicates: collections.Counter[str] = collections.Counter()
    splits = {}
    for split in map(dataset.split, dataset.splits):
        lengths: list[int] = []
        before, phrases = predicates.total(), 0
        for scene in split.annotations():
            lengths.extend(len(caption.split()) for caption in scene.captions)
            phrases += sum(bool(phrase.boxes) for own in scene.phrases or () for phrase in own)
            labels.update(scene.annotated.labels or scene.labels or ())
            predicates.update(edge.predicate for edge in scene.annotated.relations or ())
        splits[split.name] = {
            "images": len(split),
            "with_features": int(split.has_features.sum()),
            "with_labels": int(split.has_labels.sum()),
            "with_captions": int((split.caption_counts > 0).sum()),
            "with_graph": int(split.has_graph.sum()),
            "with_detections": int(split.has_truth.sum()),
            "without_regions": int((split.region_counts == 0).sum()),
            "regions": int(split.region_counts.sum()),
            "regions_per_image": _range(split.region_counts),
            "captions": len(lengths),
            "words_per_caption": _range(lengths),
            "phrases": phrases,
            "relations": predicates.total() - before,
        }
    return {
        "path": str(dataset.path),
        "fingerprint": dataset.fingerprint,
        "feature_dim": dataset.feature_dim,
        "feature_source": dataset.feature_source,
        "splits": splits,
        "labels": {"distinct": len(labels), "commonest": dict(labels.most_common(_COMMONEST))},
        "predicates": {"distinct": len(predicates), "commonest": dict(predicates.most_common(_COMMONEST))},
        "notes": list(dataset.notes),
    }


def as_text(summary: dict[str, Any]) -> str:
    splits = summary["splits"]
    rows = [[title, *(_cell(split[key]) for split in splits.values())] for key, title in _ROWS.items()]
    sides = ["left", *("right" for _ in splits)]
    features = f"{summary['feature_dim']} wide, from {summary['feature_source'] or 'an unnamed extractor'}"
    lines = [
        f"{summary['path']} (fingerprint {summary['fingerprint'][:12]})",
        f"features: {features if summary['feature_dim'] else 'none'}",
        "",
        tabulate(
            rows, ["", *splits], "plain", colalign=sides, disable_numparse=True, preserve_whitespace=True
        ),
        "",
    ]
    for kind in ("labels", "predicates"):
        commonest = ", ".join(f"{name} {count:,}" for name, count in summary[kind]["commonest"].items())
        lines.append(f"{summary[kind]['distinct']:,} {kind}: {commonest}" if commonest else f"no {kind}")
    if not summary["notes"]:
        return "\n".join([*lines, "", "Nothing was skipped or cut."])
    lines += ["", f"Skipped or changed ({layout.NOTES} in the folder lists every case):"]
    return "\n".join([*lines, *(f"  {note}" for note in summary["notes"])])


def _range(values: Sequence[int] | np.ndarray) -> list[float] | None:
    if not len(values):
        return None
    return [int(np.min(values)), round(float(np.mean(values)), 1), int(np.max(values))]


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return f"{value[1]} ({value[0]} to {value[2]})"
    return "-" if value is None else f"{value:,}"
