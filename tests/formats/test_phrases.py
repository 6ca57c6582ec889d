"""A phrase keeps its words and its boxes, whatever packing does to either."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, pack, read_scenes, write_scenes
from reformer_jax.data.summary import summarise
from reformer_jax.formats.parsing.report import Report
from tests.formats.files import write
from tests.formats.test_boxes import bndbox

BOXES = np.array([[10, 10, 90, 190], [60, 100, 290, 195], [200, 5, 240, 45]])
LABELS = ["girl", "pony", "sun"]
CAPTIONS = ["", unicodedata.normalize("NFD", "Zoé  rides a pony"), "Both at noon"]
PHRASES = [[], [(0, 4, [0]), (12, 18, [1])], [(0, 4, [0, 1])]]
LINKS = [("Both", ["girl", "pony"]), ("Zoé", ["girl"]), ("a pony", ["pony"])]


def scene(rows=(0, 1, 2), scale=1, **fields):
    boxes, labels = BOXES[list(rows)] * scale, [LABELS[row] for row in rows]
    return Scene(id=1, width=300 * scale, height=200 * scale, boxes=boxes, labels=labels, **fields)


LINKED = scene(captions=CAPTIONS, phrases=PHRASES, relations=[])


def links(found):
    return sorted(
        (caption[start:end], [found.annotated.labels[box] for box in boxes])
        for caption, own in zip(found.captions, found.phrases, strict=True)
        for start, end, boxes in own
    )


@given(st.permutations(range(3)), st.sampled_from([1, 0.5]))
def test_boxes_in_another_order_or_on_a_smaller_copy(tmp_path, join, rows, scale):
    write_scenes(file := tmp_path / "linked.jsonl", [LINKED])
    other, detections = scene(rows, scale, relations=[]), [scene([2], scale)]
    assert links(*join(scenes=[other], captions=file)) == LINKS
    assert links(*join(scenes=file, graphs=[other])) == LINKS
    assert links(*join(graphs=file, regions=[scene(rows, scale, features=np.eye(3))])) == LINKS
    assert links(*join(graphs=file, detections=detections)) == LINKS
    write_scenes(file, join(graphs=[LINKED], detections=detections))
    for role in ("scenes", "graphs"):
        assert links(*join(**{role: file})) == LINKS


def test_a_second_files_copy_of_a_caption_brings_its_phrases(join):
    plain = scene(captions=["Hello", "Both  at noon", unicodedata.normalize("NFD", "Zoé rides a pony")])
    (found,) = join(scenes=[plain], captions=[LINKED])
    assert len(found.captions) == 3 and links(found) == LINKS


def test_a_phrase_goes_with_any_of_its_boxes(join):
    assert links(*join(report := Report(), scenes=[scene([2, 1])], captions=[LINKED])) == LINKS[2:]
    assert any(line.startswith("phrases left out") and "(2)" in line for line in report.summary())
    assert join(scenes=[scene([2])], captions=[LINKED])[0].phrases is None


@pytest.mark.parametrize("given", [{"graphs": ""}, {"regions": "Annotations", "captions": "Sentences"}])
def test_flickr30k_entities(given, tmp_path, join):
    names = ["<name>11</name><name>13</name>", "<name>12</name><name>13</name>", "<name>99</name>"]
    things = "".join(
        f"<object>{name}{bndbox(*box + 1)}</object>" for name, box in zip(names, BOXES, strict=True)
    )
    things += "<object><name>14</name><nobndbox>0</nobndbox><scene>1</scene></object>"
    size = "<size><width>300</width><height>200</height></size>"
    write(tmp_path / "Annotations" / "36979.xml", f"<annotation>{size}{things}</annotation>")
    sentences = "[/EN#11/people A girl] rides [/EN#12/animals/other a pony] on [/EN#14/scene a beach] .\n"
    write(
        tmp_path / "Sentences" / "36979.txt", sentences + "[/EN#13/people Both] like [/EN#0/notvisual it] ."
    )
    (found,) = join(**{role: tmp_path / name for role, name in given.items()})
    assert found.captions == ("A girl rides a pony on a beach .", "Both like it .")
    assert links(found) == [("A girl", ["girl"]), ("Both", ["girl", "pony"]), ("a pony", ["pony"])]
    np.testing.assert_array_equal(found.boxes, BOXES)


def test_pack_keeps_links_and_adds_the_sure_ones_and_graphs(tmp_path):
    plain = scene(captions=["A girl riding a pony"]).replace(id=2)
    dataset = pack(tmp_path / "out", [LINKED, plain], parse_graphs=True)
    linked, parsed = read_scenes(dataset.path)
    assert links(linked) == LINKS and linked.relations == ()
    assert links(parsed) == [("A girl", ["girl"]), ("a pony", ["pony"])]
    assert [edge[:3] for edge in parsed.relations] == [(0, "riding", 1)]
    assert summarise(dataset)["splits"]["train"]["phrases"] == 5
