import numpy as np
import pytest

import reformer_jax
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.demo import generate
from reformer_jax.data.writing import write_dataset
from reformer_jax.inference.folder import load_model
from reformer_jax.model.embedding import STANDARDIZER, Standardizer
from reformer_jax.training.planning.first_weights import feature_statistics
from tests import tiny


def test_the_units_and_offset_of_features_do_not_change_training(tmp_path):
    losses = []
    for name, factor, offset in (("plain", 1, 0), ("shifted", 4, 8)):
        scenes = [
            # Eighths, so that float16 holds both exactly.
            scene.replace(features=np.round(8 * scene.features) / 8 * factor + offset)
            for scene in generate(0, {"train": 24})
        ]
        write_dataset(tmp_path / name, scenes)
        config = tiny.config((tmp_path / name, ""), report_split="none")
        reformer_jax.train(config, tmp_path / f"{name}-run")
        losses.append([line["loss"] for line in tiny.logged(tmp_path / f"{name}-run")])
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)


def test_the_first_stages_statistics_are_never_trained(tiny_data, tiny_run):
    weights = load_model(tiny_run)[1]
    measured = feature_statistics(Dataset(tiny_data[0]).split("train"), 16)
    assert len(measured) == 2
    for name, array in measured.items():
        np.testing.assert_array_equal(weights[name], array)


def test_a_wide_feature_is_centred_and_as_long_as_the_models_vectors(tmp_path):
    random = np.random.default_rng(0)
    scenes = [
        scene.replace(features=random.normal(5, 3, (len(scene.boxes), 400)))
        for scene in generate(0, {"train": 300})
    ]
    write_dataset(tmp_path / "data", scenes)
    measured = feature_statistics(Dataset(tmp_path / "data").split("train"), 25)
    standardize = Standardizer(400)
    standardize.mean[...], standardize.scale[...] = (
        measured[STANDARDIZER + key] for key in ("mean", "scale")
    )

    result = np.asarray(standardize(np.concatenate([scene.features for scene in scenes])))
    assert np.abs(result.mean(axis=0)).max() < 0.05
    assert (result**2).sum(axis=1).mean() == pytest.approx(25, rel=0.15)
    assert not standardize(np.zeros((1, 400), np.float16)).any(), "a hidden feature"
