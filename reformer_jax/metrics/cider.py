"""CIDEr-D (Vedantam et al. 2015) on sparse matrices. It equals pycocoevalcap's, which is slow on a split."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from scipy import sparse

_LONGEST_NGRAM = 4
_LENGTH_SIGMA = 6.0


def cider_d(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> Float[np.ndarray, " images"]:
    """Each image's score, from 0 to 10, for captions of space-separated tokens."""
    images = len(candidates)
    # Rows are the candidates and then all references. Candidate `image_of[r]` is compared with reference r.
    sentences = [caption.split() for group in (candidates, *references) for caption in group]
    image_of = np.repeat(np.arange(images), [len(group) for group in references])
    membership = sparse.csr_array((np.ones(len(image_of)), (image_of, np.arange(len(image_of)))))

    similarity = np.zeros(len(image_of))
    for counts in _ngram_counts(sentences):
        document_frequency = ((membership @ counts[images:]) > 0).sum(axis=0)
        counts.data *= np.log(images / np.maximum(document_frequency, 1))[counts.indices]
        norms = np.sqrt((counts * counts).sum(axis=1))
        norms[norms == 0] = 1
        clipped = counts[image_of].minimum(counts[images:])
        similarity += (clipped * counts[images:]).sum(axis=1) / (norms[image_of] * norms[images:])

    lengths = np.array([len(words) for words in sentences])
    penalty = np.exp(-((lengths[image_of] - lengths[images:]) ** 2) / (2 * _LENGTH_SIGMA**2))
    return 10 / _LONGEST_NGRAM * (membership @ (similarity * penalty)) / membership.sum(axis=1)


def _ngram_counts(sentences: Sequence[Sequence[str]]) -> Iterator[sparse.csr_array]:
    """For each n, how often each sentence holds each n-gram."""
    numbers: dict[str, int] = {}
    words = np.array(
        [numbers.setdefault(word, len(numbers)) for words in sentences for word in words], np.int64
    )
    rows = np.repeat(np.arange(len(sentences)), [len(words) for words in sentences])
    ngrams = np.zeros_like(words)
    for extra in range(_LONGEST_NGRAM):
        # An n-gram's number comes from that of its first n - 1 words and its last word.
        last_words = words[extra:]
        starts = len(last_words)
        known, ngrams = np.unique(ngrams[:starts] * len(numbers) + last_words, return_inverse=True)
        whole = rows[:starts] == rows[extra:]
        entries = np.ones(whole.sum()), (rows[:starts][whole], ngrams[whole])
        yield sparse.csr_array(entries, shape=(len(sentences), len(known)))
