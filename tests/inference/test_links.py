"""Phrases and their boxes, steered captions, and what a prediction holds. The weights are random."""

import jax
import numpy as np
import pytest
from scipy import special

import reformer_jax
from reformer_jax import Model, Scene, UserError
from reformer_jax.boxes import iou, with_views
from reformer_jax.cli import main
from reformer_jax.data.caption_graphs import names_one
from reformer_jax.inference.evaluation import Evaluation
from reformer_jax.inference.folder import Trained
from reformer_jax.inference.prediction import linked_phrases
from reformer_jax.model.links import Links, named_boxes, phrase_spans
from tests import tiny

CARD = tiny.card(
    labels=("dog", "person", "frisbee", "gnu", "cat"),
    predicates=("on", "riding", "under"),
    names=(("label", "hound", "dog"),),
    outputs=("captions", "relations", "phrases"),
    max_regions=10,
    beam_size=2,
)
CARD = CARD.replace(words=("a", "dog", "man", "frisbee", "riding", "on", "'s", "-lrb-", "-rrb-"))
CAPTION = "A  man's (Dog) - riding."


def scene(count=4, seed=0, **fields):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 50, (count, 2))
    boxes = np.c_[corners, corners + random.uniform(20, 50, (count, 2))]
    labels = [CARD.labels[box % 4] for box in range(count)]
    given = {"boxes": boxes, "labels": labels, "features": random.normal(size=(count, 5))}
    return Scene(id=seed, width=100, height=100, **given | fields)


@pytest.fixture(scope="module")
def model():
    weights = dict(tiny.weights(CARD))
    weights["decoder.output_bias"] = np.r_[-3, -99, weights["decoder.output_bias"][2:]].astype(np.float32)
    return Model(Trained(CARD, weights))


@pytest.fixture(scope="module")
def head(model):
    """The probabilities of the link head for each word of a caption, straight from the network."""
    network = model.network()

    @jax.jit
    def forward(regions, captions):
        encoded = network.encoder(regions)
        states = network.decoder(network.decoder.memory(encoded), captions).states
        return network.link_head(encoded, states, captions)

    def links(given, ids):
        lengths, boxes = jax.device_get(forward(model.batch([given])[0], tiny.packed([[ids]], 16)))
        words = slice(1, len(ids) + 1)
        return special.softmax(lengths[0, words], axis=-1), special.expit(boxes[0, words, : len(given.boxes)])

    return links


def test_phrases_are_the_head_s_and_point_into_the_caption_as_given(model, head):
    places = [(0, 1), (3, 6), (6, 8), (9, 10), (10, 13), (13, 14), (17, 23)]
    lengths, boxes = head(scene(), [2, 4, 8, 9, 3, 10, 6])
    expected = [
        (start, end, named_boxes(boxes[s[-1]], scene().labels, names_one(CAPTION[start:end])))
        for s in phrase_spans(lengths)
        for start, end in [(places[s[0]][0], places[s[-1]][1])]
    ]
    explanation = model.explain(scene(), CAPTION)
    assert explanation.scene.caption == CAPTION
    assert explanation.phrases == [phrase for phrase in expected if phrase[2]] != []
    assert explanation.word_attention.sum(axis=1) == pytest.approx([1, 1, 1, 0, 1])


def test_a_prediction_s_phrases_are_those_of_its_caption(model):
    scenes = [scene(seed=seed) for seed in range(4)]
    found = [model.describe(each) for each in scenes]
    assert [list(each.caption_phrases) for each in found] == [
        model.explain(given, each.caption).phrases for given, each in zip(scenes, found, strict=True)
    ]
    assert any(each.caption_phrases for each in found)


def test_grounding_accuracy_is_that_of_each_true_phrase_s_last_word(model, head, tmp_path):
    def merged(boxes):
        return np.r_[boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)][None]

    known = {"captions": ["On.", "A man.", "A man riding a dog."], "split": "test"}
    phrases = [[], [(0, 5, [1])], [(0, 5, [1]), (13, 18, [0, 2, 3])]]
    scenes = [scene(seed=seed, phrases=phrases, **known) for seed in range(12)]
    reformer_jax.pack(tmp_path / "data", scenes)
    scores = model.evaluate(tmp_path / "data", batch_size=8)
    for name, changes in {"accuracy": {}, "labels_hidden": {"labels": None}}.items():
        hits = []
        for each in scenes:
            short, long = (head(each.replace(**changes), ids)[1] for ids in ([2, 4], [2, 4, 6, 2, 3]))
            for row, true in ((short[1], [1]), (long[1], [1]), (long[4], [0, 2, 3])):
                by_label = true[:1] if row[true[0]] >= 0.03 and not changes else []
                named = named_boxes(row, each.replace(**changes).labels, is_one=True) or by_label
                found = each.boxes[list(named)]
                hits.append(len(found) and iou(merged(found), merged(each.boxes[true])).item() >= 0.5)
        assert 0 < scores[f"grounding/{name}"] == pytest.approx(100 * np.mean(hits))
    assert scores["grounding/ceiling"] == 100


@pytest.mark.parametrize(
    ("probabilities", "is_one", "named"),
    [
        ([0.5, 0.4, 0.45, 0.1], False, (0, 1)),
        ([0.4, 0.5, 0.45, 0.1], True, (1,)),
        ([0.2, 0.15, 0, 0], True, (0,)),  # One of the men is meant, and it is unsure which.
        ([0.2, 0, 0.15, 0], True, ()),
    ],
)
def test_a_phrase_names_the_likely_boxes_of_one_label_or_none(probabilities, is_one, named):
    assert named_boxes(np.array(probabilities), ["man", "man", "dog", "man"], is_one) == named


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        ("A man riding a dog.", [(0, 5, (5,)), (13, 18, (4,))]),
        ("two men on a cat", [(0, 7, (1, 5))]),
        ("a dog bed on a hotdog", []),
        ("a frisbee", []),  # The head rules that box out.
    ],
)
def test_a_phrase_that_ends_in_a_label_names_its_likeliest_box_though_the_head_sees_none(caption, phrases):
    no_phrases, unlikely = np.eye(9)[[0] * 9], np.tile(np.array([0.03, 0.03, 0.01, 0.2, 0.04, 0.04]), (9, 1))
    assert linked_phrases(scene(6), CARD, caption, Links(no_phrases, unlikely)) == phrases


def test_a_steered_caption_says_what_was_asked(model):
    words = (
        model.describe(scene(), about=[1, 2]).caption.replace("'s", "").replace("(", " ").replace(")", " ")
    )
    assert {"man", "frisbee"} <= set(words.split())
    found = model.describe(scene(), stating=[(1, "riding", "hound")])
    assert (
        found.caption.index("man") < found.caption.rindex("riding")
        and "dog" in found.caption.partition("riding")[2]
    )
    assert found.graph[0][:3] == (1, "riding", 0)


def test_predict_steers_by_label(model, tmp_path, capsys):
    model.save(tmp_path / "model")
    reformer_jax.write_scenes(tmp_path / "in.jsonl", [scene()])
    command = ["predict", str(tmp_path / "in.jsonl"), "--model", str(tmp_path / "model")]
    assert main([*command, "--about", "Man, frisbee", "--out", str(tmp_path / "out.jsonl")]) == 0
    (found,) = reformer_jax.read_scenes(tmp_path / "out.jsonl")
    assert found.caption == model.describe(scene(), about=[1, 2]).caption and found.renamings == CARD.names
    assert main([*command, "--stating", "man,riding"]) == 2
    assert "--stating man,riding,horse" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"about": [4]}, r"no box 4 .* 0 \(dog\), 1 \(person\)"),
        ({"about": [-1]}, "no box -1"),
        ({"about": ["cat"]}, "no box 'cat'"),
        ({"about": [3]}, "no word for the label 'gnu'"),
        ({"about": "dog"}, "Give a list of boxes"),
        ({"stating": [(1, "under", 0)]}, "no word for the predicate 'under'"),
        ({"stating": [(1, "on", 1)]}, "no box 1"),
        ({"stating": (1, "on", 0)}, "Give relations as in"),
        ({"about": [0], "samples": 2}, "Use n_best"),
    ],
)
def test_what_cannot_be_said_is_refused(model, wishes, message):
    with pytest.raises(UserError, match=message):
        model.describe(scene(), **wishes)


def test_views_are_not_among_a_prediction_s_boxes(model):
    given = with_views(scene()).replace(features=scene(10).features)
    explanation = model.explain(given)
    found = explanation.scene
    assert found.labels == scene().labels and found.graph and set(found.graph) <= set(found.relations)
    assert explanation.box_attention.shape == (4, 4) and (explanation.box_attention.sum(axis=1) < 1).all()


def test_an_image_of_which_nothing_is_known_gets_no_caption(model, tmp_path):
    empty = Scene(id=1, width=9, height=9, captions=["a dog"], split="test")
    whole = empty.replace(boxes=[[0, 0, 9, 9]], labels=["scene"])
    assert [model.describe(each).caption for each in (empty, with_views(empty), whole)] == ["", "", ""]
    reformer_jax.pack(tmp_path / "data", [empty])
    with pytest.raises(UserError, match="has no boxes"):
        model.evaluate(tmp_path / "data")


def test_a_graph_may_join_any_true_boxes(model, tmp_path):
    crowded = scene(14, relations=[(0, "on", 1)], split="test")
    roomy = Model(Trained(CARD.replace(max_regions=16), model.predictor.members[0].weights))
    expected = [relation[:3] for relation in roomy.describe(crowded).relations]
    assert len({relation[0] for relation in expected}) > CARD.max_regions
    assert [relation[:3] for relation in model.describe(crowded).relations] == expected
    reformer_jax.pack(tmp_path / "data", [crowded])
    model.evaluate(tmp_path / "data", task="predcls", batch_size=1, out=tmp_path / "kept.jsonl")
    (kept,) = reformer_jax.read_scenes(tmp_path / "kept.jsonl")
    assert [relation[:3] for relation in kept.relations[:100]] == expected
    with pytest.raises(UserError, match="600 boxes, and a graph can join 512"):
        model.describe(scene(600))


def test_a_box_that_is_asked_for_by_a_word_keeps_that_word():
    card = CARD.replace(words=(*CARD.words[:-1], "girl"))
    weights = dict(tiny.weights(card))
    weights["decoder.output_bias"] = np.where(np.arange(card.word_count) == card.word_ids["girl"], -20.0, 0)
    model = Model(Trained(card, jax.tree.map(np.float32, weights)))
    assert "girl" not in model.describe(scene(), about=[1]).caption
    assert "girl" in model.describe(scene(), about=["girl"]).caption


@pytest.mark.parametrize("caption", ["<start> a dog <end>", "start a dog end", "<s>a dog</s>"])
def test_markers_are_no_words_of_a_given_caption(caption):
    words = CARD.replace(words=(*CARD.words, "start", "end")).caption_words(caption)
    assert [caption[word.start : word.end] for word in words] == ["a", "dog"]
    assert all(caption[word.start : word.end] in caption.split()[word.chunk] for word in words)
    assert CARD.replace(words=("a", "<end>")).caption_ids("a <end>") == [2, 3]


def test_links_to_a_detectors_boxes_are_not_scored(model, tmp_path):
    detected = scene(scores=[0.9] * 4, captions=["a dog"], phrases=[[(0, 5, [0])]])
    split = reformer_jax.pack(tmp_path / "data", detected).split("train")
    assert Evaluation(model.predictor).grounding(split) == {}
