import json
import logging
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, UserError
from reformer_jax.formats.joining import read_regions
from reformer_jax.formats.scene_file import read_scenes, scene_to_json, write_scenes
from tests.formats.scenes import assert_same, scenes

LINE = {"id": "img7", "split": "train", "width": 640, "height": 480, "boxes": [[12, 30, 200.1, 410]]}
LINE |= {"labels": ["person"], "scores": [0.99], "captions": ["A rider."], "relations": [[0, "near", 0]]}


@given(st.lists(scenes(), max_size=3))
def test_round_trip_to_a_moved_folder(tmp_path, written):
    shutil.rmtree(tmp_path / "moved", ignore_errors=True)
    write_scenes(tmp_path / "new" / "scenes.jsonl", written)
    (tmp_path / "new").rename(tmp_path / "moved")
    for read, scene in zip(read_scenes(tmp_path / "moved" / "scenes.jsonl"), written, strict=True):
        assert_same(read, scene)


@pytest.mark.parametrize(
    "results",
    [
        {"candidates": [("a café", -0.1 - 0.2), ("", -np.inf)], "metrics": {"CIDEr-D": 1 / 3, "R@50": 0}},
        {"candidates": [], "metrics": {}},
        {"phrases": [[(0, 7, [0])]], "caption_phrases": [(2, 6, [0])], "graph": [(0, "near", 0, 0.5)]},
    ],
)
def test_all_of_a_prediction_comes_back(results, tmp_path):
    write_scenes(tmp_path / "s.jsonl", [scene := Scene(**LINE, caption="a café", **results)])
    for read in (read_scenes, read_regions):
        assert_same(*read(tmp_path / "s.jsonl"), scene)


def test_a_line_is_written_as_people_write_it():
    assert json.dumps(scene_to_json(Scene(**LINE))) == json.dumps(LINE)


def test_a_file_can_be_rewritten_from_itself_and_survives_a_failure(tmp_path):
    def failing():
        yield Scene(**LINE, features=[[9.0]])
        raise KeyboardInterrupt

    path = tmp_path / "scenes.jsonl"
    write_scenes(path, [Scene(**LINE, features=[[value]]) for value in (1.0, 2.0)])
    write_scenes(path, (scene for scene in read_scenes(path) if scene.features.item() == 2))
    with pytest.raises(KeyboardInterrupt):
        write_scenes(path, failing())
    assert [scene.features.item() for scene in read_scenes(path)] == [2]
    assert sorted(os.listdir(tmp_path)) == ["scenes.jsonl", "scenes.jsonl.features"]


def test_a_renamed_or_copied_file_keeps_its_features_when_its_name_is_used_again(tmp_path):
    path = tmp_path / "scenes.jsonl"
    for value, keep in enumerate([os.rename, shutil.copy, shutil.copy]):
        write_scenes(path, [Scene(**LINE, features=[[value]])])
        keep(path, tmp_path / f"{value}.jsonl")
    assert [next(read_scenes(tmp_path / f"{value}.jsonl")).features.item() for value in range(3)] == [0, 1, 2]


def test_a_name_table_is_written_once_and_holds_until_another(tmp_path):
    table = (("label", "man", "person"),)
    tables = [table, table, None, None, table]
    write_scenes(path := tmp_path / "s.jsonl", [Scene(**LINE, renamings=each) for each in tables])
    assert [scene.renamings for scene in read_scenes(path)] == tables
    assert path.read_text().count('"man"') == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": None}, "no width"),
        ({"features": "absent.npy"}, "absent.npy does not exist"),
        ({"features": "two.npy"}, "1 boxes but 2 features"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]]}, "fractions"),
        ({"truth": {"boxes": [], "relations": [[0, "on", 1]]}}, "not there"),
    ],
)
def test_a_bad_line_is_named(change, message, tmp_path):
    np.save(tmp_path / "two.npy", np.ones((2, 3)))
    (tmp_path / "s.jsonl").write_text(f"{json.dumps(LINE)}\n\n{json.dumps(LINE | change)}\n")
    with pytest.raises(UserError, match=f"s.jsonl, line 3[,:] image 'img7'.*{message}"):
        list(read_scenes(tmp_path / "s.jsonl"))


def test_a_misspelt_key_is_not_ignored_in_silence(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("reformer_jax"), "propagate", True)
    (tmp_path / "s.jsonl").write_text(json.dumps(LINE | {"feature": "x.npy"}))
    list(read_scenes(tmp_path / "s.jsonl"))
    assert "'feature'" in caplog.text
