"""The page in Chromium. What is lit is judged from screenshots."""

import dataclasses
import io
import itertools

import numpy as np
import pytest
from PIL import Image

from reformer_jax.boxes import with_views
from reformer_jax.figures.gallery import Gallery
from reformer_jax.figures.layout import Rect

WORD, RELATION, TAG = '[data-word="{}"]', '.rj-graph [data-relation="{}"] text', '.rj-tag[data-box="{}"]'


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page of explanations, or given HTML, and fails on any error or request for something else."""
    page, file, trouble = (
        browser.new_page(viewport={"width": 1280, "height": 900}),
        tmp_path / "page.html",
        [],
    )
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))

    def open_page(*explanations, html=None):
        gallery = Gallery(html=file)
        for explanation in explanations:
            gallery.add(explanation)
        gallery.finish()
        if html:
            file.write_text(f'<meta charset="utf-8">{html}', encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert not trouble


def brightness(page, figure=0):
    """Of the blue channel, from 0 to 1, at a spot within the person, horse, hat and bird, and outside all."""
    shot = page.locator(".rj-picture").nth(figure).screenshot(animations="disabled")
    image = np.asarray(Image.open(io.BytesIO(shot)))[..., 2] / 255
    return np.array([image[y, x] for x, y in [(130, 170), (400, 330), (440, 85), (80, 380), (300, 100)]])


def clarity(page, figure=0):
    """Of the four objects, from 0, as dark as their surroundings, to 1."""
    *objects, outside = brightness(page, figure)
    assert outside < 0.4
    return pytest.approx((np.array(objects) - outside) / (1 - outside), abs=0.03)


def test_pointing_lights_relations_and_attention(show, rider):
    page = show(rider)
    assert brightness(page).min() > 0.98
    page.hover(RELATION.format(0))
    assert clarity(page) == [1, 1, 0, 0]
    page.hover(RELATION.format(1))
    assert clarity(page) == [1, 0, 1, 0]
    page.hover(WORD.format(1))
    assert clarity(page) == [1, 0.5, 0, 0]
    assert page.inner_text(".rj-status") == "“person” attends to person (60%), horse (30%), scene (10%)"
    page.hover(WORD.format(2))
    assert clarity(page) == [0, 0.25, 0, 1]
    page.locator(".rj-picture").hover(position={"x": 400, "y": 330})
    assert clarity(page) == [0.25 / 0.6, 0.25, 1, 0]
    page.mouse.move(0, 0)
    assert brightness(page).min() > 0.98


def test_what_is_not_drawn_is_listed_and_can_be_lit(show, rider):
    page = show(rider)
    assert "3 of 5 boxes and 2 of 3 relations" in page.inner_text("summary")
    page.click("summary")
    page.get_by_text("bird → near → horse").hover()
    assert clarity(page) == [0, 1, 0, 1]


def test_the_keyboard_reaches_everything_and_a_choice_can_be_held(show, rider):
    page, readings = show(rider), set()
    for _ in range(3 + 3 + 2):
        page.keyboard.press("Tab")
        readings.add(page.inner_text(".rj-reading").split(" attends")[0])
    assert readings == {
        *("“a”", "“person”", "“riding”", "person", "horse", "hat"),
        *("person → riding → horse (0.90)", "person → wearing → hat (0.60)"),
    }
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    assert "wearing" in page.inner_text(".rj-reading")
    page.keyboard.press("Escape")
    assert page.inner_text(".rj-reading") == ""
    page.click(WORD.format(1))
    page.mouse.move(0, 0)
    assert page.inner_text(".rj-reading").startswith("“person”")


def lit(page):
    """The caption's lit letters, the picture's lit boxes, and the lit edges."""
    texts = [".rj-caption .rj-lit", ".rj-tag.rj-lit", ".rj-graph [data-relation].rj-lit"]
    words, boxes, edges = (page.locator(selector).all_text_contents() for selector in texts)
    return "".join(words), sorted(boxes), edges


def test_a_phrase_a_box_and_an_edge_each_light_the_other_two(show, linked):
    page = show(linked)
    assert page.inner_text(".rj-caption") == linked.scene.caption
    for word, box in ((1, 1), (4, 2)):
        colour = page.locator(WORD.format(word)).evaluate("word => getComputedStyle(word).color")
        assert colour == page.locator(f"{TAG.format(box)} rect").evaluate("tag => getComputedStyle(tag).fill")
    page.hover(WORD.format(4))
    assert lit(page) == ("the (white) horse", ["horse"], ["riding"]) and clarity(page) == [0, 1, 0, 0]
    assert page.inner_text(".rj-reading").startswith("“the (white) horse” is horse. “(white)” attends to")
    page.hover('.rj-graph [data-box="1"]')
    assert lit(page) == ("A person", ["person"], ["riding", "wearing"])
    page.hover(RELATION.format(0))
    assert lit(page) == ("A personthe (white) horse", ["horse", "person"], ["riding"])
    page.hover(RELATION.format(1))
    assert lit(page) == ("A person", ["hat", "person"], ["wearing"])


def test_each_word_has_its_own_attention_where_a_phrase_ends_within_one(show, linked):
    scene = linked.scene.replace(caption="A farmer's horse, (white)", caption_phrases=[(0, 8, [1])])
    page = show(dataclasses.replace(linked, scene=scene, word_attention=np.eye(5)[[0, 1, 2, 3]]))
    for index, (word, box) in enumerate(zip(scene.caption.split(), scene.labels, strict=False)):
        page.locator(WORD.format(index)).last.hover()
        assert page.inner_text(".rj-reading").endswith(f"“{word}” attends to {box} (100%)")


def test_escape_releases_a_clicked_node_and_the_chosen_predicate_is_marked(show, rider):
    page = show(rider)
    page.click('.rj-graph [data-box="2"]')
    page.mouse.move(0, 0)
    assert page.inner_text(".rj-reading").startswith("horse")
    page.keyboard.press("Escape")
    assert page.inner_text(".rj-reading") == ""
    page.click(RELATION.format(1))
    page.mouse.move(0, 0)
    patches = page.locator(".rj-graph [data-relation] rect")
    other, chosen = patches.evaluate_all("all => all.map(patch => getComputedStyle(patch).fill)")
    assert (other, chosen) == ("rgb(245, 247, 250)", "rgb(255, 216, 77)")


@pytest.mark.parametrize("window", [(1280, 720), (390, 664)])
def test_the_lists_are_one_tab_stop_and_focus_keeps_the_picture_in_sight(show, rider, window):
    many = rider.scene.replace(
        relations=[*rider.scene.relations, *((4, f"p{i}", 2, 0.01) for i in range(60))]
    )
    page = show(dataclasses.replace(rider, scene=many), rider)
    page.set_viewport_size({"width": window[0], "height": window[1]})
    page.evaluate("document.querySelector('details').open = true")
    in_sight = """() => {
        const focus = document.activeElement, figure = focus.closest('.rj-figure');
        const shown = part => {
            const {top, bottom, height} = part.getBoundingClientRect();
            return (Math.min(bottom, innerHeight) - Math.max(top, 0)) / height;
        };
        return [shown(focus), shown(figure.querySelector('.rj-picture')), focus.textContent];
    }"""
    stops = []
    for key in [*["Tab"] * 10, "ArrowRight", "End", "Tab", *["Shift+Tab"] * 10]:
        page.keyboard.press(key)
        focus, picture, text = page.evaluate(in_sight)
        assert focus > 0.95 and picture > 0.7, text
        stops.append(text)
    assert stops[9:14] == ["scene (1.00)", "person (0.99)", "bird → p59 → horse (0.01)", "a", stops[11]]


def test_on_a_phone_labels_are_legible_whole_and_apart(show, linked):
    scene = linked.scene.replace(labels=["scene", "tennis player", "horse", "baseball glove", "bird"])
    page = show(dataclasses.replace(linked, scene=scene))
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_selector(".rj-tag[transform]")
    measure = """text => {
        const room = text.closest('svg').getBoundingClientRect(), own = text.getBoundingClientRect();
        const inside = ['left', 'top'].every(side => own[side] >= room[side] - 1)
            && ['right', 'bottom'].every(side => own[side] <= room[side] + 1);
        return [text.getAttribute('font-size') * text.getScreenCTM().a, inside];
    }"""
    page.hover(WORD.format(2))
    sizes, inside = zip(*(text.evaluate(measure) for text in page.locator("svg text").all()), strict=True)
    assert min(sizes) >= 12 and all(inside) and page.locator(".rj-marks text").count() == 4
    tags = [Rect(**tag.bounding_box()) for tag in page.locator(".rj-tag rect").all()]
    assert not any(a.overlap(b) > 1 for a, b in itertools.combinations(tags, 2))
    page.hover(WORD.format(4))
    assert page.locator(".rj-status").evaluate(
        "s => s.scrollWidth <= s.clientWidth && s.scrollHeight <= s.clientHeight"
    )


def test_views_are_not_listed_as_boxes(show, rider, explained):
    scene = with_views(
        rider.scene.replace(
            boxes=rider.scene.boxes[1:], labels=rider.scene.labels[1:], scores=None, relations=[]
        )
    )
    page = show(explained(scene))
    assert page.locator(".rj-lists button").all_text_contents() == ["person", "horse", "hat", "bird"]
    assert "4 of 4 boxes" in page.inner_text("summary") and "No graph: " in page.inner_text(".rj-note")
    page.hover(WORD.format(0))
    assert page.inner_text(".rj-reading").startswith(
        "“a” attends to the picture as a whole (60%), person (10%)"
    )


def test_a_box_layout_is_tinted_by_attention(show, rider):
    page = show(type(rider)(rider.scene, rider.word_attention, rider.box_attention))
    page.hover(WORD.format(2))
    person, horse, _, bird, outside = brightness(page)
    assert bird < horse < person <= outside


def test_names_stay_text_and_fit(show, rider, explained):
    name = "</script></svg><b>&amp;\"'"
    scene = rider.scene.replace(
        id=f"</title>{name}写真",
        caption=f"{name} собака",
        labels=["scene", name, "ഒരു സൈക്കിൾ " * 5, "<i>", name],
        relations=[[1, name, 2, 0.9], [1, "<u>", 3, 0.9]],
    )
    page = show(explained(scene))
    assert page.title() == page.inner_text("h2") == scene.id
    assert page.inner_text(".rj-caption").strip() == scene.caption
    page.hover(RELATION.format(0))
    assert page.inner_text(".rj-reading").startswith(f"{name} → {name} → ")
    page.hover(TAG.format(3))
    assert page.locator("b, i, u").count() == 0
    assert page.locator("svg text", has_text="<i>").count() == 3
    fits = "t => t.getBBox().width <= t.previousSibling.getBBox().width"
    assert page.evaluate(f"[...document.querySelectorAll('svg text')].every({fits})")


def test_a_long_page_works_at_its_end_on_a_phone_and_in_print(show, rider, explained):
    bare = rider.scene.replace(id="x" * 300, boxes=[], labels=None, scores=None, relations=None)
    page = show(*[explained(bare), explained(rider.scene.replace(caption=None))] * 6, rider)
    page.locator(".rj-figure").last.scroll_into_view_if_needed()
    page.locator(WORD.format(1)).last.click()
    assert clarity(page, 12) == [1, 0.5, 0, 0]
    page.locator(WORD.format(0)).first.hover()
    assert page.inner_text(".rj-reading") == "“a” attends to nothing"
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.emulate_media(media="print")
    assert not page.locator(".rj-hint").last.is_visible()


def test_outputs_of_a_notebook_share_a_page_and_leave_it_alone(show, rider):
    page = show(html=f"<h2>Notes</h2>{rider._repr_html_()}{rider._repr_html_()}")
    assert page.evaluate("getComputedStyle(document.querySelector('h2')).fontWeight") == "700"
    page.locator(WORD.format(1)).first.click()
    page.locator(WORD.format(2)).last.click()
    assert clarity(page, 0) == [1, 0.5, 0, 0]
    assert clarity(page, 1) == [0, 0.25, 0, 1]
