import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider

from reformer_jax.errors import UserError
from reformer_jax.model.inputs import END
from reformer_jax.text import tokenize
from reformer_jax.training.scst.fast import pack
from reformer_jax.training.scst.ngrams import NgramTable
from reformer_jax.training.scst.reward import cider_d, cider_reward, through_end

compiled_cider = jax.jit(cider_d)


def padded(rows, count, length):
    array = np.full((len(rows), count, length), -1, np.int32)
    for i, captions in enumerate(rows):
        for j, caption in enumerate(captions):
            array[i, j, : len(caption)] = caption
    return array


def table_of(references):
    captions = list(itertools.chain(*references))
    return NgramTable.count(
        np.array(list(itertools.chain(*captions)), np.int32),
        np.cumsum([0, *map(len, captions)]),
        np.repeat(np.arange(len(references)), list(map(len, references))),
    )


def official(candidates, references):
    def text(rows):
        return {i: [" ".join(map(str, caption)) for caption in captions] for i, captions in enumerate(rows)}

    return Cider().compute_score(text(references), text([[caption] for caption in candidates]))[1]


def ours(table, candidates, references, length):
    is_reference = np.arange(7) < np.array(list(map(len, references)))[:, None]
    rows = padded([[caption] for caption in candidates], 1, length)
    return compiled_cider(table, rows, padded(references, 7, length), is_reference)[:, 0]


captions = st.lists(st.integers(0, 3), max_size=8) | st.integers(0, 8).map(lambda count: [2] * count)


@given(st.lists(st.tuples(captions, st.lists(captions, min_size=1, max_size=7)), min_size=4, max_size=4))
def test_equals_pycocoevalcap_on_generated_captions(images):
    candidates, references = zip(
        *images, ([1, 2, 3, 1, 2, 3, 1, 2], [[1, 2, 3, 1, 2, 3, 1, 2], []]), strict=True
    )
    table = table_of(references)
    # One shape for every example, so that the reward compiles once.
    rows, starts = (
        np.pad(table.rows, [(0, 512 - len(table.rows)), (0, 0)]),
        np.resize(table.bucket_starts, 1024),
    )
    table = NgramTable(rows, starts, table.documents, fullest_bucket=16)
    np.testing.assert_allclose(
        ours(table, candidates, references, 8), official(candidates, references), atol=1e-4
    )


def test_equals_pycocoevalcap_on_real_captions(real_data):
    by_image, ids = {}, {}
    for row in json.loads((real_data / "coco_val2017" / "captions_val2017.json").read_text())["annotations"]:
        words = [ids.setdefault(word, len(ids) + 1) for word in tokenize(row["caption"])]
        by_image.setdefault(row["image_id"], []).append([*words, END][:24])
    candidates, references = zip(*[(rows[0], rows[1:]) for rows in by_image.values()][:1500], strict=True)
    expected = official(candidates, references)
    assert expected.mean() > 0.5
    np.testing.assert_allclose(ours(table_of(references), candidates, references, 24), expected, atol=1e-4)


def test_the_end_token_counts_and_what_follows_it_does_not():
    references = [[[5, 6, 7, 8, END]], [[9, 3, 2, END]], [[4, 4, 2, END]]]
    samples = through_end(
        np.array(
            [[[5, 6, 7, 8, END, END], [5, 6, 7, 8, END, 9], [5, 6, 7, 8, 11, 12], [5, 6, 7, END, END, END]]]
        )
    )
    assert samples[0, 1].tolist() == [5, 6, 7, 8, END, -1]
    whole, with_tail, unended, early = compiled_cider(
        table_of(references), samples, padded(references[:1], 1, 6), np.ones((1, 1), bool)
    )[0]
    assert whole == with_tail == pytest.approx(10)
    assert max(unended, early) < 7


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=4), min_size=3, max_size=3))
def test_samples_pack_end_to_end(rows):
    captions, owners = jax.jit(pack)(padded([rows], 3, 4))
    count = sum(map(len, rows))
    assert captions.targets[0, :count].tolist() == list(itertools.chain(*rows))
    assert captions.positions[0].tolist() == [i for row in rows for i in range(len(row))] + [-1] * (
        12 - count
    )
    assert owners[0, :count].tolist() == [i for i, row in enumerate(rows) for _ in row]


@pytest.mark.parametrize("references", [[["a dog"]], [["a dog", "a pup"], ["A pup.", "A dog."]]])
def test_the_captions_of_one_image_cannot_say_how_common_a_phrase_is(references):
    with pytest.raises(UserError, match="corpus="):
        cider_reward([["a dog"]] * len(references), references)


def test_markers_are_no_words_of_the_reward():
    candidates, references = [["a dog runs"], ["a cat"]], [["a dog runs"], ["a cat sits"]]
    marked = [[f"<start> {caption} <end>" for caption in image] for image in references]
    assert cider_reward(candidates, marked) == cider_reward(candidates, references)
