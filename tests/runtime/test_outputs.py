"""One writer at a time, and no result on top of what it was made from."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from reformer_jax import Scene, UserError, read_scenes, write_scenes
from reformer_jax.figures import files
from reformer_jax.formats.coco_results import write_coco_results
from reformer_jax.runtime import outputs
from reformer_jax.tools.journal import open_journal


def scenes(*ids):
    return [Scene(id=image, width=9, height=9, caption="a cat") for image in ids]


def test_a_second_writer_is_refused_and_the_first_is_whole(tmp_path):
    out, link = tmp_path / "out.jsonl", tmp_path / "link.jsonl"
    link.symlink_to(out)

    def interrupted():
        yield from scenes(1)
        for path in (out, link):
            with pytest.raises(UserError, match="another run is writing"):
                write_scenes(path, scenes(7))
        with pytest.raises(UserError, match="another run is writing"), open_journal(out, "detr"):
            pass
        yield from scenes(2)

    write_scenes(link, interrupted())
    assert [scene.id for scene in read_scenes(out)] == [1, 2]
    assert link.is_symlink() and sorted(os.listdir(tmp_path)) == ["link.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_scenes(path, scenes(1)),
        lambda path: write_coco_results(scenes(1), path),
        lambda path: outputs.write(path, b"<html>"),
        files.check_output,
    ],
)
def test_no_result_lands_on_a_model_a_run_or_a_data_set(write, tmp_path):
    names = ["run/run.json", "run/results.json", "run/scst/checkpoints/4/state", "run/model/model.json"]
    names += ["run/model/weights.safetensors", "data/reformer_jax.json", "data/features.json", "att/7.npz"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"format_version": 1}')
    (tmp_path / "link").symlink_to(tmp_path / "run/model/model.json")
    for name in [*names, "link"]:
        with pytest.raises(UserError, match="would be overwritten"):
            write(tmp_path / name)
        assert (tmp_path / name).read_text() == '{"format_version": 1}'
    (tmp_path / "run.json").write_text("{}")  # Somebody else's.
    for name in ("run/predictions.json", "results.json"):
        write(tmp_path / name)


def test_a_bucket_gets_a_finished_output_or_nothing(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs.write("gs://bucket/out/page.html", b"first")
    with pytest.raises(KeyboardInterrupt), outputs.replacing("gs://bucket/out/page.html") as written:
        written.write_bytes(b"half")
        raise KeyboardInterrupt
    assert bucket.names() == {"out/page.html"} and bucket.read("out/page.html") == b"first"
    assert not os.listdir(tmp_path)


def test_writers_that_wait_each_get_their_turn(tmp_path):
    def write(number):
        with outputs.replacing(tmp_path / "out", brief=True) as written:
            time.sleep(0.1)
            written.write_text(str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
