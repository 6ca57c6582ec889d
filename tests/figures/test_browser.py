"""The page in Chromium. What is lit is judged from screenshots."""

import io

import numpy as np
import pytest
from PIL import Image

from reformer_jax.figures.gallery import Gallery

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
