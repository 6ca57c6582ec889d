"""From photographs and their captions to a tuned model and a comparison: extract, pack, train and score."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from reformer_jax.analysis.score import score
from reformer_jax.config_files import load_config, to_schema
from reformer_jax.data import layout
from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Dataset, Split, read_scenes
from reformer_jax.data.packing import joined_scenes, new_report, pack
from reformer_jax.data.writing import write_dataset
from reformer_jax.errors import UserError
from reformer_jax.formats.photo_files import find_photos
from reformer_jax.formats.photos import PhotoFile, photo_size
from reformer_jax.inference.folder import default_model
from reformer_jax.inference.input_checks import require_output
from reformer_jax.inference.model import Model, load
from reformer_jax.metrics.captions import score_captions
from reformer_jax.model.card import Card
from reformer_jax.runtime import files, outputs
from reformer_jax.scene import Scene
from reformer_jax.text import tokenize
from reformer_jax.tools.extract import extract
from reformer_jax.training.run import train

_REHEARSED_PHOTOS, _REHEARSED_CAPTIONS = 100, 16
_JUDGED_PHOTOS, _POOR_CIDER = 50, 35
_FOR_A_NEW_DOMAIN = {"captions.learning_rate": 1e-3, "captions.new_word_boost": 1.0}


def settings(card: Card, photos: int, captions: int) -> dict[str, Any]:
    """Overrides of `joint:small` for that many training photographs and captions.

    The encoder is frozen, so the graph stays as it is. With few photographs the rate is low, so that other
    captions stay too, and only new words learn at the full rate.
    """
    return {
        "model.feature_dropout": card.config.feature_dropout,
        "model.input_dropout": card.config.input_dropout,
        "model.dropout": card.config.dropout,
        "beam_size": card.beam_size,
        "freeze_encoder": True,
        "phrase_weight": 0.0,
        "round_up_batches": True,
        "data.max_regions": card.max_regions,
        "data.min_word_count": 1 if photos < 15 else int(np.clip(captions // 100, 3, 5)),
        "data.captions_per_image": int(np.clip(captions // photos, 1, 5)),
        "data.hide_labels": 0.1,
        "data.buckets": 1,
        "captions.batch_size": 16,
        "captions.steps": int(np.clip(2 * photos, 40, 120)) + photos // 3,
        "captions.learning_rate": float(np.clip(4e-7 * photos, 2e-5, 5e-4)),
        "captions.new_word_boost": float(np.clip(1250 / photos, 1, 25)),
        "captions.warmup_steps": 10,
        "captions.weight_decay": 0.0,
        "scst.steps": 0,
        "log_every": 10,
    }


def is_new_domain(model: Model, scenes: Sequence[Scene] | Split) -> bool:
    """Whether its captions are so far from the user's that its old ways are not worth keeping."""
    if len(scenes) < _JUDGED_PHOTOS:
        return False
    some = [scenes[number * len(scenes) // _JUDGED_PHOTOS] for number in range(_JUDGED_PHOTOS)]
    captions = [found.caption or "" for found in model.describe(some, beam=1)]
    scores = score_captions(captions, [scene.captions for scene in some]).corpus
    return scores.get("CIDEr-D", _POOR_CIDER) < _POOR_CIDER


def finetune(
    photos: epath.PathLike,
    captions: epath.PathLike,
    workdir: epath.PathLike,
    *,
    model: str | None = None,
    hold_out: float = 0.15,
    skip_bad: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> str:
    """Does or resumes each step, and returns the text to print."""
    if not 0 < hold_out < 1:
        raise UserError(f"--hold-out {hold_out} is not between 0 and 1. Give a share such as 0.15.")
    to_schema(load_config("joint:small", overrides))  # A wrong setting should not wait for the extraction.
    photos, captions, workdir = map(files.local_path, (photos, captions, workdir))
    folder, page = workdir / "finetune", outputs.check(workdir / "comparison.html")
    before = load(model := model or default_model())
    require_output(before.card, "captions")

    captioned = {photo.id: photo for photo in _captioned(photos, captions, skip_bad)}
    if (skipped := extract(before.detector, captioned.values(), folder / "scenes.jsonl")) and not skip_bad:
        raise UserError(f"{skipped[0]} Or pass --skip-bad to leave it out.")
    scenes = (scene for scene in read_scenes(folder / "scenes.jsonl") if scene.id in captioned)
    data = pack(folder / "data", scenes, captions=captions, hold_out=hold_out, skip_bad=skip_bad)

    own = data.split("train").caption_counts
    suited = settings(before.card, len(own), int(own.sum()))
    if is_new_domain(before, data.split("train")):
        suited |= _FOR_A_NEW_DOMAIN
    config = load_config("joint:small", {**suited, **(overrides or {})})
    config.init_from, config.data.captions = model, str(folder / f"training-{data.fingerprint[:16]}")
    if not layout.is_packed(files.as_path(config.data.captions)):
        write_dataset(config.data.captions, _with_rehearsal(before, data, config.data.min_word_count))
    train(config, workdir)

    results = folder / "after.jsonl", folder / "before.jsonl"
    for each, out in zip((load(workdir / "model"), before), results, strict=True):
        each.evaluate(data.path, "val", out=out)
    analysis = score(results[0], data.path, against=results[1], split="val")
    analysis.save(page, photos=photos)
    return (
        f"Scores on {len(analysis.ids)} held-out photographs, after (results) and before (against)\n{analysis}\n\n"
        f"The model is in {workdir / 'model'}\nIts captions stand beside the earlier ones in {page}"
    )


def _captioned(photos: Path, captions: Path, skip_bad: bool) -> list[PhotoFile]:
    """Joined as `pack` will join them, so that a fault shows at once and nothing needless is extracted."""
    found, report, stand_ins = find_photos([photos]), new_report(skip_bad), []
    box = np.array([[0, 0, 1, 1]])
    for number, photo in enumerate(found):
        with report.guard(str(photo), photo.id):
            width, height = photo_size(photo)
            # The join may give an image another id, and so its label finds the photograph again.
            stand_ins.append(Scene(id=photo.id, width=width, height=height, boxes=box, labels=[str(number)]))
    joined = joined_scenes({"scenes": stand_ins, "captions": captions}, report)
    return [found[int(scene.labels[0])] for _, scene in joined if scene.captions and scene.labels]


def _with_rehearsal(model: Model, data: Dataset, min_word_count: int) -> Iterator[Scene]:
    """Photographs without a new word come once more, with the model's own captions, so that it keeps its ways.

    The held-out ones are a test split here: so few would pick the best step by chance.
    """
    corpus = Corpus.of(data.split("train"))
    new_words = set(corpus.frequent_words(min_word_count)) - set(model.card.words)
    familiar: list[Scene] = []
    for scene in data.split("train"):
        yield scene
        is_familiar = all(new_words.isdisjoint(tokenize(caption)) for caption in scene.captions)
        if is_familiar and len(scene.boxes) and len(familiar) < _REHEARSED_PHOTOS:
            familiar.append(scene)
    for scene, found in zip(familiar, model.describe(familiar, samples=_REHEARSED_CAPTIONS), strict=True):
        own = [caption for caption, _ in found.candidates or ()]
        yield scene.replace(id=f"{scene.id} rehearsed", captions=own, phrases=None)
    yield from (scene.replace(split="test") for scene in data.split("val"))
