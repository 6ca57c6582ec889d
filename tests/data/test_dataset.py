"""Packed data sets: the round trip, stock TFDS, and that a failure harms nothing."""

import concurrent.futures
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, UserError
from reformer_jax.data.dataset import Dataset
from reformer_jax.data.writing import write_dataset
from reformer_jax.runtime import files
from tests.formats.scenes import assert_same, scenes


def numbered(count, width=8):
    for index in range(count):
        features = np.full((1 + index % 3, width), index, np.float32)
        yield Scene(id=index, width=64, height=48, boxes=[[0, 1, 20, 30]] * len(features), features=features)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@given(st.lists(scenes(), min_size=1, max_size=5))
def test_round_trip(tmp_path, written):
    write_dataset(tmp_path / "out", written)
    dataset = Dataset(tmp_path / "out")
    assert set(dataset.splits) == {scene.split or "train" for scene in written}
    for split in map(dataset.split, dataset.splits):
        expected = [scene for scene in written if (scene.split or "train") == split.name]
        for read, brief, scene in zip(split, split.annotations(), expected, strict=True):
            assert_same(read, scene)
            assert_same(
                brief, scene.replace(features=None, truth=scene.truth and scene.truth.replace(features=None))
            )
        assert split.region_counts.tolist() == [len(scene.boxes) for scene in expected]
        assert split.true_region_counts.tolist() == [len(scene.annotated.boxes) for scene in expected]
        assert split.caption_counts.tolist() == [len(scene.captions) for scene in expected]
        assert split.has_graph.tolist() == [scene.annotated.relations is not None for scene in expected]
        for name in ("truth", "labels", "features"):
            assert getattr(split, f"has_{name}").tolist() == [getattr(s, name) is not None for s in expected]


@pytest.mark.parametrize("with_features", [True, False])
def test_stock_tfds_opens_it_without_tensorflow(with_features, tmp_path):
    import tensorflow_datasets as tfds

    features = [[0.5, 1, 2], [3, 4, 5]] if with_features else None
    truth = Scene(
        id=7, width=64, height=48, boxes=[[0, 1, 2, 3]] * 2, relations=[(1, "on", 0)], features=features
    )
    scene = truth.replace(relations=None, truth=truth, captions=["Café"], split="val")
    write_dataset(tmp_path / "out", [scene, Scene(id="empty", width=1, height=1, split="val")])
    full, empty = tfds.builder_from_directory(tmp_path / "out").as_data_source("val")
    assert (full["id"], full["captions"], full["size"].tolist()) == (b"7", ["Café".encode()], [64, 48])
    assert (full["truth"]["pairs"].tolist(), full["truth"]["predicates"]) == ([[1, 0]], [b"on"])
    assert full["features"].dtype == np.float16 and full["features"].tolist() == (features or [])
    assert empty["boxes"].shape == (0, 4) and "tensorflow" not in sys.modules


def test_regions_alone_are_the_scene_without_its_targets(tiny_data):
    for split in (Dataset(folder).split("train") for folder in tiny_data):
        whole, alone = (split.read([8], regions_only)[0] for regions_only in (False, True))
        assert (whole.captions or whole.relations) and (alone.captions, alone.relations) == ((), None)
        np.testing.assert_equal(vars(alone), vars(whole.replace(captions=(), relations=None)))


def test_random_access_from_threads_and_after_pickling(tmp_path):
    write_dataset(tmp_path / "out", numbered(300))
    split = Dataset(tmp_path / "out").split("train")
    assert [scene.id for scene in split.read(np.array([299, 0, 0, -2]))] == [299, 0, 0, 298]
    with pytest.raises(IndexError):
        split[300]
    order = np.random.default_rng(0).integers(300, size=2000)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        read = pool.map(pickle.loads(pickle.dumps(split)).__getitem__, order)
        assert [scene.features[0, 0] for scene in read] == order.tolist()


def test_reading_imports_neither_tfds_nor_grain(tmp_path):
    write_dataset(tmp_path / "out", numbered(1))
    code = (
        "import sys; from reformer_jax.formats.joining import read_regions;"
        "from reformer_jax import read_scenes; from reformer_jax.data.dataset import Dataset;"
        "list(read_scenes(sys.argv[1]));"
        "Dataset(sys.argv[1]).split('train')[0]; sys.exit(any(m in sys.modules for m in sys.argv[2:]))"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "out", "tensorflow_datasets", "grain", "jax"], check=True
    )


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    changed = [scene.replace(features=scene.features + (scene.id == 2)) for scene in numbered(3)]
    for name, written in {"a": numbered(3), "b": numbered(3), "c": changed}.items():
        write_dataset(tmp_path / name, written)
    shutil.move(tmp_path / "b", tmp_path / "moved")
    a, moved, c = (Dataset(tmp_path / name) for name in ("a", "moved", "c"))
    assert a.fingerprint == moved.fingerprint != c.fingerprint and moved.split("train")[2].id == 2


def test_folders_that_cannot_be_opened(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(UserError, match=r"does not exist.*reformer-jax pack"):
        Dataset(out)
    write_dataset(out, numbered(2))
    with pytest.raises(UserError, match="no split 'val', only train"):
        Dataset(out).split("val")
    os.truncate(next(out.glob("*.array_record*")), 100)
    with pytest.raises(UserError, match="damaged"):
        Dataset(out).split("train")[0]
    manifest = out / "reformer_jax.json"
    manifest.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        Dataset(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": [[1.0]]}, "1 wide"),
        ({"feature_source": "other"}, "--feature-source"),
        ({"split": "a-b"}, "cannot name a split"),
        ({"captions": ["\ud800"]}, "Unicode"),
    ],
)
def test_scenes_that_cannot_be_stored(change, message, tmp_path):
    scene = next(numbered(1)).replace(feature_source="one")
    with pytest.raises(UserError, match=message):
        write_dataset(tmp_path / "out", [scene, scene.replace(**change)])
    assert not os.listdir(tmp_path)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "features.json").write_text("mine")
    for target, message in ((tmp_path, "left alone"), (tmp_path / "features.json", "not a folder")):
        with pytest.raises(UserError, match=message):
            write_dataset(target, numbered(1))
    assert contents(tmp_path) == {"features.json": b"mine"}


def test_an_interrupt_or_a_second_writer_harms_nothing(tmp_path):
    def interrupted():
        yield from numbered(5)
        with pytest.raises(UserError, match="another run"):
            write_dataset(tmp_path / "out", numbered(1))
        raise KeyboardInterrupt

    write_dataset(tmp_path / "out", numbered(2))
    before = contents(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        write_dataset(tmp_path / "out", interrupted())
    assert contents(tmp_path / "out") == before


FAILING = """
import os, resource, signal, sys
import numpy as np
from reformer_jax import Scene, UserError
from reformer_jax.data.writing import write_dataset

def scenes():
    for index in range(200):
        yield Scene(id=index, width=9, height=9, boxes=[[0, 0, 5, 5]], features=np.ones((1, 20_000)))
    if sys.argv[2] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
try:
    write_dataset(sys.argv[1], scenes())
except UserError as error:
    sys.exit(str(error))
"""


@pytest.mark.parametrize("how", ["full", "killed"])
def test_a_full_disk_or_a_kill_harms_nothing(how, tmp_path):
    out = tmp_path / "out"
    write_dataset(out, numbered(2))
    result = subprocess.run([sys.executable, "-c", FAILING, out, how], capture_output=True, text=True)
    assert "Make room" in result.stderr if how == "full" else result.returncode == -signal.SIGKILL
    assert [scene.id for scene in Dataset(out).split("train")] == [0, 1]
    write_dataset(out, numbered(3))
    write_dataset(tmp_path / "fresh", numbered(3))
    assert contents(out).keys() == contents(tmp_path / "fresh").keys()


def test_an_upload_that_breaks_off_leaves_the_old_data_set(bucket, monkeypatch):
    def breaking(finished, path, publish=files.publish):
        if path.name == "dataset_info.json":
            raise OSError("The connection broke")
        publish(finished, path)

    write_dataset("gs://bucket/data", numbered(2))
    with monkeypatch.context() as patch, pytest.raises(UserError, match="connection broke"):
        patch.setattr(files, "publish", breaking)
        write_dataset("gs://bucket/data", numbered(3))
    assert [scene.id for scene in Dataset("gs://bucket/data").split("train")] == [0, 1]
    write_dataset("gs://bucket/data", numbered(4))
    assert len(Dataset("gs://bucket/data").split("train")) == 4
    assert sum("array_record" in name for name in bucket.names()) == 1


@pytest.mark.slow
def test_a_split_past_1000_mib(tmp_path):
    scene = Scene(
        id=0, width=9, height=9, boxes=[[0, 0, 5, 5]] * 36, features=np.ones((36, 2048), np.float16)
    )
    write_dataset(tmp_path / "out", (scene.replace(id=index) for index in range(7500)))
    assert next((tmp_path / "out").glob("*.array_record*")).stat().st_size > 1000 * 2**20
    assert Dataset(tmp_path / "out").split("train")[7499].id == 7499
