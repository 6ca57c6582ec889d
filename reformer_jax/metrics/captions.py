"""Caption scores, equal to those of pycocoevalcap, the official COCO scorer."""

import functools
import logging
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.rouge.rouge import Rouge

from reformer_jax.errors import UserError
from reformer_jax.metrics.arguments import check_items, is_strings, paired_lists
from reformer_jax.metrics.cider import cider_d
from reformer_jax.metrics.java import java_scores
from reformer_jax.metrics.significance import ScoreSheet, Tally
from reformer_jax.text import has_unspaced_script, is_unspaced, words_of

_logger = logging.getLogger(__name__)

_BAD_ENDINGS = frozenset(
    "a an the after at before by for from in into near of on onto to upon with".split()  # noqa: SIM905
)


def score_captions(
    candidates: Iterable[str],
    references: Iterable[Sequence[str]],
    java: bool = False,
    *,
    by_character: bool = False,
) -> ScoreSheet:
    """BLEU-1 to 4, ROUGE-L and CIDEr-D, times 100, as the official COCO scorer gives them.

    >>> scores = score_captions(["a dog runs", "a cat"], [["A dog runs.", "A brown dog."], ["A cow."]])
    >>> round(scores.corpus["BLEU-1"]), scores.per_image["BLEU-1"].round().tolist()
    (80, [100.0, 50.0])

    Args:
        candidates: One caption for each image, as written. Case, punctuation and markers such as <end> do not count.
        references: A list of captions for each image, in the same order. CIDEr-D weighs phrases by how rare
            they are among these, so score a whole split at once. A single image gets no CIDEr-D.
        java: Adds METEOR and SPICE where they can run. The log says what the others lack.
        by_character: Splits scripts without spaces into characters, even if both sides have spaces.

    Raises:
        UserError: if the arguments are not such lists, differ in length, or leave an image no reference.
    """
    candidates, references = paired_lists(candidates=candidates, references=references)
    check_items("candidates", candidates, str, "Give one string for each image.")
    check_items("references", references, is_strings, "Give a list of strings for each image, even of one.")
    all_references = [caption for captions in references for caption in captions]
    by_character = by_character or lacks_spaces(candidates) or lacks_spaces(all_references)
    if by_character:
        _logger.warning(
            "These captions have no spaces between words, so they are scored by character. For scores by word, "
            "segment both the results and the references first."
        )

    def normalize(caption: str) -> str:
        return " ".join(words_of(caption, by_character))

    # pycocoevalcap's form: image number to space-separated tokens.
    results = {image: [normalize(caption)] for image, caption in enumerate(candidates)}
    truths = {image: list(map(normalize, captions)) for image, captions in enumerate(references)}
    if not all(truths.values()) or not any(map(any, truths.values())):
        raise UserError("there are no reference captions to score against. Give each image at least one.")

    pairs = [(results[image][0], truths[image]) for image in results]
    counts = np.array([_bleu_counts(*pair) for pair in pairs], float)
    tallies = {f"BLEU-{n}": Tally(counts, functools.partial(_bleu, n)) for n in range(1, 5)}
    tallies["ROUGE-L"] = Tally.of_mean(100 * Rouge().compute_score(truths, results)[1])
    if len(set(map(frozenset, truths.values()))) > 1:
        tallies["CIDEr-D"] = Tally.of_mean(100 * cider_d(*zip(*pairs, strict=True)))
    else:
        _logger.warning("CIDEr-D is left out. It needs several images with different references.")
    scores = ScoreSheet.of(tallies)
    for name, (corpus, each) in (java_scores(truths, results) if java else {}).items():
        scores.corpus[name], scores.per_image[name] = 100 * float(corpus), 100 * np.array(each, float)
        # METEOR's counts stay in Java, so the spread of its mean over images stands in for its own.
        values = scores.per_image[name]
        scores.tallies[name] = Tally.of_mean(values - np.nanmean(values) + scores.corpus[name])
    return scores


def bad_ending_rate(candidates: Sequence[str]) -> float:
    """The percentage of captions that stop on an article or a preposition, as in "a man with a"."""
    return 100 * sum(bad_ending(caption) is not None for caption in candidates) / max(len(candidates), 1)


def bad_ending(caption: str) -> str | None:
    """The last word, if it is an article or a preposition."""
    return next((word for word in words_of(caption)[-1:] if word in _BAD_ENDINGS), None)


def _bleu_counts(candidate: str, references: Sequence[str]) -> list[int]:
    counts = cook_test(candidate, cook_refs(references), eff="closest")
    return [counts["testlen"], counts["reflen"], *counts["correct"], *counts["guess"]]


def _bleu(n: int, counts: Float[np.ndarray, "... 10"]) -> Float[np.ndarray, "..."]:
    """With the official scorer's small constants, which decide the score of an image without a match."""
    ratios = (counts[..., [0, 2, 3, 4, 5]] + 1e-15) / (counts[..., [1, 6, 7, 8, 9]] + 1e-9)
    brevity, precisions = np.minimum(ratios[..., 0], 1), ratios[..., 1 : n + 1]
    return 100 * np.exp(1 - 1 / brevity) * precisions.prod(axis=-1) ** (1 / n)


def lacks_spaces(captions: Sequence[str]) -> bool:
    """Decided for a whole side, since one short caption cannot show it and both sides must be split alike."""
    phrases = [caption for caption in captions if has_unspaced_script(caption)]
    never_spaced = len(phrases) > len(captions) / 2 and not any(" " in caption.strip() for caption in phrases)
    return never_spaced or is_unspaced(" ".join(phrases))
