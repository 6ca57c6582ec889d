"""Bad input is named by file, line and id, can be skipped, and never crashes or runs code."""

import contextlib
import gzip
import json
import os
import random

import h5py
import numpy as np
import pytest

from reformer_jax import UserError
from reformer_jax.data.packing import pack
from reformer_jax.formats.parsing.report import Report
from tests.formats import files
from tests.formats.test_layouts import CAPTIONS, REGIONS


def cell(column, value):
    return lambda image, row: [*row[:column], value(image, row[column]), *row[column + 1 :]]


BAD_ROWS = {
    "4 columns": lambda image, row: row[:4],
    "features is cut off": cell(5, lambda image, text: text[:-7]),
    "not base64": cell(5, lambda image, text: "*" + text[1:]),
    "6 wide": cell(5, lambda image, text: text[: len(text) // 2]),
    "does not fit 9 boxes": cell(3, lambda image, count: 9),
    "limit is 10,000": cell(3, lambda image, count: 10**9),
    "NaN": cell(5, lambda image, text: files.b64(image.features * np.nan)),
    "float16": cell(5, lambda image, text: files.b64(image.features + 70000)),
    "ends before it starts": cell(4, lambda image, text: files.b64(image.boxes[:, ::-1])),
    "fractions": cell(4, lambda image, text: files.b64(image.boxes / 640)),
    "swapped": lambda image, row: [row[0], row[2], row[1], *row[3:]],
}


@pytest.mark.parametrize("problem", BAD_ROWS)
@pytest.mark.parametrize("line", [1, 2])
def test_a_bad_row(problem, line, tmp_path, images):
    rows = list(map(files.row6, images))
    image = images[line - 1]
    rows[line - 1] = BAD_ROWS[problem](image, rows[line - 1])
    path, out = files.tsv(tmp_path / "rows.tsv", rows), tmp_path / "out"
    with pytest.raises(
        UserError, match=rf"rows.tsv, line {line}[,:] image {image.id}.*{problem}.*--skip-bad"
    ):
        pack(out, regions=path)
    assert os.listdir(tmp_path) == ["rows.tsv"]
    dataset = pack(out, regions=path, skip_bad=True)
    assert [scene.id for scene in dataset.split("train")] == [i.id for i in images if i is not image]
    assert f"rows.tsv, line {line}" in (out / "notes.txt").read_text() and problem in dataset.notes[0]


@pytest.mark.parametrize("problem", ["4 columns", "features is cut off", "6 wide"])
def test_a_cut_row_that_comes_again_whole(problem, tmp_path, images, join):
    rows = list(map(files.row6, images))
    path = files.tsv(tmp_path / "rows.tsv", [BAD_ROWS[problem](images[0], rows[0]), *rows[::-1]])
    scenes = join(Report(skip_bad=True), regions=path)
    np.testing.assert_array_equal(scenes[2].features, images[0].features)


def test_label_rows_that_disagree_with_feature_rows(tmp_path, images, join):
    options = files.oscar(tmp_path, images)
    files.tsv(tmp_path / "label.tsv", ((i.id, json.dumps(files.objects(i)[1:])) for i in images))
    with pytest.raises(
        UserError, match=r"391895: it has 4 boxes at .*feature.tsv, line 1 but 3 at .*label.tsv"
    ):
        join(**options)


@pytest.mark.parametrize("layout", [files.genome_scene_graphs, files.vg150])
def test_a_relation_to_a_box_that_is_not_there(layout, tmp_path, images, join):
    images[1].relations = [(0, "on", 2)]
    options = layout(tmp_path, images)
    with pytest.raises(UserError, match=r"(item 2|row 1)[,:] image 42.* not there"):
        join(**options)
    assert [scene.id for scene in join(Report(skip_bad=True), **options)] == [391895, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b" \n", "empty"),
        (b" " * 100_000 + b"x" + b" " * 100_000, "no format"),
        (gzip.compress(b"image,caption\n" * 99)[:-12], "cut off"),
        (b"\x89HDF\r\n\x1a\n", "cut off"),
        (b"\x01\x02\x03\0\0\0", "binary"),
        (b'{"images": [\n{"id": 1},\n{"id": ', "line 3: the JSON is broken or cut off"),
        (b"[" * 1_000_000, "nested deeper"),
        (b'{"id": 1, "boxes": ' + b"[" * 20_000 + b"]" * 20_000 + b"}", "nested deeper"),
    ],
    ids=range(10),
)
def test_a_file_that_is_not_data(content, message, tmp_path, join):
    (tmp_path / "features.tsv").write_bytes(content)
    with pytest.raises(UserError, match=f"features.tsv.*{message}"):
        join(regions=tmp_path / "features.tsv")


@pytest.mark.parametrize("start", ["1\t", '[{"caption": "'])
def test_an_endless_line_is_refused_at_the_limit(start, tmp_path, join, monkeypatch):
    monkeypatch.setattr("reformer_jax.formats.parsing.text.MAX_LINE", 2**21)
    (tmp_path / "bomb").write_bytes(gzip.compress(start.encode()) + gzip.compress(b"A" * 2**22) * 10_000)
    with pytest.raises(UserError, match="longer than the limit"):
        join(regions=tmp_path / "bomb")


def test_an_array_is_refused_by_its_header(tmp_path, join):
    with open(tmp_path / "1.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 4)}
        )
    with h5py.File(tmp_path / "huge.hdf5", "w") as file:
        file.create_dataset("1_features", (10**9, 2048), "f4", chunks=(1, 2048))
    for name in ("1.npy", "huge.hdf5"):
        with pytest.raises(UserError, match="limit"):
            join(regions=tmp_path / name)


def test_a_pickle_in_an_npz_cannot_run_code(tmp_path, images, join):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "1.npz", x=images[0].features, bbox=images[0].boxes, info={"objects_id": Trap()})
    with pytest.raises(UserError, match="could run code"):
        join(regions=tmp_path / "1.npz")
    assert not (tmp_path / "ran").exists()


JUNK = [
    b"",
    b'"',
    b"\t",
    b"\n",
    b",",
    b"[",
    b"}",
    b"-",
    b"9" * 30,
    b"1e999",
    b"\xff",
    b"\0",
    b"\\ud800",
    b"=",
]
VALUES = [None, True, -1, 1.5, 10**400, float("nan"), "", "x", "\ud800", [], [[]], [None], {}, {"a": 1}]


def damage(data, choices):
    """Changes a few bytes, or one value of a JSON file, which gets past the syntax to the reader's logic."""
    with contextlib.suppress(ValueError, IndexError):
        head, newline, rest = data.partition(b"\n")
        node = root = json.loads(head)
        while choices.random() < 0.95:
            key = choices.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or choices.random() < 0.25:
                node[key] = choices.choice(VALUES)
                return json.dumps(root).encode() + newline + rest
            node = node[key]
    at = choices.randrange(min(len(data), choices.choice([80, len(data)])))
    return data[:at] + choices.choice(JUNK) + data[at + choices.choice([0, 1, 5, len(data)]) :]


GRAPHS = [files.visual_genome, files.genome_scene_graphs, files.vrd, files.vg150]


@pytest.mark.parametrize("layout", [layout for layout, _ in REGIONS] + GRAPHS + CAPTIONS)
def test_damaged_files_raise_nothing_but_user_errors(layout, tmp_path, images, join):
    options = layout(tmp_path, images)
    options = options if isinstance(options, dict) else {"captions": options}
    paths, choices = sorted(path for path in tmp_path.rglob("*") if path.is_file()), random.Random(0)
    refused = 0
    for _ in range(int(os.environ.get("REFORMER_JAX_FUZZ_ROUNDS", 40))):
        path = choices.choice(paths)
        clean = path.read_bytes()
        path.write_bytes(damage(clean, choices))
        try:
            join(Report(skip_bad=choices.random() < 0.5), **options)
        except UserError:
            refused += 1
        path.write_bytes(clean)
    assert refused
