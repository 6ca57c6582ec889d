"""Every layout gives back the images that were written in it."""

import base64
import json

import numpy as np
import pytest
from PIL import Image

from reformer_jax import UserError
from reformer_jax.formats.joining import read_regions
from reformer_jax.formats.parsing.ids import image_key
from reformer_jax.formats.parsing.report import Report
from tests.formats import files
from tests.formats.scenes import read_captions

REGIONS = [  # A layout, and what it holds beside boxes.
    (files.six_columns, "features"),
    (files.ten_columns, "features labels scores"),
    (files.cocobu, "features"),
    (files.cocobu_relative, "features"),
    (files.meshed_memory, "features labels scores"),
    (files.oscar, "features labels scores"),
    (files.vinvl_bulk, "features"),
    (files.benchmark_predictions, "features labels scores"),
    (files.pytorch_npz, "features labels scores"),
    (files.xmodaler_npz, "features labels scores"),
    (files.coco_instances, "labels"),
    (files.coco_results, "labels"),
    (files.scene_file, "features labels"),
]
CAPTIONS = [
    files.karpathy,
    files.coco_captions,
    files.oscar_captions,
    files.caption_lines,
    files.caption_mapping,
    files.flickr_tokens,
    files.caption_csv,
    files.caption_columns,
]


def paired(scenes, images):
    by_key = {image_key(scene.id): scene for scene in scenes}
    assert len(scenes) == len(images)
    return [(by_key[str(image.id)], image) for image in images]


@pytest.mark.parametrize(("layout", "held"), REGIONS)
def test_regions(layout, held, tmp_path, images, join):
    options = layout(tmp_path, images)
    packed = join(captions=files.karpathy(tmp_path, images), **options)
    predicted = list(read_regions(options.pop("regions"), **options))
    for scene, image in paired(packed, images) + paired(predicted, images):
        assert (scene.width, scene.height) == (files.WIDTH, files.HEIGHT)
        np.testing.assert_allclose(scene.boxes, image.boxes, atol=1e-3)
        assert scene.labels == (image.labels if "labels" in held else None)
        np.testing.assert_array_equal(scene.features, image.features if "features" in held else None)
        assert (scene.feature_source is not None) == ("features" in held)
        if "scores" in held:
            np.testing.assert_array_equal(scene.scores, image.scores)
    assert [(s.id, s.captions) for s, _ in paired(packed, images)] == [(i.id, (*i.captions,)) for i in images]


@pytest.mark.parametrize("layout", CAPTIONS)
def test_captions(layout, tmp_path, images, join):
    path = layout(tmp_path, images)
    expected = [(str(image.id), caption) for image in images for caption in image.captions]
    assert [(image_key(image_id), caption) for image_id, caption in read_captions(path)] == expected
    scenes = join(captions=path, **files.six_columns(tmp_path, images))
    assert [(str(scene.id), caption) for scene in scenes for caption in scene.captions] == expected


@pytest.mark.parametrize("layout", [files.visual_genome, files.genome_scene_graphs, files.vg150, files.vrd])
def test_graphs(layout, tmp_path, images, join):
    for scene, image in paired(join(**layout(tmp_path, images)), images):
        assert (scene.width, scene.height) == (files.WIDTH, files.HEIGHT)
        for found, (subject, predicate, target) in zip(scene.relations, image.relations, strict=True):
            ends = [found.subject, found.object]
            assert found.predicate == predicate
            assert [scene.labels[end] for end in ends] == [image.labels[subject], image.labels[target]]
            slack = 1.3 if layout is files.vg150 else 0
            np.testing.assert_allclose(scene.boxes[ends], image.boxes[[subject, target]], atol=slack)


def test_vg150_truncates_corners_as_the_benchmark_does(tmp_path, images, join):
    # At 1024 this has the centre (24, 32) and the size 15 x 16, so x1 = trunc(16.5).
    images[0].boxes[1] = np.array([16.5, 24, 31.5, 40]) * 640 / 1024
    scene = join(**files.vg150(tmp_path, images))[0]
    np.testing.assert_allclose(scene.boxes[1] * 1024 / 640, [16, 24, 31, 40])


def test_class_numbers_without_names_stay_numbers_and_say_so(tmp_path, images, join):
    options, report = files.ten_columns(tmp_path, images), Report()
    (tmp_path / "objects_vocab.txt").unlink()
    assert join(report, **options)[0].labels == tuple(f"#{number}" for number in images[0].classes)
    assert "--labels" in report.summary()[0]


def test_sizes_come_from_photographs(tmp_path, images, join):
    (tmp_path / "photos").mkdir()
    for image in images:
        Image.new("RGB", (700, 500)).save(tmp_path / "photos" / image.file_name)
    scenes = join(**files.cocobu(tmp_path, images) | {"sizes": tmp_path / "photos"})
    assert {(scene.width, scene.height) for scene in scenes} == {(700, 500)}


def test_predict_keeps_a_scene_files_ids_and_order(tmp_path):
    ids = ["b/1.jpg", "a/1.jpg", "007", 7]
    lines = "".join(json.dumps({"id": image_id, "width": 5, "height": 5}) + "\n" for image_id in ids)
    assert [scene.id for scene in read_regions(files.write(tmp_path / "s", lines))] == ids


def test_the_extractor_can_be_named(tmp_path, images):
    for layout in (files.six_columns, files.scene_file):
        scenes = read_regions(layout(tmp_path, images)["regions"], feature_source="other")
        assert {scene.feature_source for scene in scenes} == {"other"}


def test_the_real_tsv(real_data):
    path = real_data / "formats" / "train2014_obj36.tsv"
    rows = [line.split("\t") for line in path.read_text().splitlines()]
    names = (real_data / "formats" / "objects_vocab.txt").read_text().splitlines()
    for scene, row in zip(read_regions(path), rows, strict=True):
        assert (scene.id, scene.height, scene.width) == (row[0], int(row[1]), int(row[2]))
        assert scene.features.shape == (36, 2048) and scene.features.tobytes() == base64.b64decode(row[9])
        numbers = np.frombuffer(base64.b64decode(row[3]), np.int64)
        assert scene.labels == tuple(names[number].split(",")[0] for number in numbers)


def test_the_real_visual_genome_files(real_data, tmp_path, join):
    paths = [real_data / "formats" / name for name in ("objects.json", "relationships.json")]
    sizes = files.write(tmp_path / "sizes.json", {number: [800, 600] for number in range(1, 51)})
    with pytest.raises(UserError, match=r"relationships\.json, line 1, item 50: the field 'image_id'"):
        join(graphs=paths, sizes=sizes)
    scenes = join(Report(skip_bad=True), graphs=paths, sizes=sizes)
    for scene, entry in zip(scenes, json.loads(paths[1].read_text())[:49], strict=True):
        predicates = [" ".join(edge["predicate"].lower().split()) for edge in entry["relationships"]]
        assert [edge.predicate for edge in scene.relations] == predicates
    first = scenes[0].relations[0]
    assert (scenes[0].labels[first.subject], scenes[0].labels[first.object]) == ("shade", "sidewalk")
    assert scenes[0].boxes[first.object].tolist() == [78, 308, 800, 598]


def test_vg150_meets_captions_by_the_file_names_of_its_image_data(tmp_path, images, join):
    inputs = files.vg150(tmp_path, images)
    rows = [
        {"image_id": n, "file_name": f"{n + 1}.jpg", "width": files.WIDTH, "height": files.HEIGHT}
        for n in range(len(images))
    ]
    files.write(tmp_path / "image_data.json", rows)
    (tmp_path / "captions.csv").write_text("image,caption\n1.jpg,the first\n")
    (scene,) = (s for s in join(**inputs, captions=[tmp_path / "captions.csv"]) if s.captions)
    assert scene.id == 0
