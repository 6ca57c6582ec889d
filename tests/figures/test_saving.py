import dataclasses
import io
import logging

import numpy as np
import pytest
from PIL import Image, ImageColor

from reformer_jax.errors import UserError
from reformer_jax.figures import fonts, layout
from reformer_jax.figures.gallery import Gallery
from reformer_jax.scene import Scene


def pixels(explanation):
    return np.asarray(Image.open(io.BytesIO(explanation._repr_png_())))


def extent(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def test_a_box_is_drawn_around_its_part_of_the_photograph(explained):
    photo = Image.new("RGB", (3000, 2000), (0, 0, 0))
    photo.paste((255, 0, 0), (500, 300, 1500, 900))
    scene = Scene(id=1, width=3000, height=2000, boxes=[[500, 300, 1500, 900]], labels=["red"])
    image = pixels(explained(scene, photo))
    red, outline = (
        extent((image == c).all(axis=-1)) for c in ((255, 0, 0), ImageColor.getrgb(layout.COLOURS[0]))
    )
    assert np.allclose(red[2:] - red[:2], [400, 240], atol=12)
    assert np.allclose(outline[[0, 2, 3]], red[[0, 2, 3]], atol=8)  # The tag sits on top.


@pytest.mark.parametrize(
    "changes",
    [
        {"boxes": [], "labels": None, "scores": None, "relations": []},
        {"labels": None, "scores": None, "relations": None, "caption": None},
        {"caption": "", "scores": [-1, -2, 0, 0, 0], "labels": [""] * 5},
        {"width": 100_000, "height": 1, "boxes": [[7, 7, 7, 7]] * 5},
        {"id": "\udcff\0\uffff<&" * 40, "caption": "</text> " + "x" * 400},
    ],
)
def test_odd_scenes_save_in_both_formats(rider, explained, changes, tmp_path):
    explanation = explained(rider.scene.replace(**changes))
    explanation.save(tmp_path / "new" / "x.PNG")
    explanation.save(str(tmp_path / "x.html"))
    image = np.asarray(Image.open(tmp_path / "new" / "x.PNG"))
    assert (image[:, -30:] == 255).all() and (image[-30:] == 255).all(), "something ran into the margin"
    assert (tmp_path / "x.html").read_text(encoding="utf-8").count("<section") == 1


def test_a_phrase_has_the_colour_of_its_box(linked):
    caption = pixels(linked)[90:170]
    person, horse = (
        extent((caption == ImageColor.getrgb(linked.figure.picture.tags[box].fill)).all(axis=-1))
        for box in (1, 2)
    )
    assert person[2] - person[0] > 150 and horse[0] - person[2] > 100, "an unlinked word lies between them"


def test_photographs_of_one_name_get_titles_and_files_of_their_own(explained, tmp_path):
    gallery = Gallery(tmp_path / "page.html", tmp_path)
    for image_id in ("/clients/first/x.jpg", "/clients/second/x.jpg"):
        gallery.add(explained(Scene(id=image_id, width=100, height=1)))
    gallery.finish()
    titles = {path.name: Image.open(path).info["Title"] for path in tmp_path.glob("*.png")}
    assert titles == {"x.jpg.png": "x.jpg", "x.jpg-2.png": "x.jpg (2)"}
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert ">x.jpg<" in page and ">x.jpg (2)<" in page and "clients" not in page


def test_other_alphabets_are_drawn_as_letters(rider):
    one, other = (dataclasses.replace(rider, scene=rider.scene.replace(caption=c)) for c in ("აბგ", "დევ"))
    assert not np.array_equal(pixels(one), pixels(other))


def test_letters_that_no_font_has_are_reported(monkeypatch, caplog):
    monkeypatch.setattr(fonts, "_logger", logging.getLogger("fonts"))
    monkeypatch.setattr(fonts, "_letters", lambda file: frozenset(range(128)))
    fonts.families_for("a dog")
    assert not caplog.text
    fonts.families_for("a 犬")
    assert "'犬'" in caplog.text


def test_save_replaces_its_own_pictures_but_no_photograph(rider, tmp_path):
    rider.save(tmp_path / "figure.png")
    rider.save(tmp_path / "figure.png")
    rider.photo.save(tmp_path / "photo.png")
    with pytest.raises(UserError, match="is a photograph"):
        rider.save(tmp_path / "photo.png")
    with pytest.raises(UserError, match=r"\.png or \.html"):
        rider.save(tmp_path / "figure.pdf")


def test_any_id_gets_a_file_of_its_own_inside_the_folder(rider, explained, tmp_path):
    rider.photo.save(tmp_path / "mine.png")
    gallery = Gallery(png=tmp_path)
    ids = ["a.jpg", "a.jpg", "A.JPG", "../a", "/a", "..", "\udcff\0", "犬" * 300, "犬" * 301, 7, "7", "mine"]
    for image_id in ids:
        gallery.add(explained(Scene(id=image_id, width=100, height=1)))
    assert len(list(tmp_path.iterdir())) == len(ids) + 1
