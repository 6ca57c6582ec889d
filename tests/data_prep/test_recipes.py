"""The commands and recipes, run as a user runs them."""

import dataclasses
import json

import numpy as np
import pytest

from data_prep import coco, coco_boxes, flickr8k, flickr30k, vg150, visual_genome, vrd
from reformer_jax import cli
from reformer_jax.data.dataset import Dataset
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.scene_file import read_scenes
from tests.formats import files


@pytest.fixture
def images():
    return files.images()


def prepare(recipe, folder, *more, **options):
    assert recipe.main([str(folder / "out"), str(folder), *map(str, more), *files.arguments(options)]) == 0
    return Dataset(folder / "out")


def ids(dataset):
    return {
        name: [int(image_key(s.id)) for s in dataset.split(name).annotations()] for name in dataset.splits
    }


def test_pack_and_inspect(tmp_path, images, capsys):
    out, val = str(tmp_path / "my data"), files.write(tmp_path / "val list", "42\n")
    options = files.ten_columns(tmp_path, images) | files.vg150(tmp_path, images, [0, 1, 2])
    options |= {"captions": files.caption_csv(tmp_path, images[:2]), "feature-source": "mine"}
    assert cli.main(["pack", out, *files.arguments(options), "--split", f"val={val}"]) == 0
    assert "images without captions (1): COCO_val2014_000000000007" in capsys.readouterr().err
    assert cli.main(["inspect", out, "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["feature_dim"], summary["feature_source"]) == (12, "mine")
    assert [split["regions"] for split in summary["splits"].values()] == [4, 2, 3]
    assert summary["splits"]["train"]["words_per_caption"] == [4, 4.5, 5]
    assert summary["predicates"] == {"distinct": 2, "commonest": {"on": 3, "next to": 3}}
    assert cli.main(["inspect", out]) == 0
    printed = capsys.readouterr().out
    assert "4.5 (4 to 5)" in printed and "on 3, next to 3" in printed and "images without captions" in printed


def test_photographs_and_a_table_all_go_to_train(tmp_path, images):
    (scenes,), captions = files.scene_file(tmp_path, images)["regions"], files.caption_csv(tmp_path, images)
    assert cli.main(["pack", str(tmp_path / "out"), str(scenes), "--captions", str(captions)]) == 0
    dataset = Dataset(tmp_path / "out")
    assert dataset.splits == ("train",) and dataset.feature_source == "mine"
    for scene, image in zip(dataset.split("train"), images, strict=True):
        assert (scene.id, list(scene.captions)) == (image.file_name, image.captions)
        np.testing.assert_array_equal(scene.features, image.features.astype(np.float16), strict=True)


def test_mistakes_end_with_status_2(tmp_path, capsys):
    assert cli.main(["pack", str(tmp_path / "out")]) == 2
    assert cli.main(["pack", str(tmp_path / "out"), "absent.jsonl"]) == 2
    assert vrd.main([str(tmp_path / "out"), str(tmp_path)]) == 2
    assert "absent.jsonl does not exist" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_coco(tmp_path, images):
    files.karpathy(tmp_path, images, ["restval", "val", "test"])
    files.coco_captions(tmp_path / "annotations", images)
    dataset = prepare(coco, tmp_path, regions=files.cocobu(tmp_path, images)["regions"])
    assert ids(dataset) == {"train": [391895], "val": [42], "test": [7]}
    assert (dataset.split("val")[0].width, dataset.split("val").caption_counts.tolist()) == (640, [2])


def test_coco_boxes(tmp_path, images):
    files.coco_instances(tmp_path, images)
    files.coco_captions(tmp_path, images[:1])
    files.coco_captions(tmp_path, images[1:], "captions_train.json")
    assert ids(prepare(coco_boxes, tmp_path)) == {"train": [42, 7], "val": [391895]}
    files.write(tmp_path / "train.txt", "391895\n7")
    files.write(tmp_path / "test.txt", "42")
    assert ids(prepare(coco_boxes, tmp_path)) == {"train": [391895, 7], "test": [42]}


@pytest.mark.parametrize(
    ("recipe", "tokens", "lists"),
    [
        (
            flickr8k,
            "Flickr8k.token.txt",
            [f"Flickr_8k.{name}Images.txt" for name in ("train", "dev", "test")],
        ),
        (flickr30k, "results_20130124.token", ["train.txt", "val.txt", "test.txt"]),
    ],
)
def test_flickr(recipe, tokens, lists, tmp_path, images):
    files.flickr_tokens(tmp_path, [*images, *files.images([5])], tokens)
    for name, image in zip(lists, images, strict=True):
        files.write(tmp_path / name, f"{image.id}.jpg\n")
    dataset = prepare(recipe, tmp_path, **files.scene_file(tmp_path, images))
    assert ids(dataset) == {"train": [391895], "val": [42], "test": [7]}
    assert dataset.notes == ("images in no split left out (1): 5.jpg",)


def test_vrd_with_features_on_the_boxes_that_it_writes(tmp_path):
    train, test = files.images(range(1, 11)), files.images([11])
    files.vrd(tmp_path, train), files.vrd(tmp_path, test, "test")
    first = ids(prepare(vrd, tmp_path, "--write-boxes", tmp_path / "boxes.jsonl"))
    assert [len(first[name]) for name in ("train", "val", "test")] == [9, 1, 1]
    true = {int(image_key(scene.id)): scene.boxes for scene in read_scenes(tmp_path / "boxes.jsonl")}
    extracted = [dataclasses.replace(i, boxes=true[i.id], features=true[i.id]) for i in train + test]
    dataset = prepare(vrd, tmp_path, **files.six_columns(tmp_path, extracted))
    assert ids(dataset) == first
    onto_input = ["--write-boxes", str(tmp_path / "objects.json")]
    assert vrd.main([str(tmp_path / "out"), str(tmp_path), *onto_input]) == 2
    assert (tmp_path / "objects.json").read_text().startswith('["person"')
    np.testing.assert_array_equal(dataset.split("test")[0].features, true[11])


def genome_downloads(folder, images, coco_ids):
    files.karpathy(folder, files.images([101, 102, 103]), ["restval", "val", "test"])
    files.image_data(folder, images, coco_ids)


def test_visual_genome(tmp_path):
    images = files.images(range(1, 13))
    for image in images:
        image.relations.append((1, "on", 0))
    files.visual_genome(tmp_path, images)
    genome_downloads(tmp_path, images, {1: 101, 2: 102, 3: 103, 4: 103})
    files.write(tmp_path / "objects_vocab.txt", "human,person\nhorse\ntraffic light\n")
    dataset = prepare(visual_genome, tmp_path, "--held-out", 2, "--predicates", 1)
    splits = ids(dataset)
    assert sorted(splits["test"]) == [3, 4] and 2 in splits["val"] and 1 in splits["train"]
    assert [len(splits[name]) for name in ("train", "val")] == [8, 2]
    for scene in dataset.split("train"):
        image = images[scene.id - 1]
        names = [label.replace("person", "human") for label in image.labels]
        assert list(scene.labels) == [name for name in names if name != "hat"]
        expected = [
            (names[s], p, names[o]) for s, p, o in image.relations if p == "on" and "hat" not in names[:2]
        ]
        assert [(scene.labels[s], p, scene.labels[o]) for s, p, o, _ in scene.relations] == expected
    assert sum("left out" in note for note in dataset.notes) == 3


def test_vg150(tmp_path):
    images = files.images(range(1, 8))
    images[0].relations = []
    files.vg150(tmp_path, images, [0, 0, 0, 0, 0, 0, 2])
    genome_downloads(tmp_path, images, {3: 101, 4: 102, 5: 103, 7: 103})
    assert ids(prepare(vg150, tmp_path, "--held-out", 1)) == {"train": [3, 6], "val": [2], "test": [7]}


def test_the_real_vrd(real_data, tmp_path):
    assert vrd.main([str(tmp_path / "out"), str(real_data / "vrd")]) == 0
    splits = list(map(Dataset(tmp_path / "out").split, ["train", "val", "test"]))
    assert list(map(len, splits)) == [3600, 400, 1000]
    assert sum(len(scene.annotated.relations) for split in splits for scene in split.annotations()) == 37993
    detections = json.loads((real_data / "vrd" / "rcnn_detections_test.json").read_text())
    assert splits[2].has_truth.all() and splits[2].region_counts.sum() == len(detections)
