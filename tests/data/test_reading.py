"""`read_scenes` gives the same scenes from a scene file and from a packed folder."""

import pytest

from reformer_jax import Scene, UserError, pack, read_scenes, write_scenes
from reformer_jax.data.demo import generate
from reformer_jax.data.writing import write_dataset
from tests.formats.scenes import assert_same

SCENES = [
    scene.replace(features=scene.features.astype("float16"))
    for scene in generate(0, {"train": 3, "val": 2, "test": 1})
]


@pytest.mark.parametrize("write", [write_scenes, write_dataset])
def test_all_splits_or_one(write, tmp_path):
    write(tmp_path / "scenes", SCENES)
    for split, expected in {None: SCENES, "test": SCENES[5:], "dev": SCENES[3:5]}.items():
        for read, scene in zip(read_scenes(tmp_path / "scenes", split), expected, strict=True):
            assert_same(read, scene)
    with pytest.raises(UserError, match=r"no split 'tset', only .*val"):
        list(read_scenes(tmp_path / "scenes", "tset"))


def test_scenes_without_a_split_get_one_only_by_packing(tmp_path):
    write_scenes(tmp_path / "file", [SCENES[0].replace(split=None)])
    pack(tmp_path / "folder", tmp_path / "file")
    assert [scene.split for name in ("file", "folder") for scene in read_scenes(tmp_path / name)] == [
        None,
        "train",
    ]
    with pytest.raises(UserError, match="no split 'train', nor any other"):
        list(read_scenes(tmp_path / "file", "train"))
    with pytest.raises(UserError, match="not a packed data set"):
        list(read_scenes(tmp_path))


def test_a_folder_in_a_bucket(bucket):
    write_dataset("gs://bucket/data", SCENES)
    assert [scene.id for scene in read_scenes("gs://bucket/data")] == [scene.id for scene in SCENES]


@pytest.mark.parametrize("results", [{"candidates": [("a cat", -0.5)]}, {"metrics": {"CIDEr-D": 101.9}}])
@pytest.mark.parametrize("from_file", [True, False])
def test_packing_says_that_it_leaves_results_out(results, from_file, tmp_path):
    scenes = [Scene(id=1, width=9, height=9), Scene(id=2, width=9, height=9, **results)]
    write_scenes(tmp_path / "file", scenes)
    dataset = pack(tmp_path / "out", tmp_path / "file" if from_file else scenes)
    assert 'predictions whose "candidates" and "metrics" are left out (1): 2' in dataset.notes
    assert [(scene.candidates, scene.metrics) for scene in read_scenes(tmp_path / "out")] == [
        (None, None)
    ] * 2
