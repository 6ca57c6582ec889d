"""The error analysis of two generated systems, as files and in Chromium."""

import csv
from xml.etree import ElementTree

import pytest
from PIL import Image

from reformer_jax.analysis.score import score
from reformer_jax.scene import Scene

MARKUP = "</script><!--<b>&amp;$\\x{$"
BOXES = {"width": 200, "height": 100, "boxes": [[20, 10, 100, 50], [100, 50, 200, 100]]}


def systems(images=25):
    """The first calls image 3's dog a cat and has "on" for "near". The second ends image 5 badly."""
    truths, firsts, seconds = [], [], []
    for n in range(images):
        blank = Scene(id=n, labels=["person", "dog"], **BOXES)
        caption = f"a man walks dog number{n} in town"
        truths.append(blank.replace(captions=[caption], relations=[(0, "near" if n == 3 else "on", 1)]))
        firsts.append(
            blank.replace(caption="a man and Cats" if n == 3 else caption, relations=[(0, "on", 1, 0.9)])
        )
        seconds.append(truths[-1].replace(caption="a catcher with a" if n == 5 else caption))
    odd = {
        "id": MARKUP,
        "labels": [MARKUP, "cat"],
        "relations": [(0, MARKUP, 1)],
        "caption": f"{MARKUP} 写真です",
    }
    odd = Scene(captions=[f"{MARKUP} a"], **odd, **BOXES)
    return [*truths, odd], [*firsts, odd], [*seconds, odd]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    (folder / "photos").mkdir()
    Image.new("RGB", (200, 100), "red").save(folder / "photos" / "COCO_val2014_000000000003.jpg")
    (folder / "photos" / "4.jpg").write_text("damaged")
    truths, firsts, seconds = systems()
    analysis = score(firsts, truths, against=seconds)
    analysis.save(folder / "page.html", photos=folder / "photos")
    analysis.save_figures(folder / "figures")
    analysis.save_tables(folder / "tables")
    return folder


@pytest.fixture
def page(browser, saved):
    """Fails on any error, and on any request for something else."""
    page, url, trouble = browser.new_page(), (saved / "page.html").as_uri(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith((url, "data:")) or trouble.append(request.url))
    page.goto(url)
    yield page
    page.close()
    assert not trouble


def ids(page):
    return [title.removeprefix("Image ") for title in page.locator("article h3").all_inner_texts()]


def test_the_files_hold_the_mistakes(saved):
    def rows(name):
        return list(csv.reader((saved / "tables" / f"{name}.csv").read_text(encoding="utf-8").splitlines()))[
            1:
        ]

    assert rows("confusions") == [["near", "on", "1", "0"]]
    assert rows("invented-objects") == [["cat", "1", "1", "0", "0"]]
    assert rows("bad-endings") == [["a", "0", "1", "1"]]
    assert rows("recall-by-predicate")[::2] == [["on", "24", "100.0", "100.0"], ["near", "1", "0.0", "100.0"]]
    assert len(rows("images")) == 26
    scores = {name: [float(value or "nan") for value in values] for name, *values in rows("scores")}
    value, low, high, *_, difference, lowest, highest, _ = scores["R@50"]
    assert low < value == pytest.approx(100 * 25 / 26) and value < high < 100
    assert (difference, lowest, highest) == pytest.approx((value - 100, low - 100, high - 100))
    assert MARKUP in ElementTree.parse(saved / "figures" / "recall-by-predicate.svg").getroot().itertext()
    for figure in (saved / "figures").glob("*.svg"):
        content = figure.with_suffix(".pdf").read_bytes()
        assert content.startswith(b"%PDF") and b"/Type3" not in content


def test_images_are_sorted_searched_and_filtered(page):
    assert (ids(page)[0], len(ids(page))) == ("5", 20)
    page.select_option("#order", "lead-1")
    assert ids(page)[0] == "3"
    assert page.locator(".invented").all_inner_texts() == ["Cats"]
    assert (
        page.locator("article img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 200
    )
    assert page.locator(".truth button").first.inner_text().split("\n")[1:] == ["✗ “on”", "✓ rank 1"]
    for query, expected in {
        "cat man": ["3"],
        "number7 man": ["7"],
        '"man number7"': [],
        "写真": [MARKUP],
        "(": [],
    }.items():
        page.fill("#query", query)
        assert ids(page) == expected
    page.fill("#query", "cat man")
    page.select_option("#place", "truth")
    assert ids(page) == []
    page.click("[data-name=bad-endings] button")
    assert ids(page) == ["5"]


def test_the_keyboard_is_enough(page):
    page.locator("[data-name=recall-by-predicate] button").first.focus()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    assert ids(page) == ["3"]
    for key in ("/", *["Tab"] * 5, "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator(".tag").all_inner_texts() == ["dog"]
    picture, box = page.locator(".picture").bounding_box(), page.locator(".box").bounding_box()
    assert (box["x"] - picture["x"], box["height"]) == pytest.approx(
        (picture["width"] / 2, picture["height"] / 2), abs=1
    )
    page.keyboard.press("Tab")
    assert page.inner_text(".predicate") == "on"
    page.select_option("#filter", "")
    page.press("#next", "Enter")
    assert page.inner_text("#count").startswith("21 to 26 of 26")


def test_text_stays_text_and_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.fill("#query", "amp")
    assert ids(page) == [MARKUP]
    assert page.locator(".caption").first.inner_text() == f"{MARKUP} 写真です"
    assert page.locator("b").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    with page.expect_download() as download:
        page.click("[data-name=confusions] a:text('CSV')")
    assert "near,on,1,0" in download.value.path().read_text()
