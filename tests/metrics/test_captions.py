import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from scipy import stats

from reformer_jax import Scene, UserError
from reformer_jax.formats.coco_results import write_coco_results
from reformer_jax.metrics.captions import bad_ending_rate, score_captions
from reformer_jax.metrics.significance import Tally, estimate
from reformer_jax.text import words_of

REFERENCES = [
    ["A dog runs on the grass.", "A brown dog."],
    ["Two cats sleep on a bed."],
    ["A red bus in town."],
]


def sentences(shortest):
    return st.lists(st.sampled_from("abcd"), min_size=shortest, max_size=12).map(" ".join)


@given(
    st.lists(st.tuples(sentences(0), st.lists(sentences(1), min_size=1, max_size=4)), min_size=1, max_size=6)
)
def test_cider_and_bleu_equal_pycocoevalcap(images):
    candidates, references = zip(*images, strict=True)
    corpus, each = Cider().compute_score(
        dict(enumerate(references)), {i: [c] for i, c in enumerate(candidates)}
    )
    scores = score_captions(candidates, references)
    assert ("CIDEr-D" in scores.corpus) == (len(set(map(frozenset, references))) > 1)
    assert scores.corpus.get("CIDEr-D", 0) == pytest.approx(100 * corpus, abs=1e-9)
    np.testing.assert_allclose(scores.per_image.get("CIDEr-D", 0), 100 * each, atol=1e-9)
    corpus, each = Bleu(4).compute_score(
        dict(enumerate(references)), {i: [c] for i, c in enumerate(candidates)}, verbose=0
    )
    for n in range(4):
        assert scores.corpus[f"BLEU-{n + 1}"] == pytest.approx(100 * corpus[n], rel=1e-9)
        np.testing.assert_allclose(scores.per_image[f"BLEU-{n + 1}"] / 100, each[n], rtol=1e-9)


@pytest.mark.parametrize(
    ("candidates", "references", "message"),
    [
        ("ab", [["a"], ["b"]], "candidates is 'ab'. Give a list"),
        (["a dog"], ["a dog"], r"references\[0\] is 'a dog'"),
        ([["a", "dog"]], [["a dog"]], r"candidates\[0\] is"),
        (["a", "b"], [["a"]], "2 candidates but 1 references"),
        ({"1": "a"}, {"1": ["a"]}, "candidates is a dict"),
    ],
)
def test_wrong_arguments_are_named(candidates, references, message):
    with pytest.raises(UserError, match=message):
        score_captions(candidates, references)


def test_the_interval_of_a_mean_is_students():
    values = np.random.default_rng(1).normal(50, 20, size=400)
    expected = stats.t.interval(0.95, 399, values.mean(), stats.sem(values))
    found = estimate(Tally.of_mean(np.append(values, [np.nan] * 1000)))
    assert found.interval == pytest.approx(expected)


def test_bleus_interval_is_that_of_scoring_resampled_images():
    random = np.random.default_rng(0)
    captions = [" ".join(random.choice(list("abcdef"), random.integers(2, 9))) for _ in range(120)]
    candidates, references = np.array(captions[:60]), np.array(captions[60:])[:, None]
    draws = [
        Bleu(1).compute_score(
            dict(enumerate(references[i].tolist())), dict(enumerate(candidates[i, None].tolist())), verbose=0
        )[0][0]
        for i in random.integers(60, size=(150, 60))
    ]
    found = estimate(score_captions(candidates, references).tallies["BLEU-1"])
    assert (found.value, found.error) == pytest.approx((100 * np.mean(draws), 100 * np.std(draws)), abs=0.6)


@pytest.mark.parametrize(
    "form",
    [
        "<START> {} <END>",
        "<s>{}</s><pad><pad>",
        "startseq {} endseq",
        "[CLS] {} [SEP]",
        "{}.<|endoftext|>",
        "<bos> {} <eos>",
        "<SOS> {} <EOS>",
        "start {} end",
        "sos {} eos",
    ],
)
def test_markers_are_no_words(form):
    plain = ["a dog runs on", "two cats on a <unk>", "the end"]
    marked = list(map(form.format, plain))
    expected = score_captions(plain, REFERENCES).corpus
    assert score_captions(marked, REFERENCES).corpus == expected
    assert score_captions(plain, [list(map(form.format, each)) for each in REFERENCES]).corpus == expected
    assert bad_ending_rate(marked) == bad_ending_rate(plain) > 0


def test_words_that_only_look_like_markers_count():
    assert words_of("start of a race, with a Canon EOS") == "start of a race with a canon eos".split()  # noqa: SIM905
    assert words_of("a <unk> at the end") == ["a", "<unk>", "at", "the", "end"]


def test_case_and_punctuation_do_not_count():
    scores = score_captions(["two cats, sleep on a BED", "a red bus in town"], REFERENCES[1:])
    perfect = {"BLEU-1": 100, "BLEU-2": 100, "BLEU-3": 100, "BLEU-4": 100, "ROUGE-L": 100, "CIDEr-D": 1000}
    assert scores.corpus == pytest.approx(perfect)


@pytest.mark.parametrize("first", ["a\ndog", "a\rdog", "a\u2028dog", "a ||| dog", "", "..."])
def test_an_odd_caption_moves_no_other_images_score(first):
    rest = ["two cats on a bed", "a bus in town"]
    plain, odd = (score_captions([caption, *rest], REFERENCES).per_image for caption in ("a dog", first))
    for name in plain:
        np.testing.assert_array_equal(odd[name][1:], plain[name][1:])


@pytest.mark.parametrize("copies", [1, 3])
def test_one_image_has_no_cider(copies):
    scores = score_captions(REFERENCES[1] * copies, REFERENCES[1:2] * copies)
    assert scores.corpus.keys() == scores.of_image(0).keys() == {*(f"BLEU-{n}" for n in "1234"), "ROUGE-L"}


@pytest.mark.parametrize("references", [[], [[]], [["a dog"], []], [["."]]])
def test_references_are_required(references):
    with pytest.raises(UserError, match="no reference captions"):
        score_captions(["a dog"] * len(references), references)


def test_bad_endings():
    assert bad_ending_rate(["A man with a.", "a cat sitting on", "a man with a hat", ""]) == 50
    assert bad_ending_rate([]) == 0


def paired_t_test(first, second):
    return estimate(Tally.of_mean(first), Tally.of_mean(second)).test


def test_t_test_equals_scipy():
    first, second = np.random.default_rng(0).normal(size=(2, 30))
    first[[3, 7]] = second[[3, 7]] = np.nan
    expected = stats.ttest_rel(first, second, nan_policy="omit")
    test = paired_t_test(first, second)
    assert (test.images, test.t, test.p) == pytest.approx((28, expected.statistic, expected.pvalue))


def test_t_test_without_spread_or_images():
    values = np.arange(3.0)
    assert paired_t_test(values, values) == (3, 0, 0, 1)
    assert paired_t_test(values + 1, values) == (3, 1, None, 0)
    assert paired_t_test(values[1:2], values[:1]) == (1, 1, None, None)


def captioned(image_id, caption="un café"):
    return Scene(id=image_id, width=9, height=9, caption=caption)


def test_coco_results_have_integer_ids(tmp_path):
    ids = [1, "2", "000000000003.jpg", "val2014/COCO_val2014_000000000004.jpg"]
    write_coco_results(map(captioned, ids), tmp_path / "results.json")
    expected = [{"image_id": number, "caption": "un café"} for number in (1, 2, 3, 4)]
    assert json.loads((tmp_path / "results.json").read_text()) == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (captioned("holiday_2.jpg"), "has no COCO id"),
        (captioned("0001.jpg"), "both have the COCO id 1"),
        (captioned(2, None), "no predicted caption"),
    ],
)
def test_coco_results_are_whole_or_absent(tmp_path, second, message):
    with pytest.raises(UserError, match=message):
        write_coco_results([captioned(1), second], tmp_path / "results.json")
    assert not list(tmp_path.iterdir())
