import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.tokenizer import ptbtokenizer

from reformer_jax.config import ModelConfig
from reformer_jax.model.card import Card
from reformer_jax.text import tokenize

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="the official tokenizer needs Java")

CASES = {
    "A man, a plan; a canal!": "a man a plan a canal",
    "The dog's bowl isn't the dogs' bowl.": "the dog 's bowl is n't the dogs bowl",
    "He can't, won't and cannot; I'M gonna": "he ca n't wo n't and can not i 'm gon na",
    "A 'No Parking' sign and a \"STOP\" sign...": "a no parking sign and a stop sign",
    "Fruit (apples) [raw] {two}": "fruit -lrb- apples -rrb- -lsb- raw -rsb- -lcb- two -rcb-",
    "Mr. Li on Main St. at 5 p.m. in the U.S.": "mr. li on main st. at 5 p.m. in the u.s.",
    "Bus No. 5 says no. Ill. is ill.": "bus no. 5 says no ill. is ill",
    "J. Smith has plan B. The end": "j. smith has plan b the end",
    "A 10-year-old's black/white t-shirt -- new": "a 10-year-old 's black/white t-shirt new",
    "$5.00 is 50% of 1,000 at 5:30pm, 1/2 off": "$ 5.00 is 50 % of 1,000 at 5:30 pm 1/2 off",
    "AT&T in b&w &amp; more": "at&t in b & w & more",
    "rock'n'roll at six o'clock in the '50s, ma'am": "rock 'n' roll at six o'clock in the '50s ma'am",
    "sink,toilet.tub and a t.v, too": "sink toilet.tub and a t.v too",
    "see www.example.com or me@example.org #now": "see www.example.com or me@example.org #now",
    "Café NAÏVE Привет 東京 हिन्दी ภาษาไทย": "café naïve привет 東京 हिन्दी ภาษาไทย",
    "“It\u2019s” ½ — done… 😀": "it 's 1/2 done",
    "one ||| two": "one | | | two",
    " . ": "",
}


def official(captions):
    """What pycocoevalcap's wrapper runs, without its temporary file in the install."""
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    text = "".join(" ".join(caption.splitlines()) + "\n" for caption in captions)
    lines = subprocess.run(
        [*command, "-encoding", "utf-8"], input=text, capture_output=True, encoding="utf-8", check=True
    ).stdout.splitlines()
    return [
        " ".join(w for w in line.rstrip().split(" ") if w not in ptbtokenizer.PUNCTUATIONS) for line in lines
    ]


@pytest.mark.parametrize(("caption", "expected"), CASES.items())
def test_tokens(caption, expected):
    assert tokenize(caption) == expected.split()


@needs_java
def test_the_cases_are_the_official_tokenizers():
    assert official(CASES) == list(CASES.values())


@needs_java
def test_real_captions_get_the_official_tokens(real_data):
    captions = [
        line.split("\t")[1] for line in (real_data / "flickr8k/Flickr8k.token.txt").read_text().splitlines()
    ]
    for name in ("coco_karpathy_test/references.json", "coco_val2017/captions_val2017.json"):
        captions += [row["caption"] for row in json.loads((real_data / name).read_text())["annotations"]]
    captions += [
        row["caption"]
        for row in json.loads((real_data / "coco_karpathy_test/puret_results.json").read_text())
    ]
    pairs = zip(captions, official(captions), strict=True)
    different = [caption for caption, tokens in pairs if " ".join(tokenize(caption)) != tokens]
    print(f"{len(different)} of {len(captions)} captions differ:", *different, sep="\n")
    assert all("3/4" in caption for caption in different)


@given(st.text() | st.text("ab1 .,'-&;\n\r\xa0\u2028|"))
def test_any_text_gives_tokens_without_white_space(text):
    tokens = tokenize(text)
    assert " ".join(tokens).split() == tokens


@given(
    st.lists(st.sampled_from(["Dog", "man's", "can't", "cannot", "(St.)", "t-shirt,", "3.5", "été.", "$5"]))
)
def test_joined_tokens_tokenize_to_themselves(words):
    tokens = tokenize(" ".join(words))
    assert tokenize(" ".join(tokens)) == tokens


WORDS = "a farmer 's is n't ca can not gon na -lrb- -rrb- -lsb- -rsb- $ 5 % u.s. :-rrb- 3-d = UNK".split()  # noqa: SIM905


@given(st.lists(st.sampled_from(range(2, 1 + len(WORDS))) | st.just(1), max_size=8))
def test_a_written_caption_has_the_same_ids_and_the_same_words_for_the_scorer(ids):
    card = Card(ModelConfig(), words=tuple(WORDS[:-1]))
    caption = card.caption_text(ids)
    assert "-lrb-" not in caption and "-rrb-" not in caption
    assert card.caption_ids(caption) == ids
    assert tokenize(caption) == [WORDS[i - 2].lower() for i in ids]


@pytest.mark.parametrize(
    ("caption", "vocabulary"),
    [
        ("the dog's bowl [red] isn't 50% off at $5", ""),
        ("一只小狗在草地上跑", ""),
        ("一 只 小狗 在 草地 上 跑", "奔跑 男人"),
    ],
)
def test_captions_come_back_as_they_were_written(caption, vocabulary):
    card = Card(ModelConfig(), words=tuple({*tokenize(caption), *vocabulary.split()}))
    assert card.caption_text(card.caption_ids(caption)) == caption
