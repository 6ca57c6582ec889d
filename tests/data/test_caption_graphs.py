import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, pack
from reformer_jax.data.caption_graphs import with_graph, with_phrases
from reformer_jax.data.corpus import Corpus

# Two people alike in size, of whom the second is on the horse and in the hat. The dog is far from all.
PARK = Scene(
    id=1,
    width=100,
    height=100,
    boxes=[[0, 0, 10, 40], [40, 10, 50, 50], [30, 30, 70, 70], [42, 8, 48, 14], [90, 90, 99, 99]],
    labels=["person", "person", "horse", "hat", "Dog"],
)


def links(caption, scene=PARK):
    (phrases,) = with_phrases(scene.replace(captions=[caption])).phrases or [()]
    return {caption[start:end]: boxes for start, end, boxes in phrases}


def test_only_sure_links_are_derived():
    assert links("A man on a black and white pony, near the puppy.") == {
        "a black and white pony": (2,),
        "the puppy": (4,),
    }
    assert links("Two people and a giraffe") == {"Two people": (0, 1)}
    assert links("a horse cart in a dog park") == {}


def test_a_box_far_larger_than_its_namesakes_is_the_one_meant():
    assert links("a man", PARK.replace(boxes=[[0, 0, 2, 2], *PARK.boxes[1:]])) == {"a man": (1,)}


def test_what_people_annotated_stays():
    scene = PARK.replace(captions=["a man riding a horse"], phrases=[[]], relations=[])
    assert with_graph(with_phrases(scene)) is scene


@pytest.mark.parametrize(
    ("caption", "relations"),
    [
        ("A man rides a horse.", [(1, "riding", 2)]),
        ("a woman in a hat is sitting on a brown horse", [(1, "wearing", 3), (1, "sitting on", 2)]),
        ("a horse next to a dog", [(2, "next to", 4)]),
        ("a man holding a dog", []),  # Their boxes do not touch.
        ("a man and a horse", []),
        ("a cart behind a man pulling a horse", []),
    ],
)
def test_relations_are_tied_to_the_boxes_that_fit(caption, relations):
    assert [
        relation[:3] for relation in with_graph(PARK.replace(captions=[caption])).relations or ()
    ] == relations


def test_beside_detections_the_true_boxes_are_meant():
    scene = Scene(id=1, width=100, height=100, captions=["a man riding a horse"], truth=PARK)
    assert with_graph(scene).truth.relations[0][:3] == (1, "riding", 2)
    assert with_phrases(scene).phrases[0][0].boxes == (2,)


@given(st.lists(st.sampled_from(["a", "dog", "horses", "riding", "on", "and", ",", "İ", "  ", "men"])))
def test_phrases_never_overlap(words):
    scene = with_graph(with_phrases(PARK.replace(captions=[" ".join(words)])))
    places = [place for start, end, _ in (scene.phrases or [()])[0] for place in (start, end)]
    assert places == sorted(set(places))


def test_only_training_images_get_links_by_rule(tmp_path):
    scenes = [PARK.replace(id=number, captions=["A horse."]) for number in range(4)]
    data = pack(tmp_path / "data", scenes, hold_out=0.5)
    assert [scene.phrases for scene in data.split("train")] == [(((0, 7, (2,)),),)] * 2
    assert [scene.phrases for scene in data.split("val")] == [None] * 2


def test_markers_are_no_words_and_move_no_link(tmp_path):
    captions = ["<start> a horse <end>", "start a horse end", "startseq a horse endseq"]
    phrases = [[(caption.index("a horse"), caption.index("horse") + 5, [2])] for caption in captions]
    corpus = Corpus.of(
        pack(tmp_path / "data", PARK.replace(captions=captions, phrases=phrases)).split("train")
    )
    assert (corpus.words, corpus.phrase_lengths.tolist()) == (["a", "horse"], [0, 2] * 3)
