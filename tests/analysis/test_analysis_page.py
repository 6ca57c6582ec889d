"""The error analysis of two generated systems, as files and in Chromium."""

import base64
import csv
from xml.etree import ElementTree

import pytest
from PIL import Image

from reformer_jax.analysis.pairing import match_photos
from reformer_jax.analysis.score import score
from reformer_jax.analysis.sections import _difference
from reformer_jax.analysis.tables import as_text
from reformer_jax.boxes import with_views
from reformer_jax.formats.scene_file import write_scenes
from reformer_jax.metrics.significance import Estimate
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
def visit(browser):
    """Fails on any error, and on any request for something else."""
    page, trouble = browser.new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url)
    )
    yield lambda file: page.goto(file.as_uri()) and page
    page.close()
    assert not trouble


@pytest.fixture
def page(visit, saved):
    return visit(saved / "page.html")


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
    assert low < value == pytest.approx(100 * 25 / 26) and high == 100
    assert (difference, lowest, highest) == pytest.approx((value - 100, low - 100, 2 * value - low - 100))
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


def test_the_view_is_in_the_address(page):
    def view():
        controls = [page.input_value(f"#{name}") for name in ("query", "filter", "order")]
        return controls, ids(page), page.locator("[aria-pressed=true]").all_inner_texts()

    views = [view()]
    for act in (
        lambda: page.click("#next"),
        lambda: page.select_option("#order", "file-0"),
        lambda: page.locator("#query").press_sequentially("number1"),
        lambda: page.click("[data-name=confusions] button"),
    ):
        act()
        assert view() not in views
        views.append(view())
    page.click("nav a:text('Scores')")
    page.reload()
    for expected in reversed(views):
        page.go_back()
        assert view() == expected
    page.go_forward()
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    assert view() == views[1] and page.locator("article").first.bounding_box()["y"] < 300
    page.goto(address.partition("#")[0] + "#x?page=99&order=no&filter=<b>")
    assert view() == views[1]


def test_a_chosen_predicate_is_marked_and_escape_lets_go(page):
    page.click("[data-tag='Missed: near']")
    assert page.locator("[aria-pressed=true]").all_inner_texts() == ["near"]
    assert "near" in page.inner_text(".chosen")
    page.click(".chosen")
    page.hover(".labels button")
    page.hover("#count")
    assert page.inner_text(".predicate") == "near"
    page.keyboard.press("Escape")
    assert page.locator(".predicate, .held").count() == 0


@pytest.mark.parametrize("width", [390, 1280])
def test_focus_keeps_the_picture_in_sight(page, width):
    page.set_viewport_size({"width": width, "height": 500})
    page.focus("#order")
    for key in ["Tab"] * 10 + ["Shift+Tab"] * 9:
        page.keyboard.press(key)
        assert page.evaluate("""async () => {
            await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
            const button = document.activeElement, picture = button.closest("article").querySelector(".picture");
            const { top, bottom } = picture.getBoundingClientRect(), { x, y } = button.getBoundingClientRect();
            const under = document.querySelector("nav").getBoundingClientRect().bottom;
            const isSeen = button.contains(document.elementFromPoint(x + 5, y + 5));
            return isSeen && top >= under - 1 && bottom <= innerHeight + 1;
        }""")


def test_a_phone_gets_figures_of_its_own_width(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("[...document.querySelectorAll('.chart img')].every(i => i.currentSrc != i.src)")
    sizes = page.locator(".chart img").evaluate_all("all => all.map(i => [i.width, i.naturalWidth])")
    assert sizes and all(natural - 1 <= shown <= 366 for shown, natural in sizes)


FOUND = {
    "strawberry": ["strawberries"],
    "skies": ["sky"],
    "ski": ["skis"],
    "plan": [],
    "plane": ["planes"],
    "car": [],
    "Knives": ["knife"],
    "woman": ["women"],
    "bus": ["buses"],
    "toes": [],
    '"the skies"': ["sky"],
}
LONG = "reformer_large_with_siglip_features_and_self_critical_training_seed_"


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """Two systems with long names, whose files and photographs are in a client's folder."""
    folder = tmp_path_factory.mktemp("analysis") / "harbour lawsuit"
    words = ["strawberries", "sky", "skis", "planes", "cares", "knife", "women", "buses", "to"]
    names = [f"{folder}/{word}.jpg" for word in words] + [f"{folder}/a/1.jpg", f"{folder}/b/1.jpg"]
    blanks = [with_views(Scene(id=name, labels=["kite", "tent"], **BOXES)) for name in names]
    said = [f"the {word}" for word in [*words, "one", "other"]]
    truths = [blank.replace(captions=[text]) for blank, text in zip(blanks, said, strict=True)]
    write_scenes(folder / "references.jsonl", [*truths[:-1], blanks[-1], truths[0].replace(id="spare")])
    for seed in "01":
        write_scenes(folder / f"{LONG}{seed}.jsonl", [t.replace(caption=t.captions[0]) for t in truths])
    analysis = score(
        folder / f"{LONG}0.jsonl", folder / "references.jsonl", against=folder / f"{LONG}1.jsonl"
    )
    analysis.save(folder.parent / "page.html")
    return folder.parent / "page.html"


def test_the_search_knows_singular_and_plural(visit, private):
    page = visit(private)
    for query, words in FOUND.items():
        page.fill("#query", query)
        assert ids(page) == [f"{word}.jpg" for word in words]


def test_names_are_distinct_and_tell_no_folders(visit, private):
    assert "lawsuit" not in private.read_text(encoding="utf-8")
    page = visit(private)
    assert "references.jsonl" in page.inner_text(".note") and ids(page)[-2:] == ["a/1.jpg", "b/1.jpg"]
    assert set(page.locator(".labels button").all_inner_texts()) == {"kite", "tent"}
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".scroller, nav").evaluate_all(
        "all => all.every(e => e.scrollWidth <= e.clientWidth)"
    )
    for name in ("cider-d-by-image", "caption-length"):
        source = page.get_attribute(f"[data-name={name}] img", "src")
        legend = "".join(ElementTree.fromstring(base64.b64decode(source.partition(",")[2])).itertext())
        assert "seed_0" in legend and "seed_1" in legend


def test_a_photograph_of_the_same_name_is_not_lent(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "a/1.jpg")
    assert match_photos(tmp_path, [["b/1.jpg"], ["a/1.jpg"]]).keys() == {1}


@pytest.mark.parametrize(("images", "caption"), [(2, None), (1, "")])
def test_equal_scores_get_their_page(tmp_path, images, caption):
    texts = ["A fisherman mends his net.", "Three hens peck at corn."][:images]
    truths = [Scene(id=t, captions=[t], labels=["a", "b"], relations=[(0, "on", 1)], **BOXES) for t in texts]
    ours = [
        t.replace(caption=t.id) if caption is None else t.replace(caption="", relations=[]) for t in truths
    ]
    score(ours, truths, against=None if caption is None else ours).save(tmp_path / "page.html")
    assert (">CIDEr-D<" in (tmp_path / "page.html").read_text(encoding="utf-8")) == (images > 1)


def test_a_small_difference_shows_its_digits():
    assert [as_text(cell) for cell in _difference(Estimate(5000, 0.0, 0.0))] == ["+0.00", "1"]
    number, _ = _difference(Estimate(5000, -0.01, 0.004))
    assert (number.text, number.brackets, number.bold) == ("-0.010", "[-0.018, -0.002]", True)
