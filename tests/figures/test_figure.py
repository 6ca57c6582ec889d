import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax.boxes import with_views
from reformer_jax.figures.explanation import as_text
from reformer_jax.figures.layout import lay_out
from reformer_jax.figures.selection import box_names, choose, shown_relations, title
from reformer_jax.scene import Relation, Scene

NAMES = st.sampled_from(["dog", "person", "in the front of", "自転車", "W" * 60]) | st.text(
    min_size=1, max_size=20
)


@st.composite
def scenes(draw):
    random = np.random.default_rng(draw(st.integers(0, 999)))
    count, width, height = draw(st.integers(2, 30)), draw(st.integers(1, 5000)), draw(st.integers(1, 5000))
    boxes = np.sort(random.uniform(-0.2, 1.2, (count, 2, 2)), axis=1).reshape(-1, 4) * ([width, height] * 2)
    names = draw(st.lists(NAMES, min_size=3, max_size=6))
    pairs = [(0, 1), *random.integers(count, size=(40, 2)).tolist()]
    return Scene(
        id=1,
        width=width,
        height=height,
        boxes=boxes,
        labels=[names[i] for i in random.integers(len(names), size=count)],
        relations=[(s, names[random.integers(len(names))], o) for s, o in pairs],
    )


def inside(rect, panel):
    return rect.overlap(type(rect)(0, 0, panel.width, panel.height)) > 0.999 * rect.width * rect.height


def covers(rect, x, y, margin=0):
    return (abs(x - rect.centre[0]) < rect.width / 2 + margin) & (
        abs(y - rect.centre[1]) < rect.height / 2 + margin
    )


@given(scenes())
def test_nothing_in_a_graph_hides_anything_else(scene):
    figure = lay_out(scene, None)
    graph = figure.graph
    tags, nodes = figure.picture.tags, {box: node.rect for box, node in graph.nodes.items()}
    texts = [*nodes.values(), *(edge.label.rect for edge in graph.edges.values())]
    assert all(inside(rect, graph) for rect in texts)
    assert all(inside(tag.rect, figure.picture) for tag in tags.values())
    assert not any(a.overlap(b) for a, b in itertools.combinations(texts, 2))
    assert tuple(graph.edges) == shown_relations(scene), "none is left out for want of room"
    for relation, edge in graph.edges.items():
        subject, target = nodes[relation.subject], nodes[relation.object]
        assert covers(subject, *edge.tail, margin=5) and covers(target, *edge.tip, margin=5)
        x, y = np.linspace(edge.tail, edge.tip, 200).T
        crossed = {rect for rect in texts if covers(rect, x, y).any()}
        assert crossed - {subject, target} == {edge.label.rect}
    assert len({tag.fill for tag in tags.values()}) == len(tags)
    assert all(node.fill == tags[box].fill for box, node in graph.nodes.items())


def test_ordinary_graphs_fit_the_ordinary_panel():
    for pairs in ([(i, i + 1) for i in range(7)], [(0, 1), (0, 2), (0, 3), (4, 0), (4, 5), (6, 5), (4, 1)]):
        scene = Scene(
            id=1,
            width=640,
            height=480,
            boxes=[[70 * i, 50 * (i % 3), 70 * i + 60, 300] for i in range(8)],
            labels=["person", "horse", "hat", "bicycle", "street", "umbrella", "sky", "dog"],
            relations=[(s, "next to", o) for s, o in pairs],
        )
        graph = lay_out(scene, None).graph
        assert (len(graph.edges), graph.width, graph.height) == (7, 520, 450)


def test_duplicates_doubtful_boxes_and_the_whole_image_are_left_out(rider):
    scene = rider.scene.replace(
        boxes=[*rider.scene.boxes, [62, 60, 200, 236]],
        labels=[*rider.scene.labels, "person"],
        scores=[*rider.scene.scores, 0.95],
        relations=[
            (1, "in", 0, 0.95),
            (1, "riding", 2, 0.9),
            (5, "riding", 2, 0.9),
            (2, "under", 1, 0.8),
            (4, "near", 2, 0.7),
            (3, "on", 3, 0.7),
            (1, "wearing", 3, 0.6),
            (3, "above", 2, 0.01),
        ],
    )
    boxes, relations = choose(scene)
    assert boxes == [1, 2, 3]
    assert [relation[:3] for relation in relations] == [(1, "riding", 2), (1, "wearing", 3)]


def test_one_thing_under_two_names_or_with_its_part_is_drawn_once():
    boxes = [[0, 0, 100, 100], [1, 1, 100, 99], [0, 0, 100, 45], [0, 0, 100, 50], [10, 60, 30, 90]]
    labels, scores = ["couch", "chair", "couch", "cat", "couch"], [0.99, 0.98, 0.97, 0.96, 0.95]
    assert choose(Scene(id=1, width=200, height=200, boxes=boxes, labels=labels, scores=scores))[0] == [
        0,
        3,
        4,
    ]


def test_a_crowd_leaves_room_for_other_things():
    boxes = [[50 * i, 0, 50 * i + 40, 100 - i] for i in range(13)]
    scene = Scene(id=1, width=700, height=200, boxes=boxes, labels=["person"] * 12 + ["bus"], scores=[1] * 13)
    assert choose(scene)[0] == [0, 1, 2, 3, 12]


def test_a_lone_object_is_related_to_the_whole_image_before_a_doubtful_box(rider):
    scene = rider.scene.replace(
        scores=[1, 0.9, 0.1, 0.1, 0.1], relations=[(1, "on", 2, 0.9), (1, "in", 0, 0.2)]
    )
    assert choose(scene) == ([1, 0], (scene.relations[1],))


def test_views_heaps_and_doubtful_relations_are_not_shown():
    boxes = [[0, 0, 50, 50], [40, 0, 90, 50], [150, 0, 190, 50], [0, 40, 200, 90]]
    labels = ["apple", "apple", "apple", "table"]
    relations = [(0, "on", 1, 0.9), (1, "near", 2, 0.8), (0, "on", 3, 0.5), (2, "on", 3, 0.39)]
    scene = with_views(
        Scene(id=1, width=200, height=200, boxes=boxes, labels=labels, scores=[1] * 4, relations=relations)
    )
    shown, relations = choose(scene.replace(graph=shown_relations(scene, 0.4)))
    assert sorted(shown) == [0, 1, 2, 3]
    assert [relation[:3] for relation in relations] == [(1, "near", 2), (0, "on", 3)]
    assert box_names(scene, shown)[3:6] == ["table", "whole image", "top left"]


@pytest.mark.parametrize(("probability", "shown"), [(0.04, []), (0.06, [0]), (0.5, [0, 2])])
def test_a_relation_between_named_boxes_needs_less_confidence(probability, shown):
    boxes = [[20, 0, 40, 50], [0, 30, 70, 90], [80, 0, 90, 30]]
    regions = {"boxes": boxes, "labels": ["person", "horse", "person"]}
    relations = [(2, "near", 0, 0.6), *((rider, "riding", 1, probability) for rider in (0, 2))]
    said = {"caption": "a man on a horse", "caption_phrases": [(0, 5, [0]), (9, 16, [1])]}
    scene = Scene(id=1, width=99, height=99, relations=relations, **regions, **said)
    assert [r.subject for r in shown_relations(scene, 0.5) if r.predicate == "riding"] == shown


@pytest.mark.parametrize(
    ("second", "probability", "count"), [("horse", 0.14, 1), ("horse", 0.16, 2), ("person", 0.14, 0)]
)
def test_of_weak_relations_between_named_boxes_one_is_shown_if_it_joins_two_kinds(second, probability, count):
    regions = {"boxes": [[20 * n, 0, 20 * n + 10, 50] for n in range(4)], "labels": ["person", second] * 2}
    relations = [(3, "near", 0, 0.6), (0, "by", 1, probability), (2, "by", 1, probability)]
    said = {"caption": "they", "caption_phrases": [(0, 4, [0, 1, 2])]}
    scene = Scene(id=1, width=99, height=99, relations=relations, **regions, **said)
    assert [r.predicate for r in shown_relations(scene, 0.5)] == ["by"] * count + ["near"]


@pytest.mark.parametrize(("left", "shown"), [(45, [0, 2]), (52, [0, 1])])
def test_a_subject_has_one_relation_to_two_overlapping_things_of_a_kind(left, shown):
    boxes = [[0, 0, 50, 90], [0, 20, 50, 50], [left, 20, 99, 50], [52, 0, 99, 90]]
    regions = {"boxes": boxes, "labels": ["person", "dog", "dog", "person"], "scores": [1] * 4}
    relations = [(0, "walking", 1, 0.9), (0, "walking", 2, 0.8), (3, "walking", 2, 0.7)]
    scene = Scene(id=1, width=99, height=99, relations=relations, **regions)
    assert shown_relations(scene) == tuple(scene.relations[n] for n in shown)


def test_a_weak_relation_between_named_boxes_hides_no_likely_one():
    regions = {"boxes": [[20 * n, 0, 20 * n + 10, 50] for n in range(3)], "scores": [1, 1, 0.5]}
    said = {"caption": "they", "caption_phrases": [(0, 4, [0, 1])], "labels": ["bear", "bird", "grass"]}
    scene = Scene(
        id=1, width=99, height=99, relations=[(0, "by", 1, 0.06), (0, "on", 2, 0.9)], **regions, **said
    )
    assert shown_relations(scene, 0.5) == scene.relations


@pytest.mark.parametrize(("probability", "count"), [(0.04, 0), (0.06, 1), (0.49, 1), (0.5, 2)])
def test_without_a_likely_relation_the_best_one_is_shown_unless_it_is_remote(probability, count):
    boxes = [[20, 0, 40, 50], [0, 30, 70, 90], [80, 0, 90, 30]]
    relations = [(box, "near", 1, probability) for box in (0, 2)]
    scene = Scene(id=1, width=99, height=99, boxes=boxes, relations=relations)
    assert shown_relations(scene, 0.5) == scene.relations[:count]


def test_relations_between_named_boxes_come_first_and_a_named_box_is_never_doubtful(rider):
    scene = rider.scene.replace(caption="a bird by a horse", caption_phrases=[(0, 6, [4]), (10, 17, [2])])
    assert [relation.predicate for relation in shown_relations(scene)] == ["near", "riding", "wearing"]
    assert [relation.predicate for relation in shown_relations(scene, 0.7)] == ["near", "riding"]


@given(scenes())
def test_a_graph_with_a_relation_that_was_asked_for_is_drawn_whole(scene):
    graph = shown_relations(scene, asked_for=[Relation(1, "riding", 0)])
    assert graph[0].predicate == "riding" and choose(scene.replace(graph=graph))[1] == graph


def test_of_two_detections_of_one_thing_the_named_one_is_drawn():
    boxes = {"boxes": [[0, 0, 50, 50], [1, 1, 50, 50]], "labels": ["dog", "dog"], "scores": [0.9, 0.8]}
    scene = Scene(id=1, width=99, height=99, caption="a dog", caption_phrases=[(0, 5, [1])], **boxes)
    assert choose(scene)[0] == [1]


def test_the_graph_of_a_prediction_is_what_is_drawn_and_printed(rider):
    scene = rider.scene.replace(graph=rider.scene.relations[:0:-1])
    assert tuple(lay_out(scene, None).graph.edges) == scene.graph
    assert as_text(scene).endswith("bird -near-> horse (0.50)\n             person -wearing-> hat (0.60)")
    assert "-riding->" not in as_text(scene)
    assert lay_out(scene.replace(graph=()), None).graph is None


def test_the_boxes_of_a_phrase_share_a_colour_that_no_other_has(rider):
    scene = rider.scene.replace(caption="animals and a man", caption_phrases=[(0, 7, [2, 4]), (12, 17, [1])])
    colours = {box: tag.fill for box, tag in lay_out(scene, None).picture.tags.items()}
    assert colours[2] == colours[4] and len({colours[1], colours[2], colours[3]}) == 3


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"graph": ()}, "no relation between its objects is likely enough"),
        (
            {"boxes": [[0, 0, 9, 9]], "labels": ["dog"], "scores": [1], "relations": []},
            "only one object was found",
        ),
        ({"boxes": [], "labels": [], "scores": [], "relations": []}, "no object was found"),
    ],
)
def test_a_prediction_with_no_graph_says_why(rider, explained, changes, reason):
    explanation = explained(with_views(rider.scene.replace(**changes)))
    assert reason in repr(explanation) and reason in explanation._repr_html_()


@pytest.mark.parametrize(
    "folder", ["/home/me/", "~/", "C:\\Users\\me\\", "../me/", "gs://me/", "\\\\host\\me\\"]
)
def test_a_title_has_none_of_the_folders_above_a_photograph(folder):
    assert title(Scene(id=f"{folder}dog.jpg", width=1, height=1)) == "dog.jpg"
    assert title(Scene(id="100CANON/dog.jpg", width=1, height=1)) == "100CANON/dog.jpg"


def test_text_and_python_give_the_links(linked):
    assert repr(linked).splitlines()[2:4] == [
        '  phrases:   "A person" = person',
        '             "the (white) horse" = horse',
    ]
    assert linked.phrases == [(0, 8, (1,)), (16, 33, (2,))]


def test_boxes_of_one_label_get_different_names():
    boxes = [[50, 0, 60, 9], [0, 0, 9, 9], [20, 0, 30, 9], [0, 0, 5, 5], [0, 0, 6, 6]]
    scene = Scene(id=1, width=99, height=99, boxes=boxes, labels=["dog", "dog", "dog", "cat", "cat"])
    assert box_names(scene, [0, 2, 4]) == ["dog 2", "dog 3", "dog 1", "cat 2", "cat"]


def test_text_is_short_and_cannot_steer_a_terminal(rider):
    assert as_text(rider.scene.replace(id="a\x1b[2J\udcff.jpg"), "A rider.\nOutside.").splitlines() == [
        "a [2J\N{REPLACEMENT CHARACTER}.jpg",
        "  caption:   a person riding",
        "  reference: A rider. Outside.",
        "  graph:     person -riding-> horse (0.90)",
        "             person -wearing-> hat (0.60)",
    ]


def test_text_lists_candidates(rider):
    scene = rider.scene.replace(relations=None, candidates=[("a person riding", -1.234), ("a\nhorse", -12)])
    assert as_text(scene).splitlines()[1:] == [
        "  caption:    a person riding",
        "  candidates:   -1.23  a person riding",
        "               -12.00  a horse",
    ]
