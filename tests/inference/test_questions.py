"""What a trained model can be asked, and the choices of how it decodes."""

import json
import shutil

import jax
import numpy as np
import pytest
from scipy import special

import reformer_jax
from reformer_jax import Model, UserError
from reformer_jax.cli import main
from reformer_jax.inference.folder import Trained, load_model
from tests import tiny


@pytest.fixture(scope="module")
def model(tiny_run):
    return reformer_jax.load(tiny_run)


@pytest.fixture(scope="module")
def scenes(tiny_data):
    return list(reformer_jax.read_scenes(tiny_data[1], "test"))


@pytest.fixture(scope="module")
def other(model):
    """Random weights, and another depth and width."""
    card = model.card.replace(width=8, encoder_layers=2)
    return Trained(card, tiny.weights(card))


def test_states_probabilities_and_log_probabilities_are_the_network_s(model, scenes):
    scene, long = scenes[5], "a red cat on a bed " * 3 + "gnu"
    network, (regions, _) = model.network(), model.batch([scene])
    words, count = model.card.caption_ids(long), len(scene.boxes)

    def forward(regions, captions):
        encoded = network.encoder(regions)
        return encoded.layers[-1], network.relation_head.all_pairs(encoded), network(regions, captions)

    states, pairs, logits = (np.asarray(x[0]) for x in jax.jit(forward)(regions, tiny.packed([[words]], 20)))
    np.testing.assert_allclose(model.encode(scene), states[:count], atol=1e-5)
    expected = np.where(np.eye(count)[..., None], np.nan, special.softmax(pairs[:count, :count], axis=-1))
    np.testing.assert_allclose(model.predicate_probabilities(scene), expected, atol=1e-5)
    assert len(words) > model.card.config.max_words and words[-1] == 1
    total = special.log_softmax(logits, axis=-1)[np.arange(20), [*words, 0]].sum()
    assert model.log_probability(scene, long) == pytest.approx(total, abs=1e-3)
    assert [len(states) for states in model.encode(scenes)] == [len(each.boxes) for each in scenes]


def test_boxes_that_the_model_does_not_see_have_no_state(tiny_run, scenes):
    card, weights = load_model(tiny_run)
    scene = scenes[5].replace(scores=np.arange(len(scenes[5].boxes)))
    states = Model(Trained(card.replace(max_regions=2), weights)).encode(scene)
    assert np.isnan(states[:-2]).all() and np.isfinite(states[-2:]).all()


@pytest.mark.parametrize(
    "choices", [{"n_best": 4, "no_repeat_ngram": 1}, {"samples": 4, "top_p": 0.9, "seed": 3}]
)
def test_candidates_are_ranked_scored_and_the_same_at_any_batch_size(model, scenes, choices):
    together, apart = (model.describe(scenes, batch_size=size, **choices) for size in (32, 1))
    for scene, found, alone in zip(scenes, together, apart, strict=True):
        if not len(scene.boxes):
            assert found.candidates == ()
            continue
        texts, scores = zip(*found.candidates, strict=True)
        assert texts == tuple(text for text, _ in alone.candidates) and found.caption == texts[0]
        assert len(texts) == 4 and sorted(scores, reverse=True) == list(scores)
        assert model.log_probability(scene, texts) == pytest.approx(scores, abs=1e-3)
    if "seed" in choices:
        again = model.describe(scenes, **choices | {"seed": 4})
        assert [found.candidates for found in again] != [found.candidates for found in together]


def test_an_ensemble_averages_probabilities(model, other, scenes, tiny_run):
    both, scene = Model(load_model(tiny_run), other), scenes[5]
    parts = model, Model(other)
    mean = np.mean([part.predicate_probabilities(scene) for part in parts], axis=0)
    np.testing.assert_allclose(both.predicate_probabilities(scene), mean, atol=1e-5)
    assert np.exp(both.log_probability(scene, "")) == pytest.approx(
        np.mean([np.exp(part.log_probability(scene, "")) for part in parts]), rel=1e-4
    )
    with pytest.raises(
        UserError, match=r"Models 1 and 2 do not share their words \(only one of them has 'gnu'"
    ):
        Model(other, Trained(other.card.replace(words=(*other.card.words, "gnu")), other.weights))


def test_the_tail_divides_by_the_training_frequencies_and_keeps_each_pair_s_total(model, scenes, tiny_data):
    seen = [r.predicate for scene in reformer_jax.read_scenes(tiny_data[0], "train") for r in scene.relations]
    counts = np.array([seen.count(name) for name in model.card.predicates])
    assert model.card.predicate_frequencies == tuple(counts)
    plain = model.predicate_probabilities(scenes[5])[..., 1:]
    lifted = plain / counts**2.0
    lifted *= plain.sum(axis=-1, keepdims=True) / lifted.sum(axis=-1, keepdims=True)
    relations = model.describe(scenes[5], tail=2.0).relations
    for subject, predicate, target, probability in relations:
        assert predicate == model.card.predicates[lifted[subject, target].argmax()]
        assert probability == pytest.approx(lifted[subject, target].max(), rel=1e-4)
    assert any(plain[r.subject, r.object].argmax() != lifted[r.subject, r.object].argmax() for r in relations)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--samples 2 --n-best 2", "Give one of the two"),
        ("--temperature 0.5", "Give a number of samples too"),
        ("--samples 2 --top-p 1.5", "The top p is 1.5. Give 1 or less"),
        ("--samples 2 --temperature nan", "Give a number"),
        ("--beam 2 --n-best 3", "cannot hold the 3 best"),
        ("--split dev2", "has no split 'dev2'"),
    ],
)
def test_choices_that_make_no_sense_are_refused(flags, message, tiny_run, tiny_data, capsys):
    assert main(["predict", str(tiny_data[1]), "--model", str(tiny_run), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_evaluate_keeps_each_prediction_with_scores_that_average_to_its_own(
    tiny_run, tiny_data, tmp_path, capsys
):
    graphs, captioned = (list(reformer_jax.read_scenes(folder)) for folder in tiny_data)
    reformer_jax.pack(
        tmp_path / "both", [g.replace(captions=c.captions) for g, c in zip(graphs, captioned, strict=True)]
    )
    command = ["evaluate", str(tiny_run), str(tmp_path / "both"), "--json", "--no-java", "--out"]
    assert main([*command, str(tmp_path / "kept.jsonl")]) == 0
    scores = json.loads(capsys.readouterr().out)
    for file, names in {
        "kept.jsonl": ["CIDEr-D", "predcls/R@20"],
        "kept.sgcls.jsonl": ["sgcls/R@20"],
    }.items():
        kept = list(reformer_jax.read_scenes(tmp_path / file))
        assert [scene.id for scene in kept] == [scene.id for scene in graphs if scene.split == "test"]
        for name in names:
            assert np.mean([s.metrics[name] for s in kept if name in s.metrics]) == pytest.approx(
                scores[name]
            )
    assert (
        main(
            [
                "score",
                str(tmp_path / "kept.jsonl"),
                "--references",
                str(tmp_path / "both"),
                "--json",
                "--no-java",
            ]
        )
        == 0
    )
    again = json.loads(capsys.readouterr().out)
    for name in ("CIDEr-D", "BLEU-4", "CHAIRi", "predcls/R@20", "predcls/mR@50", "predcls/ngR@50"):
        assert again[name.removeprefix("predcls/")] == pytest.approx(scores[name])
    assert main([*command, str(tiny_run / "model" / "model.json")]) == 2


def test_a_saved_model_has_a_readme_that_stays_once_it_is_the_users(model, tiny_run, tiny_data, tmp_path):
    text = (tiny_run / "model" / "README.md").read_text()
    cider = json.loads((tiny_run / "results.json").read_text())["test"]["CIDEr-D"]
    assert f"| CIDEr-D | {cider:.1f} |" in " ".join(text.split()) and "32 numbers, from `generated`" in text
    workdir = shutil.copytree(tiny_run, tmp_path / "run")
    (workdir / "model" / "README.md").write_text("mine")
    reformer_jax.train(tiny.config(tiny_data, report_split="none"), workdir)
    assert (workdir / "model" / "README.md").read_text() == "mine"
    with pytest.raises(UserError, match="exists already"):
        model.save(workdir / "model")
