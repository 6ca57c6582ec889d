import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, UserError
from reformer_jax.boxes import iou
from reformer_jax.metrics.graphs import image_hits, recalls, score_graphs, score_hits, taken_for, triplets

REFERENCE = json.loads(
    gzip.decompress((Path(__file__).parents[1] / "reference/sgg_recall.json.gz").read_bytes())
)
CLASSES = [str(i) for i in range(1, REFERENCE["num_object_classes_with_bg"])]
PREDICATES = [str(i) for i in range(1, REFERENCE["num_predicates_with_bg"])]
UNSEEN = {(str(s), str(p), str(o)) for s, o, p in REFERENCE["zeroshot_triplets_subj_obj_pred"]}
SEEN = {(s, p, o) for s in CLASSES for p in PREDICATES for o in CLASSES} - UNSEEN


def reference_scenes(task):
    predictions, truths = [], []
    for number, image in enumerate(REFERENCE["modes"][task]["images"]):
        blank = Scene(id=number, width=1000, height=1000)
        rows = zip(image["pred_pairs"], image["pred_rel_scores"], strict=True)
        predictions.append(
            blank.replace(
                boxes=image["pred_boxes"],
                labels=list(map(str, image["pred_labels"])),
                scores=image["pred_scores"],
                relations=[(s, p, o, row[int(p)]) for (s, o), row in rows for p in PREDICATES],
            )
        )
        truths.append(
            blank.replace(
                boxes=image["gt_boxes"],
                labels=list(map(str, image["gt_labels"])),
                relations=[(s, str(p), o) for s, o, p in image["gt_relations"]],
            )
        )
    return predictions, truths


def riding(relations, **changes):
    boxes = [[0, 0, 9, 9], [20, 20, 39, 39]]
    scene = Scene(id=1, width=50, height=50, boxes=boxes, labels=["man", "horse"], relations=relations)
    return scene.replace(**changes)


@pytest.mark.parametrize("task", ["predcls", "sgcls", "sgdet"])
def test_recalls_equal_the_benchmarks(task):
    reference = REFERENCE["modes"][task]
    predictions, truths = reference_scenes(task)
    expected = {
        f"{name}@{k}": 100 * value
        for name in ("R", "ngR", "mR", "zR")
        for k, value in reference["expected"][name].items()
    }
    assert score_graphs(predictions, truths, PREDICATES, SEEN) == pytest.approx(expected, abs=1e-9, rel=0)

    each = [score_graphs([p], [t]) for p, t in zip(predictions, truths, strict=True) if t.relations]
    for name, by_cutoff in reference["per_image"].items():
        for k, values in by_cutoff.items():
            np.testing.assert_allclose([image[f"{name}@{k}"] / 100 for image in each], values, atol=1e-9)


def test_hits_survive_json_and_combine_in_any_order():
    predictions, truths = reference_scenes("sgdet")
    hits = [image_hits(p, t, SEEN) for p, t in zip(predictions, truths, strict=True)]
    gathered = json.loads(json.dumps(hits[1::2] + hits[::2]))
    assert recalls(gathered, PREDICATES) == score_graphs(predictions, truths, PREDICATES, SEEN)


def test_only_the_unconstrained_recall_sees_a_pairs_second_predicate():
    scores = score_graphs([riding([(0, "on", 1, 0.2), (0, "near", 1, 0.7)])], [riding([(0, "on", 1)])])
    assert (scores["R@20"], scores["ngR@20"]) == (0, 100)
    assert "zR@20" not in scores


def test_the_true_graph_beside_detections_is_what_counts():
    truth = riding([(1, "under", 0)], truth=riding([(0, "on", 1)]))
    assert score_graphs([riding([(0, "on", 1)])], [truth])["R@20"] == 100


def test_a_predicate_unknown_to_the_model_counts_in_the_mean():
    truth = riding([(0, "on", 1), (1, "under", 0)])
    assert score_graphs([riding([(0, "on", 1)])], [truth], predicates=["on"])["mR@20"] == 50


def test_an_image_without_predictions_has_only_misses():
    truth, nothing = riding([(0, "on", 1)]), Scene(id=1, width=50, height=50)
    scores = score_graphs([truth, nothing], [truth, truth], seen=[])
    assert (scores["R@20"], scores["mR@20"], scores["zR@20"]) == (50, 50, 50)
    assert score_graphs([nothing], [truth])["R@20"] == 0
    assert score_graphs([truth], [nothing]) == {}


def test_one_predicate_a_pair_gives_no_unconstrained_recall():
    scores = score_graphs([riding([(0, "on", 1), (0, "on", 1), (1, "under", 0)])], [riding([(0, "on", 1)])])
    assert {metric.split("@")[0] for metric in scores} == {"R", "mR"}


def test_a_predictions_renamings_apply_to_every_name():
    table = [("label", "man", "person"), ("predicate", "ride", "riding")]
    prediction = riding([(0, "riding", 1)], labels=["person", "horse"], renamings=table)
    truth = riding(None, truth=riding([(0, "Ride", 1)]))
    scores = score_graphs([prediction], [truth], ["ride"], [("man", "ride", "horse")])
    assert (scores["R@20"], scores["mR@20"], "zR@20" in scores) == (100, 100, False)
    for other in (("label", "man", "guy"), ("label", "person", "human")):
        with pytest.raises(UserError, match="rename the label 'man' differently"):
            score_graphs([prediction, prediction.replace(renamings=[other])], [truth, truth])


def test_triplets_need_labels():
    assert triplets(riding([(0, "on", 1)])) == [("man", "on", "horse")]
    with pytest.raises(UserError, match="image 1 has relations but no labels"):
        triplets(riding([(0, "on", 1)], labels=None))


@given(st.lists(st.tuples(*[st.integers(0, 8)] * 4), min_size=1, max_size=4))
def test_iou_counts_pixels(corners_and_sizes):
    boxes = np.array([(x, y, x + w, y + h) for x, y, w, h in corners_and_sizes], dtype=np.float32)
    pixels = [
        {(x + i, y + j) for i in range(w + 1) for j in range(h + 1)} for x, y, w, h in corners_and_sizes
    ]
    expected = [[len(a & b) / len(a | b) for b in pixels[:2]] for a in pixels]
    np.testing.assert_allclose(iou(boxes, boxes[:2]), expected, rtol=1e-6)


def test_tallies_and_confusions_agree_with_the_benchmark():
    predictions, truths = reference_scenes("sgdet")
    hits = [image_hits(p, t, SEEN) for p, t in zip(predictions, truths, strict=True)]
    for metric, (counts, score) in score_hits(hits, PREDICATES).tallies.items():
        name, k = metric.split("@")
        assert score(counts.sum(axis=0)) == pytest.approx(
            100 * REFERENCE["modes"]["sgdet"]["expected"][name][k]
        )
    for prediction, truth, image in zip(predictions, truths, hits, strict=True):
        right = np.equal(np.array(taken_for(prediction, truth, 20), object), image["predicates"])
        assert right.tolist() == [rank < 20 for rank in image["ranks"]]


def test_a_relation_is_taken_for_its_pairs_best_predicate():
    truth = riding([(0, "on", 1), (1, "under", 0)])
    prediction = riding([(0, "on", 1, 0.2), (0, "Near", 1, 0.7)])
    assert taken_for(prediction, truth, 50) == ["near", None]
    assert taken_for(prediction.replace(labels=["man", "cow"]), truth, 50) == [None, None]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"predictions": riding([])}, "predictions is Scene"),
        ({"truths": []}, "1 predictions but 0 truths"),
        ({"truths": [[(0, "on", 1)]]}, r"truths\[0\] is"),
        ({"predicates": "on"}, "predicates is 'on'"),
        ({"seen": ("man", "on", "horse")}, r"seen\[0\] is 'man'"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        score_graphs(**{"predictions": [riding([])], "truths": [riding([])], **changes})
