import collections
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene
from reformer_jax.config import DataConfig
from reformer_jax.data.batches import CaptionBatches, GraphBatches
from reformer_jax.data.corpus import Corpus
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.order import Order
from reformer_jax.data.pairs import matched_boxes, true_labels, true_pairs
from reformer_jax.data.regions import kept_boxes
from reformer_jax.data.writing import write_dataset
from reformer_jax.model.card import Card
from reformer_jax.model.inputs import END, NO_LABEL, UNKNOWN_LABEL, UNKNOWN_WORD
from reformer_jax.training.scst.ngrams import NgramTable
from tests import tiny

CARD = Card(
    tiny.CONFIG, words=("a", "cat", "dog"), labels=("man", "coat"), predicates=("on", "in"), feature_dim=32
)


def scene(boxes, **fields):
    return Scene(id=1, width=100, height=100, boxes=boxes, **fields)


@given(st.lists(st.integers(0, 60), min_size=1, max_size=80), st.integers(1, 9), st.integers(1, 4))
def test_an_epoch_holds_every_image_in_few_shapes_that_fit(sizes, batch_size, buckets):
    sizes = np.array(sizes)
    order = Order(np.arange(len(sizes)), [sizes], batch_size, buckets, [0], np.ones(len(sizes)))
    batches = [order.batch(order.steps_per_epoch + step) for step in range(order.steps_per_epoch)]
    counts = collections.Counter(itertools.chain(*(images.tolist() for images, _ in batches)))
    assert sorted(counts) == list(range(len(sizes)))
    assert counts.total() < len(sizes) + batch_size
    assert len({shape for _, shape in batches}) <= buckets
    assert all(len(images) == batch_size and sizes[images].max() <= width for images, (width,) in batches)


def test_buckets_save_padding_and_epochs_differ():
    sizes = np.array([3] * 64 + [30] * 16 + [99] * 16)
    order = Order(np.arange(96), [sizes], 8, 3, [0], np.ones(96))
    assert collections.Counter(order.batch(step)[1] for step in range(12)) == {(4,): 8, (32,): 2, (100,): 2}
    assert set(order.batch(0)[0]) != set(order.batch(12)[0])


@pytest.mark.parametrize("kind", ["graphs", "captions"])
def test_hosts_together_make_the_single_host_batch(tiny_data, kind):
    split = Dataset(tiny_data[kind == "captions"]).split("train")
    corpus, data = Corpus.of(split), DataConfig(captions_per_image=2, pairs_per_image=6, hide_labels=0.5)
    card = Card(tiny.CONFIG, *map(tuple, (corpus.words, corpus.labels, corpus.predicates)), feature_dim=32)

    def make():
        if kind == "graphs":
            return GraphBatches(split, card, data, 8, 2, [1], split.has_graph * 1.0)
        return CaptionBatches(split, corpus, card, data, 8, [1], None, False, np.ones(len(split)))

    parts = [make()(5, rows) for rows in (np.arange(3), np.arange(3, 8))]
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    jax.tree.map(np.testing.assert_array_equal, joined, make()(5, np.arange(8)))


def test_captions_are_packed_and_rare_words_earn_no_reward(tmp_path):
    captions = ["A cat.", "A zebra, a yak!", "...", "dog " * 9]
    write_dataset(
        tmp_path / "d",
        [scene([[0, 0, 9, 9]], captions=captions), scene([], captions=["a cat"]).replace(id=2)],
    )
    split = Dataset(tmp_path / "d").split("train")
    corpus = Corpus.of(split)
    assert corpus.frequent_words(2) == ["dog", "a", "cat"]

    def first_image(**options):
        batch = CaptionBatches(
            split,
            corpus,
            CARD,
            DataConfig(),
            2,
            [0],
            None,
            draws=np.ones(2),
            **{"as_references": False} | options,
        )(0, np.arange(2))
        return jax.tree.map(lambda x: x[batch.regions.mask.any(axis=1).argmax()], batch)

    packed = first_image().captions
    assert packed.targets[:15].tolist() == [2, 3, END, 2, UNKNOWN_WORD, 2, UNKNOWN_WORD, END, *[4] * 6, END]
    assert packed.positions.tolist() == [*range(3), *range(5), *range(7), -1]
    references = first_image(as_references=True).references
    assert references[[0, 2]].tolist() == [[2, 3, END, -1, -1, -1], [4] * 6]
    assert 5 <= references[1, 1] != references[1, 3] >= 5
    shared = {tuple(row[:4][row[:4] >= 0]) for row in NgramTable.of(corpus, CARD).rows if row[4]}
    assert shared == {(2,), (3,), (END,), (2, 3), (3, END), (2, 3, END)}


@pytest.mark.parametrize("slots", [4, 12, 40])
def test_sampled_pairs_weigh_as_all_pairs(slots):
    relations = [(0, "on", 1), (0, "in", 1), (2, "on", 3), (4, "in", 4)]
    graph = scene([[i, i, 50, 50] for i in range(5)], relations=relations)
    targets = true_pairs(graph, np.arange(5), CARD, slots, np.random.default_rng(0))
    rows = {
        (*pair, p)
        for pair, (p,), (w,) in zip(targets.pairs.tolist(), targets.predicates, targets.weights, strict=True)
        if w
    }
    assert {row for row in rows if row[2]} <= {(0, 1, 1), (0, 1, 2), (2, 3, 1)}
    assert not any(s == o or (not p and (s, o) in {(0, 1), (2, 3)}) for s, o, p in rows)
    assert targets.weights[targets.predicates > 0].sum() == pytest.approx(3)
    assert targets.weights[targets.predicates == 0].sum() == pytest.approx(18)


def test_detections_learn_the_relations_of_the_true_boxes_they_match():
    truth = scene([[0, 0, 40, 90], [0, 10, 40, 90]], labels=["man", "coat"], relations=[(0, "in", 1)])
    found = scene(
        [[0, 9, 40, 90], [60, 60, 90, 90], [0, 1, 40, 90]], labels=["man", "man", "coat"], truth=truth
    )
    matched = matched_boxes(found, np.arange(3))
    assert matched.tolist() == [0, -1, 1]
    assert matched_boxes(found.replace(labels=None), np.arange(3)).tolist() == [1, -1, 0]
    assert true_labels(found, matched, CARD).tolist() == [2, NO_LABEL, 3]
    targets = true_pairs(found, matched, CARD, 8, np.random.default_rng(0))
    assert targets.pairs[targets.predicates[:, 0] == 2].tolist() == [[0, 2]]


@given(st.permutations(range(5)))
def test_the_boxes_kept_do_not_depend_on_their_order(order):
    boxes = np.array([[0, 0, 10, 10], [0, 0, 90, 90], [5, 5, 15, 15], [0, 0, 50, 50], [0, 0, 2, 2]])
    shuffled = scene(boxes[order], scores=np.array([0.5, 0.1, 0.5, 0.5, 0.9])[order])
    assert {order[i] for i in kept_boxes(shuffled, 3)} == {4, 3, 0}


def drawn(tiny_data, kind="graphs", **settings):
    """Many rows of batches with these settings, and the same rows without any augmentation."""
    split = Dataset(tiny_data[kind == "captions"]).split("train")
    corpus = Corpus.of(split)
    card = Card(tiny.CONFIG, *map(tuple, (corpus.words, corpus.labels, corpus.predicates)), feature_dim=32)
    card = card.replace(predicate_frequencies=tuple(corpus.predicate_counts.tolist()))
    plain = {"hide_labels": 0, "hide_features": 0, "unknown_labels": 0, "buckets": 1}

    def rows(data):
        if kind == "graphs":
            return GraphBatches(split, card, data, 600, 1, [1], split.has_graph * 1.0)(0, np.arange(600))
        return CaptionBatches(split, corpus, card, data, 600, [1], None, False, np.ones(len(split)))(
            0, np.arange(600)
        )

    return rows(DataConfig(**plain | settings)), rows(DataConfig(**plain))


@pytest.mark.parametrize("kind", ["graphs", "captions"])
def test_an_image_loses_its_labels_or_its_features_at_their_rates_and_never_both(tiny_data, kind):
    batch, plain = drawn(tiny_data, kind, hide_labels=0.4, hide_features=0.2)
    has_boxes = plain.regions.mask.any(axis=1)
    no_labels = (batch.regions.labels == NO_LABEL).all(axis=1)[has_boxes]
    no_features = ~batch.regions.features.any(axis=(1, 2))[has_boxes]
    assert (no_labels.mean(), no_features.mean()) == pytest.approx((0.4, 0.2), abs=0.06)
    assert not (no_labels & no_features).any()
    if kind == "graphs":  # The hidden labels, and only those, become targets.
        np.testing.assert_array_equal(batch.labels + batch.regions.labels, plain.regions.labels)


def test_some_labels_become_unknown(tiny_data):
    batch, plain = drawn(tiny_data, unknown_labels=0.3)
    assert (batch.regions.labels[plain.regions.mask] == UNKNOWN_LABEL).mean() == pytest.approx(0.3, abs=0.04)


def test_jitter_moves_the_layout_as_a_whole(tiny_data):
    batch, plain = drawn(tiny_data, box_jitter=0.15)
    rows = plain.regions.mask.sum(axis=1) >= 2
    (moved, still) = (each.regions.boxes[rows, :2] for each in (batch, plain))
    stretches = np.log((moved[..., 2:] - moved[..., :2]) / (still[..., 2:] - still[..., :2]))
    assert stretches.std() == pytest.approx(0.15, abs=0.02)
    np.testing.assert_allclose(stretches[:, 0], stretches[:, 1], atol=1e-4)
    np.testing.assert_array_equal(np.sign(moved[:, 0] - moved[:, 1]), np.sign(still[:, 0] - still[:, 1]))


def weight_by_predicate(batch):
    return np.bincount(batch.pairs.predicates.ravel(), batch.pairs.weights.ravel())


def test_the_background_weight_scales_unrelated_pairs_alone(tiny_data):
    weighted, plain = map(weight_by_predicate, drawn(tiny_data, background_weight=0.2))
    np.testing.assert_allclose(weighted, plain * [0.2, *[1] * (len(plain) - 1)], rtol=1e-5)


def test_the_rare_weight_moves_weight_from_common_predicates_to_rare_ones(tiny_data):
    weighted, plain = map(weight_by_predicate, drawn(tiny_data, rare_weight=1.0))
    counts = Corpus.of(Dataset(tiny_data[0]).split("train")).predicate_counts
    manual = 1 + counts.mean() / (counts + 10)
    manual *= counts.sum() / (manual * counts).sum()
    np.testing.assert_allclose(weighted / plain, [1, *manual], rtol=1e-5)
    assert weighted.sum() == pytest.approx(plain.sum(), rel=0.01)


def test_links_are_carried_to_the_detections_that_the_model_sees(tmp_path):
    truth = scene([[0, 0, 40, 40], [50, 50, 99, 99], [0, 80, 9, 89]])
    found = [[90, 0, 91, 1], [50, 50, 70, 99], [1, 1, 41, 41], [75, 50, 99, 72], [75, 75, 99, 99]]
    phrases = [[], [[0, 5, [0]], [7, 17, [1]], [19, 24, [2]]]]
    linked = scene(found, captions=["cat", "A cat, three dogs, a yak"], phrases=phrases, truth=truth)
    write_dataset(tmp_path / "d", [linked])
    split = Dataset(tmp_path / "d").split("train")
    assert split[0].phrases == linked.phrases
    card = CARD.replace(outputs=("phrases",), max_regions=4)  # Box 0 is too small to be seen.
    batches = CaptionBatches(split, Corpus.of(split), card, DataConfig(), 200, [0], None, False, np.ones(1))
    lengths, boxes, about = batches(0, np.arange(200)).links
    assert lengths[0, :9].tolist() == [0, 0, 0, 0, 2, 0, 2, 0, 2]
    assert np.argwhere(boxes[0]).tolist() == [[4, 1], [6, 0], [6, 2], [6, 3]]
    assert not about[:, :2].any() and (about[:, 2:9] == about[:, 2:3]).all()
    assert about[:, 2, 1].mean() == pytest.approx(0.25 * 0.6, abs=0.07)
