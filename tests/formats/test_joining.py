"""How files are joined, and that nothing is dropped, cut or swapped in silence."""

import dataclasses

import numpy as np
import pytest

from reformer_jax import Scene, UserError
from reformer_jax.data.packing import joined_scenes, pack
from reformer_jax.formats.parsing.report import Report
from reformer_jax.formats.scene_file import write_scenes
from tests.formats import files


def graphs(images, **fields):
    size = {"width": files.WIDTH, "height": files.HEIGHT}
    return [
        Scene(id=i.id, boxes=i.boxes, labels=i.labels, relations=i.relations, **size, **fields)
        for i in images
    ]


def moved(images):
    return [dataclasses.replace(i, boxes=i.boxes + 15, features=i.features + 1) for i in images]


def test_features_follow_their_true_boxes_in_any_order(tmp_path, images, join):
    turned = [dataclasses.replace(i, boxes=i.boxes[::-1] + 0.4, features=i.features[::-1]) for i in images]
    scenes = join(graphs=graphs(images), **files.six_columns(tmp_path, turned))
    for scene, image in zip(scenes, images, strict=True):
        np.testing.assert_array_equal(scene.boxes, image.boxes)
        np.testing.assert_array_equal(scene.features, image.features)
        assert [edge[:3] for edge in scene.relations] == image.relations and scene.truth is None


def test_regions_off_the_true_boxes_point_to_detections(tmp_path, images, join):
    with pytest.raises(UserError, match=r"six.tsv.0, line 1, image 391895: none of .* --detections"):
        join(graphs=graphs(images), **files.six_columns(tmp_path, moved(images)))


def test_detections_are_the_input_and_the_graph_is_the_truth(tmp_path, images, join):
    detections, report = files.ten_columns(tmp_path, moved(images)[:2])["regions"], Report()
    scenes = join(
        report,
        graphs=graphs(images),
        detections=detections,
        **files.six_columns(tmp_path, images),
    )
    for scene, image in zip(scenes, images, strict=True):
        assert scene.relations is None and len(scene.truth.relations) == 2
        np.testing.assert_array_equal(scene.truth.features, image.features)
    np.testing.assert_array_equal(scenes[0].features, images[0].features + 1)
    assert len(scenes[2].boxes) == 0
    assert report.summary() == ["images without detections, which keep only their true graph (1): 7"]


def test_a_split_without_detections_keeps_its_true_boxes(tmp_path, images, join):
    detections = files.coco_results(tmp_path, images[2:])["regions"]
    scenes = join(graphs=graphs(images), detections=detections, splits={"train": [391895], "test": [42, 7]})
    assert [(s.truth is not None, len(s.boxes)) for s in scenes] == [(False, 4), (True, 0), (True, 3)]


def test_detections_of_other_images_are_refused(tmp_path, images, join):
    with pytest.raises(UserError, match="same image ids"):
        join(graphs=graphs(images), detections=files.six_columns(tmp_path, files.images([1]))["regions"])


@pytest.mark.parametrize("layout", [files.six_columns, files.scene_file, files.coco_instances, files.cocobu])
def test_images_without_regions_are_counted_and_named(layout, tmp_path, images, join):
    options = layout(tmp_path, images[:1]) | {"captions": files.caption_csv(tmp_path, images)}
    with pytest.raises(UserError, match=r"no regions in .* \(2\): .*42.jpg' \(.*captions.csv, line 4\)"):
        join(**options)
    report = Report(skip_bad=True)
    assert len(join(report, **options)) == 1 and sum("left out" in line for line in report.lines()) == 2


@pytest.mark.parametrize(
    ("gone", "message"), [("att/42.npz", "no features .*42"), ("box/42.npy", "42: .*no boxes")]
)
def test_half_of_cocobu_is_not_enough(gone, message, tmp_path, images, join):
    options = files.cocobu(tmp_path, images)
    (tmp_path / gone).unlink()
    with pytest.raises(UserError, match=message):
        join(**options)


def test_pixel_boxes_need_a_size_and_fractions_do_not(tmp_path, images, join):
    with pytest.raises(UserError, match="--sizes"):
        join(regions=files.cocobu(tmp_path, images)["regions"])
    report = Report()
    scene = join(report, regions=files.vinvl_bulk(tmp_path, images)["regions"])[0]
    np.testing.assert_allclose(
        scene.boxes[:, 0] / scene.width, images[0].boxes[:, 0] / files.WIDTH, rtol=1e-6
    )
    assert "--sizes" in report.summary()[0]


def test_splits(tmp_path, images, join):
    regions, report = files.six_columns(tmp_path, images), Report()
    karpathy = files.karpathy(tmp_path, images, ["restval", "val", "test"])
    assert [scene.split for scene in join(captions=karpathy, **regions)] == ["train", "val", "test"]
    listed = files.write(tmp_path / "list", "image_id\nval2014/COCO_val2014_000000000042.jpg 42\n\n7.jpg\n")
    assert [scene.id for scene in join(report, splits={"val": listed}, **regions)] == [42, 7]
    assert report.summary() == ["images in no split left out (1): 391895"]
    with pytest.raises(
        UserError, match=r"image 7: .*more than one split: test \(.*\) and val \(.*list, line 4"
    ):
        join(captions=karpathy, splits={"val": listed}, **regions)
    with pytest.raises(UserError, match=r"in no other file \(1\): 8"):
        join(splits={"val": [7, 8]}, **regions)


def test_a_coco_file_ties_file_names_to_ids(tmp_path, join):
    entries = [{"id": 1, "file_name": "2.jpg"}, {"id": 2, "file_name": "cat.jpg"}]
    annotations = [{"image_id": 1, "caption": "one"}, {"image_id": 2, "caption": "two"}]
    captions = files.write(tmp_path / "c.json", {"annotations": annotations, "images": entries})
    for names in (["cat.jpg", "2.jpg"], [2, 1]):
        scenes = join(scenes=[Scene(id=name, width=9, height=9) for name in names], captions=captions)
        assert {scene.id: scene.captions for scene in scenes} == {1: ("one",), 2: ("two",)}


def test_a_repeated_image_is_kept_once_and_a_different_one_clashes(tmp_path, images, join):
    for layout in (files.six_columns, files.scene_file):
        report = Report()
        assert len(join(report, **layout(tmp_path, [*images, images[0]]))) == 3
        assert "repeated" in report.summary()[0]
        with pytest.raises(UserError, match=r"391895.*line [14].*Keep one"):
            join(**layout(tmp_path, [*images, moved(images)[0]]))


def test_captions_in_two_files_are_not_doubled_but_repeats_in_one_stay(tmp_path, images, join):
    images[0].captions = ["Same.", "Same."]
    both = [files.karpathy(tmp_path, images), files.coco_captions(tmp_path, images)]
    assert [scene.captions for scene in join(captions=both)] == [tuple(image.captions) for image in images]


def test_one_file_named_twice_doubles_nothing(tmp_path, images, join):
    path = tmp_path / "scenes.jsonl"
    write_scenes(path, graphs(images, captions=["A caption."]))
    assert {scene.captions for scene in join(graphs=path, captions=[path, path])} == {("A caption.",)}


def test_a_file_after_the_wrong_option(tmp_path, images, join):
    with pytest.raises(UserError, match="is a table, with no regions"):
        join(regions=files.caption_csv(tmp_path, images))
    with pytest.raises(UserError, match="is a bottom-up TSV, with no captions"):
        join(captions=files.six_columns(tmp_path, images)["regions"])


def held_out(scenes, share):
    joined = joined_scenes({"scenes": scenes}, Report(), hold_out=share)
    return {scene.id for _, scene in joined if scene.split == "val"}


@pytest.mark.parametrize(("count", "share", "held"), [(60, 0.25, 15), (5, 0.01, 1), (2, 0.9, 1)])
def test_a_share_is_held_out_whatever_the_order(count, share, held):
    scenes = [Scene(id=f"{number}.jpg", width=9, height=9) for number in range(count)]
    assert len(chosen := held_out(scenes, share)) == held
    others = [Scene(id=name, width=9, height=9, split=name) for name in ("val", "test")]
    assert held_out([scene.replace(split="train") for scene in scenes[::-1]] + others, share) == {
        *chosen,
        "val",
    }


@pytest.mark.parametrize(("share", "message"), [(0.5, "too few"), (10, "below 1"), (np.nan, "below 1")])
def test_what_cannot_be_held_out(share, message, tmp_path):
    with pytest.raises(UserError, match=message):
        pack(tmp_path / "out", [Scene(id=1, width=9, height=9)], hold_out=share)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("width", "height"), [(320, 240), (256, 256)])
def test_true_boxes_follow_detections_onto_a_smaller_or_stretched_copy(width, height, tmp_path, join):
    thing = {"object_id": 1, "name": "cat", "x": 0, "y": 0, "w": 320, "h": 120}
    graphs = files.write(tmp_path / "graphs", [{"image_id": 1, "objects": [thing], "relationships": []}])
    sizes = files.write(tmp_path / "sizes", "image,width,height\n1,640,480")
    detections = [Scene(id=1, width=width, height=height, boxes=[[0, 0, 9, 9]])]
    for given in ({"graphs": graphs, "sizes": sizes}, {"graphs": join(graphs=graphs, sizes=sizes)}):
        (scene,) = join(detections=detections, **given)
        np.testing.assert_allclose(scene.truth.boxes, [[0, 0, width / 2, height / 4]])
