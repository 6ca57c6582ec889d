"""Boxes as labelling tools save them: YOLO, Pascal VOC and Open Images."""

import numpy as np
import pytest
from PIL import Image

from reformer_jax import UserError
from reformer_jax.formats.parsing.report import Report
from tests.formats.files import write

GOAT, KITE = ("goat", 100, 60, 300, 240), ("kite", 20, 40, 80, 120)
SIZES = {"gate": (400, 300), "dune": (200, 400), "sky": (50, 50)}
ROWS = {"gate": "0 0.5 0.5 0.5 0.6\n", "dune": "1 0.25 0.2 0.3 0.2\n", "sky": ""}
SPLITS = {"gate": "train", "dune": "valid", "sky": "train"}


def objects(scene):
    return [(label, *box) for label, box in zip(scene.labels, scene.boxes.round().tolist(), strict=True)]


def by_size(scenes):
    return {(scene.width, scene.height): objects(scene) for scene in scenes}


def photograph(path, size, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, **options)


def yolo(folder, images="images", labels="labels", rows=ROWS):
    for name, size in SIZES.items():
        photograph(folder / images.format(SPLITS[name]) / f"{name}.jpg", size)
        if name in rows:
            write(folder / labels.format(SPLITS[name]) / f"{name}.txt", rows[name])
    return folder


@pytest.mark.parametrize(
    ("images", "labels", "names", "content", "given"),
    [
        ("images", "labels", "classes.txt", "goat\nkite\n", ["", "images", "labels"]),
        ("images/{}", "labels/{}", "data.yaml", "names:\n  0: goat\n  1: kite", ["", "labels", "data.yaml"]),
        ("{}/images", "{}/labels", "mine.yaml", "nc: 2\nnames: ['goat', 'kite']", ["", "mine.yaml"]),
        ("obj_train_data", "obj_train_data", "obj.names", "goat\r\nkite", ["", "obj_train_data"]),
        ("", "", "classes.txt", "goat\nkite", [""]),
    ],
)
def test_yolos_layouts(images, labels, names, content, given, tmp_path, join):
    folder = yolo(tmp_path / "set", images, labels)
    write(folder / names, content)
    write(folder / "README.roboflow.txt", "Three photographs.")
    write(tmp_path / "classes.txt", "another\nset's")
    for name in given:
        scenes = join(regions=folder / name)
        assert by_size(scenes) == {(400, 300): [GOAT], (200, 400): [KITE], (50, 50): []}
        assert {scene.split for scene in scenes} == ({"train", "val"} if "{}" in images else {None})


@pytest.mark.parametrize(
    ("row", "scores"),
    [
        ("0 0.5 0.5 0.5 0.6 0.75", [0.75]),
        ("0 0.25 0.2 0.75 0.2 0.5 0.8", None),
        ("0 0.25 0.2 0.75 0.2 0.75 0.8 0.25 0.8 0.5", [0.5]),
        ("0 0.5 0.5 0.5 0.6 0.3 0.3 2 0 0 0 0.4 0.4 1", None),
        ("0.0\t5e-1\t.5\t0.5\t0.6 ", None),
    ],
)
def test_yolos_confidences_polygons_and_keypoints(row, scores, tmp_path, join):
    names = write(tmp_path / "names", "goat")
    found = join(regions=yolo(tmp_path / "set", rows={"gate": row}), labels=names)
    (gate,) = (scene for scene in found if len(scene.boxes))
    assert len(found) == 3 and objects(gate) == [GOAT]
    assert scores == (None if gate.scores is None else gate.scores.tolist())


@pytest.mark.parametrize(
    ("row", "message"),
    [("0 200 150 200 180", "Divide pixels"), ("0 0.5 0.5", "cut off"), ("2 0.5 0.5 0.1 0.1", "class 2")],
)
def test_a_bad_line_of_yolos_is_named(row, message, tmp_path, join):
    write(yolo(tmp_path, rows=ROWS | {"gate": ROWS["gate"] + row}) / "classes.txt", "goat\nkite")
    with pytest.raises(UserError, match=rf"gate\.txt, line 2.*{message}"):
        join(regions=tmp_path)


def test_classes_are_not_named_from_a_folder_above(tmp_path, join):
    write(tmp_path / "classes.txt", "another\nset's")
    assert {scene.labels for scene in join(regions=yolo(tmp_path / "set"))} == {("#0",), ("#1",), ()}


def bndbox(*corners):
    sides = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    return f"<bndbox>{''.join(f'<{side}>{value}</{side}>' for side, value in sides)}</bndbox>"


def voc(size, *things, name="old name.jpg"):
    part = f"<part><name>head</name>{bndbox(1, 1, 2, 2)}</part>"
    inside = "".join(f"<object>{part}<name>{label}</name>{bndbox(*box)}</object>" for label, *box in things)
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0"?>\n<annotation><filename>{name}</filename>{sides}{inside}</annotation>'


def test_pascal_voc(tmp_path, join):
    folder = tmp_path / "VOC2012"
    write(folder / "Annotations" / "gate.xml", voc(SIZES["gate"], GOAT, name="gate.jpg"))
    write(folder / "Annotations" / "dune.xml", voc((0, 0), KITE))
    (folder / "Annotations" / "sky.xml").write_text(voc(SIZES["sky"]), "utf-16")
    photograph(folder / "JPEGImages" / "dune.jpg", SIZES["dune"])
    for given in (folder, folder / "Annotations", sorted(folder.glob("*/*.xml"))):
        scenes = join(regions=given, sizes=folder / "JPEGImages")
        assert {scene.id: objects(scene) for scene in scenes} == {
            "gate.jpg": [GOAT],
            "dune": [KITE],
            "sky": [],
        }
        assert by_size(scenes).keys() == set(SIZES.values())
    write(folder / "Annotations" / "sky.xml", voc(SIZES["sky"])[:-9])
    with pytest.raises(UserError, match=r"sky\.xml is damaged or cut off.*line 2"):
        join(regions=folder)


RELATIONS = """ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,RelationshipLabel
000e1,/m/01,/m/02,0.25,0.75,0.2,0.8,0.05,0.2,0.1,0.4,holds
12e34,/m/02,/m/99,0.1,0.4,0.1,0.3,0.1,0.4,0.1,0.3,is
000e1,/m/02,/m/01,0.05,0.2,0.1,0.4,0.25,0.75,0.2,0.8,at
"""


@pytest.mark.parametrize("how", ["beside", "labels", "input"])
def test_open_images_relations(how, tmp_path, join):
    name = "oidv6-class-descriptions.csv" if how == "beside" else "elsewhere/class-descriptions-boxable.csv"
    names = write(tmp_path / name, 'LabelName,DisplayName\n/m/01,goat,checked\n/m/02,"kite, toy"\n')
    graphs = [write(tmp_path / "vrd.csv", RELATIONS), *([names] if how == "input" else [])]
    sizes, report = (
        write(tmp_path / "sizes", "image,width,height\n000e1.jpg,400,300\n12e34,200,400"),
        Report(),
    )
    first, second = join(report, graphs=graphs, sizes=sizes, labels=names if how == "labels" else None)
    assert (first.id, objects(first)) == ("000e1", [GOAT, ("kite, toy", 20, 30, 80, 120)])
    assert [edge[:3] for edge in first.relations] == [(0, "holds", 1), (1, "at", 0)]
    assert objects(second) == [("kite, toy", *KITE[1:])] and second.relations == ()
    assert [line[:19] for line in report.summary()] == ["attributes left out"]


def test_open_images_boxes(tmp_path, join):
    rows = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax\n0a,xclick,/m/01,1,0.1,0.3,0.06,0.24"
    (scene,) = join(regions=write(tmp_path / "bbox.csv", rows))
    assert objects(scene) == [("/m/01", *GOAT[1:])] and scene.relations is None


@pytest.mark.parametrize(
    ("box", "size"),
    [([10, 20, 80, 230], (192, 256)), ([10, 20, 50, 50], (192, 256)), ([10, 20, 240, 80], (256, 192))],
)
def test_a_turned_photograph_is_upright_unless_its_boxes_are_not(box, size, tmp_path, join):
    exif = Image.Exif()
    exif[274] = 6
    photograph(tmp_path / "photos" / "7.jpg", (256, 192), exif=exif)
    found = write(tmp_path / "found.json", [{"image_id": 7, "category_id": 1, "bbox": box}])
    (scene,) = join(regions=found, sizes=tmp_path / "photos")
    assert (scene.width, scene.height) == size
    np.testing.assert_array_equal(scene.boxes[0, :2], box[:2])


@pytest.mark.parametrize("given", ["", "Images", "LABELS"])
def test_yolos_folders_in_any_letter_case(given, tmp_path, join):
    write(yolo(tmp_path / "set", "Images/{}", "LABELS/{}") / "classes.txt", "goat\nkite")
    scenes = join(regions=tmp_path / "set" / given)
    assert by_size(scenes) == {(400, 300): [GOAT], (200, 400): [KITE], (50, 50): []}
