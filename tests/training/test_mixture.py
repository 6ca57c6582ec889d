"""Several data sets in one stage: their weights, their names, and the images that they share."""

import collections

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reformer_jax
from reformer_jax import Scene, UserError
from reformer_jax.config_files import to_schema
from reformer_jax.data.mixture import parse_mixture
from reformer_jax.data.order import Order
from reformer_jax.data.pairs import PairTargets
from reformer_jax.data.writing import write_dataset
from reformer_jax.formats.names import read_names
from reformer_jax.inference.folder import load_model
from reformer_jax.training.run import Run
from reformer_jax.training.stages import losses
from tests import tiny

TABLE = "kind,from,to\nlabel,man,person\nlabel,Bike,bicycle\npredicate,rid,riding\npredicate,ride,riding\n"


def pack(folder, ids, labels, predicate, feature=None, held_out=(), source="lens"):
    """Each image's only feature value and caption tell which set it is from."""
    write_dataset(
        folder,
        (
            Scene(
                id=number,
                split="val" if number in held_out else "train",
                width=10,
                height=10,
                boxes=[[0, 0, 5, 5], [2, 2, 9, 9]],
                labels=labels,
                features=None if feature is None else np.full((2, 4), feature),
                feature_source=None if feature is None else source,
                captions=[f"from {folder.name}"] * (1 + number % 2),
                relations=[(0, predicate, 1)],
            )
            for number in ids
        ),
    )
    return folder


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    (folder / "names.csv").write_text(TABLE)
    pack(folder / "seen", range(10), ["person", "bicycle"], "ride", feature=3, held_out=(8, 9))
    pack(folder / "drawn", range(100, 132), ["Man", "bike"], "rid")
    pack(folder / "worn", range(8, 16), ["man", "shirt"], "Wearing", held_out=(15,))
    return folder


def settings(sets, graphs, captions, **overrides):
    graphs, captions = (",".join(f"{sets}/{part}" for part in text.split(",")) for text in (graphs, captions))
    return tiny.config((graphs, captions), **{"data.names": sets / "names.csv", **overrides})


def first_words(stage, steps):
    """How often each set's caption is trained on, and with which feature."""
    counts = collections.Counter()
    for batch in (stage.batches(step).captions for step in range(steps)):
        for tokens, features in zip(batch.captions.targets, batch.regions.features, strict=True):
            counts[stage.plan.card.caption_text(tokens.tolist()).split()[1], float(features[0, 0])] += 1
    return counts


@given(st.lists(st.sampled_from([0.25, 0.5, 1, 1.5, 3]), min_size=1, max_size=4))
def test_over_four_epochs_each_image_comes_as_often_as_its_weight(set_weights):
    weights = np.repeat(set_weights, 200)
    order = Order(np.arange(len(weights)), [np.ones(len(weights), int)], 10, 1, [0], weights)
    drawn = np.concatenate([order.batch(step)[0] for step in range(4 * order.steps_per_epoch)])
    # Only the few images that fill or overflow an epoch's last batch differ.
    assert np.abs(np.bincount(drawn, minlength=len(weights)) - 4 * weights).sum() <= 4 * 15


def test_sets_with_and_without_features_share_batches_by_their_weights(sets):
    config = settings(sets, "seen", "seen@3,drawn@0.5", **{"data.hide_features": 0, "captions.steps": None})
    stage = tiny.stages(config)[1]
    assert stage.plan.steps == 10 * (3 * 8 + 16) / 8
    assert first_words(stage, 10) == {("seen", 3): 48, ("drawn", 0): 32}


def test_the_table_and_case_join_names(sets):
    card = Run(to_schema(settings(sets, "seen,drawn,worn", "seen"))).stages[-1].card
    assert sorted(card.labels) == ["bicycle", "person", "shirt"]
    assert sorted(card.predicates) == ["Wearing", "riding"]
    assert card.label_ids(["MAN", "bike"]) == card.label_ids(["person", "bicycle"])
    assert card.predicate_ids(["Rid", "wearing"]) == card.predicate_ids(["riding", "Wearing"])


def test_a_set_denies_only_the_predicates_that_it_has(sets):
    stage = tiny.stages(settings(sets, "drawn,worn", "seen"))[0]
    riding, wearing = 1, 2
    assert stage.plan.card.predicates == ("riding", "Wearing")
    rows = {
        (int(predicates.max()), *np.flatnonzero(unannotated))
        for batch in (stage.batches(step).graphs for step in range(5))
        for predicates, unannotated in zip(batch.pairs.predicates, batch.unannotated, strict=True)
    }
    assert rows == {(riding, wearing), (wearing, riding)}


@pytest.mark.parametrize(("predicate", "probability"), [(0, 0.1 + 0.6 / 2), (1, 0.3)])
def test_what_a_set_never_looked_for_counts_half_as_background(predicate, probability):
    logits = losses.as_annotated(np.log([[[0.1, 0.3, 0.6]]]), np.array([[False, False, True]]))
    targets = PairTargets(np.zeros((1, 1, 2), int), np.array([[[predicate]]]), np.ones((1, 1, 1)))
    assert jax.jit(losses.relation_loss)(logits, targets) == pytest.approx(-np.log(probability), abs=1e-6)


def test_a_pair_that_no_set_relates_learns_background_and_no_other_sets_predicate():
    unrelated = PairTargets(np.zeros((1, 1, 2), int), np.array([[[0]]]), np.ones((1, 1, 1)))
    unannotated = np.array([[False, False, True]])
    gradient = jax.jit(
        jax.grad(lambda x: losses.relation_loss(losses.as_annotated(x, unannotated), unrelated))
    )
    logits = np.log([[[0.05, 0.05, 0.9]]])
    for _ in range(300):
        logits -= gradient(logits)
    assert jax.nn.softmax(logits)[0, 0, 0] > 0.95


@pytest.mark.parametrize(("overlap", "left", "told"), [("warn", 7, 1), ("drop", 5, 1), ("ignore", 7, 0)])
def test_images_that_another_set_holds_out(sets, caplog, overlap, left, told):
    order = tiny.stages(settings(sets, "worn", "seen", **{"data.overlap": overlap}))[0].order
    assert set(order.batch(0)[0]) == set(range(7 - left, 7))
    assert caplog.text.count("2 training images") == told


def test_scst_can_leave_out_images_with_few_references(sets):
    stages = tiny.stages(settings(sets, "seen", "seen", **{"scst.min_references": 2}))
    assert set(stages[2].order.batch(0)[0]) == {1, 3, 5, 7}
    with pytest.raises(UserError, match=r"Lower scst\.min_references"):
        Run(to_schema(settings(sets, "seen", "seen", **{"scst.min_references": 3})))


def test_a_mixed_run_scores_each_set_in_its_own_names_and_refuses_other_weights(sets, tmp_path):
    short = {"relations.steps": 40, "captions.steps": 2, "scst.steps": 0, "checkpoint_every": 99}
    reformer_jax.train(settings(sets, "worn,seen,drawn", "seen@2,drawn", **short), tmp_path)
    assert ("predicate", "rid", "riding") in load_model(tmp_path)[0].names
    assert reformer_jax.load(tmp_path).evaluate(sets / "seen", "val", task="predcls")["predcls/R@20"] == 100
    with pytest.raises(UserError, match=r"data\.captions has other content"):
        reformer_jax.train(settings(sets, "worn,seen,drawn", "seen@3,drawn", **short), tmp_path)


def test_two_extractors_are_refused(sets, tmp_path):
    other = pack(tmp_path / "other", [1], ["a", "b"], "on", feature=1, source="prism")
    with pytest.raises(UserError, match=r"other has 4-number features from 'prism'.*'lens'"):
        Run(to_schema(tiny.config((sets / "seen", f"{sets}/seen,{other}"))))


def test_folders_and_weights(tmp_path):
    assert parse_mixture("a, /home/me@lab/b@0.5,c@d/e") == [("a", 1), ("/home/me@lab/b", 0.5), ("c@d/e", 1)]
    (odd := tmp_path / "a,b@2").mkdir()
    assert parse_mixture(str(odd)) == [(str(odd), 1)]
    for text in ("a@0", "a@-1", "a@nan", "a@x", "a,,b", "@2"):
        with pytest.raises(UserError, match="FOLDER@WEIGHT"):
            parse_mixture(text)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("verb,a,b", "line 6 is 'verb,a,b'"),
        ("label,a\0,b", "line 6 holds a NUL"),
        ("label,a", "line 6 is 'label,a'"),
        ("label,MAN,boy", "line 6: 'MAN' is renamed 'person' already"),
        ("label,boy,man", "'boy' to 'man', and that to 'person'"),
    ],
)
def test_a_faulty_table_names_its_line(tmp_path, line, reason):
    (tmp_path / "names.csv").write_text(TABLE + line)
    with pytest.raises(UserError, match=reason):
        read_names(tmp_path / "names.csv")


def test_a_spreadsheets_table_reads_alike(sets, tmp_path):
    saved = TABLE.replace("kind,from,to", "Kind, From, To").replace("\n", ",\r\n") + ",,,\r\n"
    (tmp_path / "names.csv").write_text(saved, "utf-8-sig", newline="")
    assert read_names(tmp_path / "names.csv") == read_names(sets / "names.csv")
