"""Captions and graphs as public data sets and their tools export them."""

import csv
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reformer_jax import Scene, UserError, pack, write_scenes
from reformer_jax.cli import main
from reformer_jax.formats.joining import read_regions
from reformer_jax.formats.parsing import json_stream, records
from reformer_jax.formats.parsing.piece import Context
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.readers import recognise
from tests.formats.files import write
from tests.formats.scenes import read_captions

CAPTIONS = {"a.jpg": ["A cat, asleep.", 'A "tabby" on a child\'s bed'], "b c.jpg": ["Un café", "两只狗"]}
PAIRS = [(name, caption) for name, captions in CAPTIONS.items() for caption in captions]
BYTES = b"\xff\xd8,\"'\n" * 30_000


def as_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def as_lines(path, rows):
    return write(path, "".join(json.dumps(row, default=lambda _: "...") + "\n" for row in rows))


def as_list(path, rows):
    return write(path, json.dumps(rows, default=lambda _: "...", indent=1))


def as_data(path, rows):
    return write(path, json.dumps({"dataset_name": "mine", "data": rows}, default=lambda _: "..."))


def as_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


ROWS = {
    "metadata": [{"file_name": name, "text": caption} for name, caption in PAIRS],
    "row ids": [{"id": n, "caption": caption, "image": name} for n, (name, caption) in enumerate(PAIRS)],
    "sizes too": [{"id": 1, "width": 9, "height": 9, "file_name": name, "text": c} for name, c in PAIRS],
    "lists": [{"captions": captions, "file_path": name} for name, captions in CAPTIONS.items()],
    "JSON lists": [{"raw": json.dumps(captions), "filename": name} for name, captions in CAPTIONS.items()],
    "NumPy lists": [{"image": name, "caption": str(np.array(c, object))} for name, c in CAPTIONS.items()],
    "objects": [{"filename": name, "sentences": [{"raw": s} for s in c]} for name, c in CAPTIONS.items()],
    "bytes": [{"image": {"bytes": BYTES, "path": None}, "file_name": n, "caption": c} for n, c in PAIRS],
    "bytes and path": [{"image": {"bytes": BYTES, "path": name}, "text": c} for name, c in PAIRS],
    "flags": [
        {"image": name, "caption": caption, "is_rejected": caption == "spam"}
        for name, caption in [*PAIRS, ("a.jpg", "spam")]
    ],
}


@pytest.mark.parametrize("save", [as_csv, as_lines, as_list, as_data, as_parquet])
@pytest.mark.parametrize("rows", ROWS)
def test_any_fields_in_any_container(rows, save, tmp_path):
    assert list(read_captions(save(tmp_path / "file", ROWS[rows]))) == PAIRS


@pytest.mark.parametrize("save", [as_csv, as_lines, as_list, as_parquet])
@pytest.mark.parametrize(
    ("fields", "caption", "captions", "unread"),
    [
        ({"reference": "A cat", "Prediction": "a dog"}, "a dog", ("A cat",), ()),
        ({"caption": "A cat", "generated_caption": ["a dog"]}, "a dog", ("A cat",), ()),
        ({"caption": "A cat", "pred": ""}, "", ("A cat",), ()),
        ({"output": "a dog"}, "a dog", (), ()),
        ({"caption": "A cat", "result": "all right"}, None, ("A cat",), ("result",)),
        ({"caption": "A cat", "pred": "a dog", "hyp": "a cow"}, None, ("A cat",), ("pred", "hyp")),
        ({"caption": "A cat", "pred": ["a dog", "a cow"]}, None, ("A cat",), ("pred",)),
    ],
)
def test_a_prediction_is_told_from_its_references(fields, caption, captions, unread, save, tmp_path):
    path = save(tmp_path / "file", [{"image": "a.jpg"} | fields])
    (piece,) = recognise(path).read(path, Context(Report()))
    assert (piece.caption, piece.captions, piece.unread) == (caption, captions, unread)


@pytest.mark.parametrize(
    "paths", [[None] * 3, ["1.jpg"] * 3, ["a.jpg", None, "a.jpg"], ["a.jpg", "b.jpg", "a.jpg"]]
)
def test_each_photograph_in_a_parquet_file_gets_its_own_captions(paths, tmp_path, join):
    rows = zip([b"cat", b"dog", b"cat"], paths, ["A cat", "A dog", "A tabby"], strict=True)
    file = as_parquet(tmp_path / "file", [{"image": {"bytes": b, "path": p}, "text": t} for b, p, t in rows])
    held = dict(records.photos_in_parquet(file))
    found = {held[scene.id]: scene.captions for scene in join(captions=file)}
    assert found == {b"cat": ("A cat", "A tabby"), b"dog": ("A dog",)}


@pytest.mark.parametrize("line", ["{}#enc#0 {}", "{}#3\t{}", "{}   {}"])
def test_a_name_and_a_caption_on_a_line(line, tmp_path):
    lines = "My captions\n" + "".join(line.format(*pair) + "\n" for pair in PAIRS)
    assert list(read_captions(write(tmp_path / "file", lines))) == PAIRS


def test_brackets_are_a_list_only_around_quotes(tmp_path):
    rows = [{"image": "a.jpg", "caption": "[sic] a cat [asleep]"}]
    assert list(read_captions(as_csv(tmp_path / "file", rows))) == [("a.jpg", rows[0]["caption"])]
    with pytest.raises(UserError, match=r"line 2.*broken list"):
        list(read_captions(as_csv(tmp_path / "file", [{"image": "a.jpg", "caption": "['a', 'b]"}])))


def test_a_text_beside_each_photograph(tmp_path, join):
    for (name, captions), text in zip(CAPTIONS.items(), ("a.txt", "b c.jpg.txt"), strict=True):
        Image.new("RGB", (8, 6)).save(tmp_path / name)
        write(tmp_path / text, "\r\n".join(captions))
    Image.new("RGB", (8, 6)).save(tmp_path / "without.jpg")
    write(tmp_path / "README.txt", "No caption.")
    assert list(read_captions(tmp_path)) == PAIRS
    write(tmp_path / "a.txt", "3 0.5 0.5 0.2 0.1\n")
    with pytest.raises(UserError, match="YOLO"):
        join(captions=tmp_path)
    assert join(captions=write(tmp_path / "c", "a.jpg,A cat"), sizes=tmp_path)[0].width == 8


def test_an_image_folder_with_a_folder_for_each_split(tmp_path, join):
    as_lines(tmp_path / "train" / "metadata.jsonl", ROWS["metadata"][:2])
    as_lines(tmp_path / "validation" / "metadata.jsonl", ROWS["metadata"][2:])
    found = [(scene.id, scene.split, list(scene.captions)) for scene in join(captions=tmp_path)]
    assert found == [
        ("train/a.jpg", "train", CAPTIONS["a.jpg"]),
        ("validation/b c.jpg", "val", CAPTIONS["b c.jpg"]),
    ]


def test_other_spellings_of_a_split(tmp_path, join):
    spelled = ["Training", "restval", "valid", "Validation", "dev", "TEST", "extra"]
    expected = ["train", "train", "val", "val", "val", "test", "extra"]
    rows = [{"image_id": n, "caption": "A cat", "split": split} for n, split in enumerate(spelled)]
    scenes = [Scene(id=n, width=9, height=9, split=split) for n, split in enumerate(spelled)]
    for inputs in ({"captions": as_csv(tmp_path / "c", rows)}, {"scenes": scenes}):
        assert [scene.split for scene in join(**inputs)] == expected


def test_a_split_that_the_user_names_keeps_its_name_and_draws_a_warning(tmp_path, capsys):
    rows = write(tmp_path / "c", "image,caption,split\n1,A cat,dev\n")
    listed = f"dev={write(tmp_path / 'ids', '1')}"
    assert main(["pack", str(tmp_path / "out"), "--captions", str(rows), "--split", listed]) == 0
    assert "validates on a split named val, and not on dev" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,width,height\na.jpg,1.500,800\n", "its width is 1.500"),
        ('sentids,filename\n"[0, 1]",a.jpg\n"[2, 3]",b.jpg\n', "starts no format"),
    ],
)
def test_what_only_looks_like_sizes_or_captions(content, message, tmp_path, join):
    with pytest.raises(UserError, match=message):
        join(captions=write(tmp_path / "c", content))


# One graph in every layout: a cat on a bed, which is under a lamp.
XYWH = [[10, 20, 30, 40], [0, 50, 90, 45], [60, 5, 10, 15]]
CORNERS = [[10, 20, 40, 60], [0, 50, 90, 95], [60, 5, 70, 20]]
LABELS, EDGES = ("cat", "bed", "lamp"), [(0, "on", 1), (1, "under", 2)]
SIZE = {"width": 100, "height": 99}
INSTANCES = {
    "images": [{"id": 7, "file_name": "7.jpg", **SIZE}],
    "annotations": [
        {"id": 30 - n, "image_id": 7, "category_id": n + 1, "bbox": b} for n, b in enumerate(XYWH)
    ],
    "categories": [{"id": n + 1, "name": name} for n, name in enumerate(LABELS)],
}


def rel_annotations(folder, target=28):
    edges = [(30, 5, 29), (29, 4, target)]
    content = {
        "rel_annotations": [
            {"image_id": 7, "subject_id": s, "predicate_id": p, "object_id": o} for s, p, o in edges
        ],
        "rel_categories": [{"id": 4, "name": "under"}, {"id": 5, "name": "on"}],
    }
    return [write(folder / "train.json", content | INSTANCES)]


def reltr(folder, target=2):
    content = {"val": {}, "test": {"7": [[0, 1.0, "2"], [1, target, 1]]}}
    names = {"rel_categories": ["__background__", "under", "on"]}
    return [write(folder / "rel.json", content | names), write(folder / "test.json", INSTANCES)]


def gqa(folder, target=2):
    edges = [[{"name": "on", "object": "1"}], [{"name": "under", "object": str(target)}], []]
    objects = {
        str(n): {"name": LABELS[n], "relations": edges[n], **dict(zip("xywh", box, strict=True))}
        for n, box in enumerate(XYWH)
    }
    return [write(folder / "graphs.json", {"7": {"objects": objects, **SIZE}})]


def psg(folder, target=2):
    things = [{"bbox": box, "bbox_mode": 0, "category_id": n} for n, box in enumerate(CORNERS)]
    things[0] |= {"bbox": XYWH[0], "bbox_mode": 1}
    image = {"image_id": "2400", "coco_image_id": "7", "file_name": "val2017/000000000007.jpg", **SIZE}
    content = {"data": [image | {"annotations": things, "relations": [[0, 1, 1], [1, target, 0]]}]}
    content |= {
        "thing_classes": LABELS[:2],
        "stuff_classes": LABELS[2:],
        "predicate_classes": ["under", "on"],
    }
    return [write(folder / "psg.json", content | {"test_image_ids": ["2400"]})]


@pytest.mark.parametrize(
    ("layout", "split"), [(rel_annotations, None), (reltr, "test"), (gqa, None), (psg, "test")]
)
def test_graphs(layout, split, tmp_path, join):
    paths = layout(tmp_path)
    for (scene,) in (join(graphs=paths), read_regions(paths)):
        assert (scene.id, scene.split, scene.width, scene.height) == (7, split, 100, 99)
        assert (scene.boxes.tolist(), scene.labels) == (CORNERS, LABELS)
        assert [edge[:3] for edge in scene.relations] == EDGES
    with pytest.raises(UserError, match=r"image .?7.* (not there|0 boxes have)"):
        join(graphs=layout(tmp_path, target=9))


def test_half_of_reltr_is_not_enough(tmp_path, join):
    relations, boxes = reltr(tmp_path)
    with pytest.raises(UserError, match="relations but no boxes"):
        join(graphs=relations)
    with pytest.raises(UserError, match="with no graphs"):
        join(graphs=boxes)


def graph(**changes):
    return Scene(id=7, boxes=CORNERS, labels=LABELS, relations=EDGES, **SIZE).replace(**changes)


def test_boxes_at_another_scale(join):
    for factor, notes in ((1.1, 0), (2, 1)):
        join(report := Report(), graphs=[graph(boxes=np.multiply(CORNERS, factor))])
        assert sum("boxes far outside" in line for line in report.summary()) == notes
    larger = graph(width=200, height=198, boxes=np.multiply(CORNERS, 2), relations=None)
    (scene,) = join(graphs=[graph()], detections=[larger])
    assert scene.truth.boxes.tolist() == scene.boxes.tolist() == larger.boxes.tolist()


def test_names_that_differ_only_in_case_become_one(join):
    other = graph(id=8, labels=["Cat", "BED ", "lamps"], relations=[(0, "On", 1)])
    scene = join(report := Report(), graphs=[graph(), other])[1]
    assert (scene.labels, scene.relations[0].predicate) == (("cat", "bed", "lamps"), "on")
    assert "'Cat' as 'cat'" in report.summary()[0]


def test_thousands_of_captions_for_one_image_are_refused(tmp_path):
    with pytest.raises(UserError, match="it has 5,000 captions, and the limit is 500"):
        pack(tmp_path / "out", graph(captions=["A cat"] * 5000))


@pytest.mark.parametrize(
    "cell",
    ["('A cat', 'A bed')", "[np.str_('A cat'), np.str_('A bed')]", "array(['A cat', 'A bed'], dtype=object)"],
)
def test_other_ways_to_print_a_list(cell, tmp_path):
    path = as_csv(tmp_path / "c.csv", [{"image": "a.jpg", "caption": cell}])
    assert list(read_captions(path)) == [("a.jpg", "A cat"), ("a.jpg", "A bed")]


@pytest.mark.parametrize("save", [as_csv, as_lines, as_parquet])
def test_a_flag_for_each_caption(save, tmp_path):
    path = save(tmp_path / "c", [{"image": "a.jpg", "caption": ["Spam", "A cat"], "rejected": [True, False]}])
    assert list(read_captions(path)) == [("a.jpg", "A cat")]


def test_lines_with_an_id_a_size_and_one_caption(tmp_path):
    path = as_lines(tmp_path / "c", [{"id": "a.jpg", "caption": "A cat", "width": 9, "height": 9}])
    assert list(read_captions(path)) == [("a.jpg", "A cat")]


@pytest.mark.parametrize("layout", ["beside", "one table", "a table each"])
def test_folders_give_the_splits(layout, tmp_path, join):
    rows = [{"file_name": f"{split}/{split}.png", "text": "A cat"} for split in ("Train", "testing")]
    for row in rows:
        photo = tmp_path / row["file_name"]
        photo.parent.mkdir()
        Image.new("RGB", (9, 9)).save(photo)
        if layout == "beside":
            photo.with_suffix(".txt").write_text("A cat")
        elif layout == "a table each":
            as_lines(photo.with_name("metadata.jsonl"), [row | {"file_name": photo.name}])
    if layout == "one table":
        as_lines(tmp_path / "metadata.jsonl", rows)
    assert [scene.split for scene in join(captions=tmp_path)] == ["train", "test"]


@given(st.lists(st.sampled_from(['"', "\\", "\t", "NaN", ", Infinity,", "[NaN]", "é"])), st.integers(1, 9))
def test_nan_is_mended_outside_strings_only(tmp_path, monkeypatch, pieces, chunk):
    monkeypatch.setattr("reformer_jax.formats.parsing.text._CHUNK", chunk)
    caption = "Cars: " + "".join(pieces) + "."
    content = json.dumps([{"tags": ["x", np.nan, -np.inf], "text": caption}] * 2)
    content = re.sub(r"\\.", lambda escape: "\t" if escape[0] == "\\t" else escape[0], content)
    found = [item for _, item, _ in json_stream.items(write(tmp_path / "c", content))]
    assert found == [{"tags": ["x", None, None], "text": caption}] * 2


def test_scenes_are_not_written_over_a_photograph(tmp_path):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="is a photograph"):
        write_scenes(tmp_path / "a.jpg", [Scene(id=1, width=9, height=9)])
    assert Image.open(tmp_path / "a.jpg").size == (9, 9)
