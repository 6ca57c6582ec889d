"""One writer at a time, and no result on top of what it was made from."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from reformer_jax import Scene, UserError, read_scenes, write_scenes
from reformer_jax.cli import main
from reformer_jax.formats.coco_results import write_coco_results
from reformer_jax.runtime import files, outputs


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
        with pytest.raises(UserError, match="another run is writing"), outputs.claimed(out):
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
        outputs.check,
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
        with outputs.replacing(tmp_path / "out", wait=30) as written:
            time.sleep(0.1)
            written.write_text(str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF", "HEIF"])
def test_no_result_lands_on_a_photograph_whatever_its_name(format, tmp_path):
    pillow_heif.register_heif_opener()
    Image.effect_noise((64, 64), 50).convert("RGB").save(path := tmp_path / "out.png", format)
    before = path.read_bytes()
    with pytest.raises(UserError, match="is a photograph"):
        outputs.write(path, b"a result")
    assert path.read_bytes() == before


def test_earlier_results_are_replaced(tmp_path):
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", outputs.SOFTWARE)
    picture = Image.new("RGB", (9, 9))
    picture.save(tmp_path / "figure.png", pnginfo=mark)
    picture.save(tmp_path / "chart.pdf")
    (tmp_path / "page.html").write_text("<p>\N{ZEBRA FACE}")
    for path in list(tmp_path.iterdir()):
        outputs.write(path, b"new")
        assert path.read_bytes() == b"new"


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("sub/../input.txt", "file", "is an input too"),
        ("link", "file", "is an input too"),
        ("sub", "file", "is a folder"),
        ("input.txt/deep/x", "file", "input.txt is not a folder"),
        ("input.txt", "folder", "is not a folder"),
        ("input.txt", "model", "is not a folder"),
        ("input.txt/x", "data", "input.txt is not a folder"),
        ("sub", "model", "exists already"),
        ("sub", "data", "is not a packed data set"),
        ("x" * 300, "file", "too long"),
        ("file:///tmp/x", "file", "is an address"),
        ("https://127.0.0.1/x", "folder", "is an address"),
        (Path("gs://bucket/x"), "data", "is an address"),
    ],
)
def test_a_refusal_names_its_cause_and_creates_nothing(name, kind, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    Path("sub/weights.safetensors").write_text("The user's own.")
    Path("input.txt").touch()
    Path("link").symlink_to("input.txt")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=cause):
        outputs.check(name, [tmp_path / "input.txt"], kind)
    assert set(tmp_path.rglob("*")) == before


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    outputs.write("~/new/x.html", b"page")
    assert os.listdir() == ["home"] and files.local_path("~/new/x.html").read_bytes() == b"page"
    with pytest.raises(UserError, match="is an input too"):
        outputs.check("home/new/x.html", ["~/new/x.html"])


def test_a_folder_appears_whole_and_keeps_the_users_other_files(tmp_path):
    def pack(fingerprint):
        with outputs.replacing(tmp_path / "data", "data") as stage:
            (stage / "reformer_jax.json").write_text(fingerprint)
            (stage / f"scenes_{fingerprint * 12}.train").touch()
            if fingerprint == "c":
                raise KeyboardInterrupt

    pack("a")
    (tmp_path / "data/LICENSE").touch()
    pack("b")
    with pytest.raises(KeyboardInterrupt):
        pack("c")
    assert sorted(os.listdir(tmp_path / "data")) == [
        "LICENSE",
        "reformer_jax.json",
        f"scenes_{'b' * 12}.train",
    ]
    assert os.listdir(tmp_path) == ["data"] and (tmp_path / "data/reformer_jax.json").read_text() == "b"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_standard_output_that_is_full_or_unread(tiny_data, capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert main(["inspect", str(tiny_data[0])]) == 2
    assert "standard output: No space left" in capsys.readouterr().err
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as unread, contextlib.redirect_stdout(unread):
        assert main(["inspect", str(tiny_data[0])]) == 141
    assert not capsys.readouterr().err
