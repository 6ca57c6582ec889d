import contextlib
import json
import logging
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from reformer_jax import Scene, UserError, cli
from reformer_jax.detector import Detector, pipeline
from reformer_jax.feature_source import extract_command
from reformer_jax.formats.photos import read_photo
from reformer_jax.formats.scene_file import read_scenes, write_scenes
from reformer_jax.runtime import caches, outputs
from reformer_jax.tools.extract import extract
from tests.detector.tiny_detr import picture


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    paths = [tmp_path / f"photos/{seed}.png" for seed in range(8)]
    for seed, path in enumerate(paths):
        picture(seed).save(path)
    return paths


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out/scenes.jsonl"


@pytest.fixture
def command(tiny_weights, out, monkeypatch):
    monkeypatch.setattr(caches, "enable_compilation_cache", lambda: None)
    for name in ("handlers", "propagate"):  # The command sets these.
        logger = logging.getLogger("reformer_jax")
        monkeypatch.setattr(logger, name, getattr(logger, name))
    fixed = ["--out", out, "--weights", tiny_weights, "--size", 64, "--batch-size", 1]
    chosen = ["--features", "detr", "--regions", "10-50"]
    return lambda *arguments: cli.main(["extract", *map(str, [*chosen, *arguments, *fixed])])


def contents(path):
    return [(scene.id, scene.boxes.tolist(), scene.features.tolist()) for scene in read_scenes(path)]


def boxed(image_id, **fields):
    return Scene(id=image_id, width=96, height=64, **{"boxes": [[0, 0, 30, 30], [40, 9, 90, 60]]} | fields)


def test_command_names_a_damaged_file_and_goes_on(command, photos, out, capsys):
    photos[2].write_bytes(photos[2].read_bytes()[:99])
    assert command(photos[0].parent) == 2
    assert [scene.id for scene in read_scenes(out)] == [photo.name for photo in photos if photo != photos[2]]
    printed = capsys.readouterr()
    assert f"{photos[2]} is damaged" in printed.err and "skipped 1" in printed.err and not printed.out


def test_command_pools_a_graphs_boxes_and_keeps_the_rest(command, detector, photos, out, tmp_path, capsys):
    graph = boxed(3, labels=["cat", "mat"], relations=[(0, "on", 1)], captions=["A cat."], split="val")
    write_scenes(tmp_path / "graphs.jsonl", [graph, boxed("lost")])
    assert command(photos[0].parent, "--boxes", tmp_path / "graphs.jsonl") == 0
    (scene,) = read_scenes(out)
    for name in ("id", "labels", "relations", "captions", "split"):
        assert getattr(scene, name) == getattr(graph, name)
    np.testing.assert_array_equal(scene.features, next(detector.pool([(photos[3], graph)])).features)
    printed = capsys.readouterr().err
    assert "1 images with no photograph, such as lost" in printed and "7 photographs with no boxes" in printed


@pytest.mark.parametrize("shard", ["2/2", "1", "-1/2", "a/b"])
def test_command_refuses_a_bad_shard(command, photos, shard):
    with pytest.raises(SystemExit, match="2"):
        command(photos[0], f"--shard={shard}")


def test_true_boxes_beside_detections_get_features_too(detector, photos, out):
    extract(detector, photos, out, boxes=[boxed(0, boxes=[[40, 9, 90, 60]], truth=boxed(0))])
    (scene,) = read_scenes(out)
    np.testing.assert_allclose(scene.truth.features[1], scene.features[0], atol=5e-3)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999, 1])
def test_run_stopped_at_any_byte_resumes_to_the_same_file(detector, photos, out, share, monkeypatch):
    extract(detector, photos, out, batch_size=1)
    whole, expected = out.read_bytes(), contents(out)
    kept = whole[: int(len(whole) * share)]
    out.write_bytes(kept)
    read = []
    monkeypatch.setattr(pipeline, "read_photo", lambda photo: read.append(photo) or read_photo(photo))
    assert extract(detector, photos, out, batch_size=1) == []
    assert (out.read_bytes(), contents(out)) == (whole, expected)
    assert len(read) == len(photos) - kept.count(b"}")


def test_shards_cover_each_photo_once_in_any_order_and_can_be_joined(detector, photos, tmp_path):
    parts = [tmp_path / f"part{index}.jsonl" for index in range(3)]
    for index, part in enumerate(parts):
        extract(detector, photos[index:] + photos[:index], part, shard=(index, 3), batch_size=1)
        assert len(contents(part)) < len(photos)
    (tmp_path / "joined.jsonl").write_text("".join(part.read_text() for part in parts))
    extract(detector, photos, tmp_path / "whole.jsonl", batch_size=1)
    assert sorted(contents(tmp_path / "joined.jsonl")) == contents(tmp_path / "whole.jsonl")


@pytest.mark.parametrize("text", ["my notes", "[1]\n", json.dumps({"id": 1, "width": 2, "height": 3})])
def test_someone_elses_file_is_left_as_it_is(detector, photos, tmp_path, text):
    (tmp_path / "mine.jsonl").write_text(text)
    with pytest.raises(UserError, match="line 1 was not written by extract"):
        extract(detector, photos, tmp_path / "mine.jsonl")
    assert (tmp_path / "mine.jsonl").read_text() == text


def test_resuming_with_other_settings_is_refused(detector, tiny_weights, photos, out):
    extract(detector, photos, out, boxes=[boxed(0)])
    assert extract(detector, photos, out, boxes=[boxed(0)]) == []
    for boxes in (None, [boxed(0, boxes=[[1, 2, 3, 4]])]):
        with pytest.raises(UserError, match="with other boxes"):
            extract(detector, photos, out, boxes=boxes)
    with pytest.raises(UserError, match=r"size=64.*size=96.*--size 64 --regions 10-50"):
        extract(Detector(tiny_weights, size=96, features="detr"), photos, out)
    assert len(contents(out)) == 1


def test_lost_features_are_noticed(detector, photos, out):
    extract(detector, photos[:1], out)
    shutil.rmtree(f"{out}.features")
    with pytest.raises(UserError, match="are gone"):
        extract(detector, photos, out)


def test_two_runs_cannot_share_a_file(detector, photos, out):
    with outputs.claimed(out), pytest.raises(UserError, match="another run"):
        extract(detector, photos, out)


def test_unwritable_output_is_named(detector, photos):
    for out in (photos[0].parent, photos[0] / "scenes.jsonl"):
        with pytest.raises(UserError, match=out.name):
            extract(detector, photos, out)


def test_ambiguous_ids_are_refused_before_anything_is_written(detector, photos, out, tmp_path):
    picture().save(tmp_path / "0.jpg")
    for more, boxes, reason in [
        ([tmp_path / "0.jpg"], [boxed(0)], "may be"),
        ([], [boxed(0), boxed("0.png")], "given twice"),
        ([], [boxed("other")], "Use file names as ids"),
    ]:
        with pytest.raises(UserError, match=reason):
            extract(detector, photos + more, out, boxes=boxes)
    assert not out.exists()


def test_features_option_is_recorded_and_never_mixed(command, photos, out, tiny_dinov2_weights):
    assert command(photos[0], "--features", "dinov2") == 0
    assert command(photos[1]) == 2
    (scene,) = read_scenes(out)
    assert "/dinov2=" in scene.feature_source
    assert "--features dinov2 --detector detr --size 64 --regions 10-50" in extract_command(
        scene.feature_source
    )


@pytest.fixture
def trips(tmp_path):
    for seed, trip in enumerate(["may", "june"]):
        (tmp_path / "trips" / trip).mkdir(parents=True)
        picture(seed).save(tmp_path / "trips" / trip / "1.png")
    return [tmp_path / "trips/may", tmp_path / "trips/june"]


def test_another_photograph_of_a_finished_name_is_refused(detector, trips, out):
    extract(detector, trips[:1], out)
    before = out.read_bytes()
    for folders in (trips[1:], trips):
        with pytest.raises(UserError, match=r"another photograph than .*june/1\.png"):
            extract(detector, folders, out)
    assert extract(detector, [shutil.move(trips[0], out.parent / "moved")], out) == []
    assert out.read_bytes() == before


def test_a_file_without_digests_is_resumed_and_compared_by_size(detector, trips, photos, out):
    extract(detector, trips[:1], out)
    out.write_text(json.dumps({k: v for k, v in json.loads(out.read_text()).items() if k != "photo_digest"}))
    extract(detector, [trips[0], photos[0]], out)
    assert [scene.id for scene in read_scenes(out)] == ["1.png", "0.png"]
    picture(0, 64, 96).save(trips[0] / "1.png")
    with pytest.raises(UserError, match="another photograph"):
        extract(detector, trips[:1], out)


def test_boxes_find_their_photograph_by_its_path(detector, trips, out):
    given = [boxed("images/june/1.png"), boxed("trips\\may\\1.png")]
    extract(detector, trips, out, boxes=given)
    expected = detector.pool(zip([picture(1), picture(0)], given, strict=True))
    for found, scene in zip(read_scenes(out), expected, strict=True):
        np.testing.assert_array_equal(found.features, scene.features)


def test_a_renamed_file_keeps_its_features(detector, trips, out):
    extract(detector, trips[:1], out)
    before = contents(renamed := out.rename(out.with_name("may.jsonl")))
    extract(detector, trips[1:], out)
    assert contents(renamed) == before != contents(out)


def test_a_run_that_wakes_after_its_successor_adds_nothing(detector, photos, out, monkeypatch):
    @contextlib.contextmanager
    def lapsed(path):
        with tempfile.TemporaryDirectory(dir=photos[0].parents[1]) as stage:
            yield Path(stage)

    def suspended(todo, **options):
        for position, scene in enumerate(detector.detect(todo, **options)):
            if position == 2:
                extract(detector, photos[:5], out)
            yield scene

    out.parent.mkdir()
    monkeypatch.setattr(outputs, "claimed", lapsed)
    extract(SimpleNamespace(detect=suspended, feature_source=detector.feature_source), photos, out)
    assert [scene.id for scene in read_scenes(out)] == [photo.name for photo in photos[:5]]
