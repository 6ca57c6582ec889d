"""One rule says which entries are one image, and `pack` and `score` both keep it."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reformer_jax import Scene, UserError
from reformer_jax.analysis.score import score
from reformer_jax.formats.joining import read_regions
from reformer_jax.formats.parsing.report import Report
from tests.formats.files import write

ANIMALS = ["ant", "bee", "cow"]


def caption(animal):
    return f"one {animal} beside another {animal}"


def coco(path, ids, names, animals=ANIMALS, boxes=False):
    rows = list(zip(ids, names, animals, strict=True))
    content = {
        "annotations": [
            {
                "image_id": i,
                **({"bbox": [0, 0, 5, 5], "category_id": k} if boxes else {"caption": caption(a)}),
            }
            for k, (i, _, a) in enumerate(rows)
        ],
        "images": [{"id": i, "file_name": name, "width": 9, "height": 9} for i, name, _ in rows],
    }
    categories = [{"id": k, "name": animal} for k, animal in enumerate(animals)]
    return write(path, content | {"categories": categories} if boxes else content)


def listed(path, ids, names):
    rows = zip(ids, names, ANIMALS, strict=True)
    return write(path, [{"image_id": i, "image": name, "caption": caption(a)} for i, name, a in rows])


def table(path, ids, names):
    rows = (f"{i},{name},{caption(a)}\n" for i, name, a in zip(ids, names, ANIMALS, strict=True))
    return write(path, "img_id,filename,caption\n" + "".join(rows))


def regions(ids):
    rows = zip(ids, ANIMALS, strict=True)
    return [Scene(id=i, width=9, height=9, boxes=[[0, 0, 5, 5]], labels=[animal]) for i, animal in rows]


def assert_joined(scenes, animals=ANIMALS):
    assert sorted((*s.labels, *s.captions) for s in scenes) == [(a, caption(a)) for a in animals]
    assert len({scene.id for scene in scenes}) == len(animals)


def bleu(folder, ids, references):
    rows = [{"image_id": i, "caption": caption(a)} for i, a in zip(ids, ANIMALS, strict=True)]
    return score(write(folder / "results", rows), references).scores["BLEU-4"]


NAMES = st.sampled_from(
    [["a.jpg", "b.jpg", "c.jpg"], ["1.jpg", "2.jpg", "3.jpg"], ["a/1.jpg", "b/1.jpg", "2.png"]]
)
IDS = st.permutations([1, 2, 3])


@given(NAMES, IDS, IDS, st.sampled_from([coco, listed, table]))
def test_file_names_decide_however_each_file_numbers_them(tmp_path, join, names, ours, theirs, layout):
    captions = layout(tmp_path / "captions", ours, names)
    assert_joined(join(regions=coco(tmp_path / "boxes", theirs, names, boxes=True), captions=captions))
    assert_joined(join(scenes=regions(f"photos/{name}" for name in names), captions=captions))
    assert bleu(tmp_path, names, captions) == pytest.approx(100)


@pytest.mark.parametrize("layout", [coco, listed, table])
def test_an_id_stands_for_its_file(layout, tmp_path, join):
    captions = layout(tmp_path / "captions", [7, 5, 6], ["a.jpg", "b.jpg", "c.jpg"])
    assert_joined(join(scenes=regions([7, 5, 6]), captions=captions))
    assert bleu(tmp_path, ["7", 5.0, "6.0"], captions) == pytest.approx(100)
    with pytest.raises(UserError, match="have no regions"):  # A file name never stands for an id.
        join(scenes=regions(["7.jpg", "5.jpg", "6.jpg"]), captions=captions)


@pytest.mark.parametrize(
    ("layout", "ids", "reading"), [(coco, [1, 2, 3], "ids"), (listed, [2, 3, 1], "names")]
)
def test_a_number_that_is_both_is_never_read_in_silence(layout, ids, reading, tmp_path, join):
    captions, report = layout(tmp_path / "captions", [1, 2, 3], ["02.jpg", "03.jpg", "01.jpg"]), Report()
    assert_joined(join(report, scenes=regions(ids), captions=captions))
    assert f"another image's file name, read as {reading} (3)" in report.summary()[0]
    assert_joined(join(scenes=regions(["02", "03", "01"]), captions=captions))


def test_a_counter_never_claims_an_image_without_captions(tmp_path, join):
    captions = listed(tmp_path / "captions", [0, 1, 2], ["2.jpg", "40.jpg", "50.jpg"])
    scenes = join(scenes=[*regions([2, 40, 50]), Scene(id=1, width=9, height=9)], captions=captions)
    assert_joined([scene for scene in scenes if scene.id != 1])


def test_ids_that_restart_in_each_split(tmp_path, join):
    parts = {"train": ANIMALS, "valid": ["doe", "elk", "fox"]}
    boxes, captions = (
        [
            coco(tmp_path / k / f"{flag}", [0, 1, 2], [f"{a}.jpg" for a in v], v, flag)
            for k, v in parts.items()
        ]
        for flag in (True, False)
    )
    for order in itertools.permutations(boxes):
        assert_joined(join(regions=order, captions=captions), [*ANIMALS, *parts["valid"]])
    assert [scene.id for scene in read_regions(boxes)][2:4] == ["cow.jpg", "doe.jpg"]
    with pytest.raises(
        UserError, match=r"the id 0 is that of 'ant.jpg' in .*train.* and 'doe.jpg' in .*valid"
    ):
        join(scenes=regions([0, 1, 2]), captions=captions)


def test_file_names_that_restart_in_each_split_are_refused(tmp_path, join):
    captions = [
        write(tmp_path / split / "c.csv", f"image,caption\n1.jpg,{split}\n") for split in ("train", "test")
    ]
    with pytest.raises(UserError, match=r"train/c\.csv.* and .*test/c\.csv.* clash"):
        join(captions=captions)


def test_one_id_for_two_files_and_one_name_for_two_ids(tmp_path, join):
    twice = coco(tmp_path / "twice", [1, 1, 2], ["a.gif", "a.jpg", "b.jpg"], boxes=True)
    with pytest.raises(UserError, match=r"the id 1 is that of 'a\.gif' .* and 'a\.jpg'"):
        join(regions=twice)
    frames = coco(tmp_path / "frames", [1, 2, 3], ["frame.jpg"] * 3)
    assert_joined(join(scenes=regions([1, 2, 3]), captions=frames))
    with pytest.raises(UserError, match=r"several images are named like 'frame\.jpg'"):
        join(scenes=regions(["frame.jpg", 2, 3]), captions=frames)


def test_boxes_for_photographs_take_their_file_names(tmp_path):
    boxes = coco(tmp_path / "boxes", [1, 2, 3], ["2.jpg", "1.jpg", "3.jpg"], boxes=True)
    assert [scene.id for scene in read_regions(boxes)] == [1, 2, 3]
    assert [scene.id for scene in read_regions(boxes, by_file_name=True)] == ["2.jpg", "1.jpg", 3]


@pytest.mark.parametrize("saved", ["391895.0", "391895.000000", "3.91895E+05", "3.918950000000000000e+05"])
def test_ids_as_a_spreadsheet_saves_them(saved, tmp_path, join):
    line = write(tmp_path / "s.jsonl", f'{{"id": {saved}, "width": 9, "height": 9}}')
    for content in (f"{saved},A cat\n", f'[{{"image_id": {saved}, "caption": "A cat"}}]'):
        captions = write(tmp_path / "c", "id,text\n" * (content[0] != "[") + content)
        (scene,) = join(scenes=line, captions=captions, splits={"val": write(tmp_path / "ids", saved)})
        assert (json.dumps(scene.id), scene.captions) == ("391895", ("A cat",))


def test_an_id_that_a_spreadsheet_rounded_is_refused(tmp_path, join):
    with pytest.raises(UserError, match=r"line 2.*rounded the id 1\.00027E\+09"):
        join(captions=write(tmp_path / "c", "image_id,caption\n1.00027E+09,A cat\n"))


@pytest.mark.parametrize(("folders", "ids"), [(("cam1", "cam2"), (1, 2)), (("train2017", "val2017"), (1, 1))])
def test_one_name_in_two_files_folders_is_two_images(folders, ids, tmp_path, join):
    boxes, captions = (
        [
            coco(tmp_path / f"{animal}{flag}", [number], [f"{folder}/0001.jpg"], [animal], flag)
            for folder, number, animal in zip(folders, ids, ANIMALS, strict=False)
        ]
        for flag in (True, False)
    )
    assert_joined(join(regions=boxes, captions=captions), ANIMALS[:2])
    with pytest.raises(UserError, match="have no regions"):
        join(regions=boxes[0], captions=captions[1])


def test_a_result_for_another_splits_photograph_is_refused(tmp_path):
    references = coco(tmp_path / "references", [1, 2, 3], [f"test/{a}.jpg" for a in ANIMALS])
    assert bleu(tmp_path, [f"copies/{a}.jpg" for a in ANIMALS], references) == pytest.approx(100)
    with pytest.raises(UserError, match="lacks"):
        bleu(tmp_path, [f"train/{a}.jpg" for a in ANIMALS], references)


@pytest.mark.parametrize("path", ["{}.csv", "captions_{}2017.csv", "{}2017/metadata.csv"])
def test_ids_that_restart_in_each_splits_file_are_refused(path, tmp_path, join):
    def files(*captions):
        pairs = zip(("train", "val"), captions, strict=True)
        return [write(tmp_path / path.format(split), f"image,caption\n0,{text}\n") for split, text in pairs]

    with pytest.raises(UserError, match="clash"):
        join(captions=files("An ant", "A bee"))
    assert [scene.captions for scene in join(captions=files("An ant", "An ant"))] == [("An ant",)]


@pytest.mark.parametrize(("layout", "name"), [(table, "00000{}"), (listed, "images/{}"), (table, "{}.jfif")])
def test_a_name_outranks_a_counter_whatever_its_suffix(layout, name, tmp_path, join):
    captions = layout(tmp_path / "captions", [1, 2, 3], [name.format(n) for n in (2, 3, 1)])
    assert_joined(join(scenes=regions([2, 3, 1]), captions=captions))


def test_results_are_read_as_ids_or_as_names_by_the_numbers_that_tell(tmp_path):
    references = table(tmp_path / "references", [0, 1, 2], ["1.jpg", "2.jpg", "3.jpg"])
    assert (
        bleu(tmp_path, [0, 1, 2], references) == bleu(tmp_path, [1, 2, 3], references) == pytest.approx(100)
    )
    references = table(tmp_path / "references", [1, 2, 3], ["2.jpg", "3.jpg", "1.jpg"])
    with pytest.raises(UserError, match=r"1 is the id of '2\.jpg', and a file's name"):
        bleu(tmp_path, [1, 2, 3], references)


def test_a_scenes_file_name_counts(tmp_path, join):
    lines = [{"id": 9, "file_name": "empty.jpg", "width": 9, "height": 9, "captions": ["Nothing"]}]
    lines += [
        {"id": n, "file_name": f"{a}.jpg", "width": 9, "height": 9, "boxes": [[0, 0, 5, 5]], "labels": [a]}
        for n, a in enumerate(ANIMALS)
    ]
    scenes = write(tmp_path / "scenes.jsonl", "\n".join(map(json.dumps, lines)))
    captions = coco(tmp_path / "captions", [2, 0, 1], [f"{a}.jpg" for a in ANIMALS])
    assert_joined([scene for scene in join(scenes=scenes, captions=captions) if scene.labels])


PATHS = [
    ["a/1.jpg", "b/1.jpg", "c/1.jpg"],
    ["1.jpg", "a/1.jpg", "b/a/1.jpg"],
    ["x.jpg", "x.png", "a/x.heic"],
    ["train/images/1.jpg", "val/images/1.jpg", "2.jpg"],
]
FOLDERS = st.sampled_from(["", "./", "photos/", "/home/me/photos/", "C:\\photos\\"])


def by_path(path, names, animals=ANIMALS):
    rows = (f"{name},{caption(animal)}\n" for name, animal in zip(names, animals, strict=True))
    return write(path, "image,caption\n" + "".join(rows))


@given(st.sampled_from(PATHS), FOLDERS, st.permutations(range(3)), st.booleans())
def test_paths_tell_photographs_of_one_name_apart(tmp_path, join, paths, folder, order, swapped):
    ours, theirs = [paths, [folder + path for path in paths]][:: -1 if swapped else 1]
    captions = by_path(tmp_path / "captions", [theirs[n] for n in order], [ANIMALS[n] for n in order])
    assert_joined(join(scenes=regions(ours), captions=captions))
    assert bleu(tmp_path, ours, captions) == pytest.approx(100)


def test_a_caption_for_one_of_two_photographs_goes_to_that_one(tmp_path, join):
    captions = by_path(tmp_path / "captions", ["a/1.jpg"], ["bee"])
    scenes = join(scenes=regions(["1.jpg", "a/1.jpg", "b/1.jpg"]), captions=captions)
    assert [scene.captions for scene in scenes] == [(), (caption("bee"),), ()]


@pytest.mark.parametrize("bare", ["1.jpg", 1])
def test_a_name_that_fits_two_photographs_is_refused(bare, tmp_path, join):
    several, one = ["a/1.jpg", "b/1.jpg", "2.jpg"], [bare, "3.jpg", "2.jpg"]
    for ours, theirs in ((several, one), (one, several)):
        with pytest.raises(UserError, match=r"several images are named like.*a/1\.jpg"):
            join(scenes=regions(ours), captions=by_path(tmp_path / "captions", theirs))
