import json
import logging
import pickle
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from reformer_jax import Scene, UserError, cli
from reformer_jax.detector import Detector
from reformer_jax.detector.bottom_up import on_canvas
from reformer_jax.detector.network import compiled
from reformer_jax.detector.networks.weights import FASTER_RCNN, Checkpoint
from reformer_jax.feature_source import NAMES_VARIABLE, extract_command, parse_source, same_features
from reformer_jax.formats.scene_file import read_scenes
from reformer_jax.tools.extract import extract
from tests.detector.random_faster_rcnn import CHANNELS, CLASSES

NOISE = np.random.RandomState(0).randint(0, 256, (23, 17, 3)).astype(np.uint8)
SIZE = 150  # The picture then fills neither the width nor the height of its canvas.
SOME_FEATURES = [5, 50, 100]

# From the PyTorch port in Transformers' LXMERT example, on `NOISE`. First every region's class. Then, for some
# regions: the corners, the best class's and the best attribute's probability, and `SOME_FEATURES`.
BY_THE_PORT = (
    "443440440342424433344340332033013400",
    [
        [0.96, 0.13, 4.97, 0.97, 0.8455, 0.8855, 0.2763, 0.0287, 2.1275],
        [3.08, 18.02, 8.87, 23.0, 0.286, 0.4878, 0.3175, 0.5596, 1.318],
        [13.12, 0.17, 16.88, 2.37, 0.2656, 0.408, 0.2394, 0.2556, 0.613],
        [6.87, 0.03, 12.82, 6.44, 0.241, 0.3274, 0.2349, 0.2287, 0.6047],
        [0.0, 4.62, 6.86, 9.52, 0.2169, 0.4049, 0.2761, 0.5152, 0.2973],
        [8.41, 5.65, 12.71, 23.0, 0.1993, 0.3976, 0.3975, 0.4688, 0.7286],
    ],
)
# The port's proposals and scores, chosen by Anderson et al.'s rule with torchvision's suppression.
BY_CONFIDENCE = (
    "44344044034424244333443440320402324003231200423242005",
    [
        [0.96, 0.0, 4.52, 0.81, 0.8455, 0.8855, 0.2763, 0.0287, 2.1275],
        [1.1, 17.08, 4.3, 23.0, 0.3221, 0.3015, 0.5633, 0.7082, 0.7593],
        [14.26, 10.98, 17.0, 16.29, 0.2685, 0.2891, 0.307, 0.2098, 0.2222],
        [6.43, 11.72, 10.86, 20.53, 0.2487, 0.2641, 0.4622, 0.4714, 0.8871],
        [1.48, 0.0, 17.0, 6.81, 0.203, 0.458, 0.2874, 0.2917, 0.6752],
        [3.27, 9.35, 7.65, 19.55, 0.2003, 0.2586, 0.5441, 0.539, 0.5778],
    ],
)
# The port's probabilities of classes 0 and 2 and of the background, and `SOME_FEATURES`, for these boxes.
GIVEN = [[0, 0, 17, 23], [2, 3, 9, 20], [16.9, 22.9, 17, 23], [5, 5, 5, 5]]
GIVEN_BY_THE_PORT = [
    [0.1514, 0.1642, 0.0869, 0.3576, 0.4213, 0.6699],
    [0.1453, 0.1629, 0.0712, 0.3262, 0.5335, 0.5789],
    [0.1812, 0.218, 0.16, 0.1166, 0.0334, 0.1977],
    [0.1363, 0.2799, 0.0448, 0.2064, 0.3644, 0.0769],
]


def faster_rcnn(weights, **options):
    return Detector(weights, **{"detector": "faster-rcnn", "size": SIZE} | options)


@pytest.fixture(scope="module")
def adaptive(tiny_faster_rcnn):
    return faster_rcnn(tiny_faster_rcnn, regions="10-100")


@pytest.fixture
def nameless(tiny_faster_rcnn, tmp_path, monkeypatch):
    monkeypatch.delenv(NAMES_VARIABLE, raising=False)
    return Path(shutil.copy(tiny_faster_rcnn / "pytorch_model.bin", tmp_path)).parent


def assert_matches(scene, labels, rows):
    """Regions whose scores nearly tie may come in either order."""
    assert sorted(scene.labels) == sorted(CLASSES[int(number)] for number in labels)
    rows = np.array(rows)
    same = np.abs(rows[:, None, :4] - scene.boxes).max(axis=2).argmin(axis=1)
    np.testing.assert_allclose(scene.boxes[same], rows[:, :4], atol=0.011)
    ours = np.column_stack(
        [scene.scores, scene.attribute_scores.max(axis=1), scene.features[:, SOME_FEATURES]]
    )
    np.testing.assert_allclose(ours[same], rows[:, 4:], atol=1e-3)


def test_refined_regions_match_the_port(tiny_faster_rcnn):
    assert_matches(next(faster_rcnn(tiny_faster_rcnn, refine=True).detect([NOISE])), *BY_THE_PORT)


def test_confident_regions_match_the_ports_under_caffes_rule(adaptive):
    assert_matches(next(adaptive.detect([NOISE])), *BY_CONFIDENCE)


def test_given_boxes_match_the_port_at_any_scale_and_count(adaptive):
    boxes = np.array([*GIVEN * 3, [-9, -9, 99, 99]]) * 2
    given, empty = Scene(id=1, width=34, height=46, boxes=boxes), Scene(id=2, width=17, height=23)
    scene, still_empty = adaptive.pool([(NOISE, given), (NOISE, empty)])
    ours = np.hstack([scene.class_scores[:, [0, 2, -1]], scene.features[:, SOME_FEATURES]])
    np.testing.assert_allclose(ours, [*GIVEN_BY_THE_PORT * 3, GIVEN_BY_THE_PORT[0]], atol=1e-3)
    assert scene.labels == tuple(CLASSES[best] for best in scene.class_scores[:, :-1].argmax(axis=1))
    np.testing.assert_array_equal(scene.boxes, given.boxes)
    assert still_empty.features.shape == (0, CHANNELS)


def test_no_guess_enters_a_true_graph(adaptive):
    bare = Scene(id=1, width=17, height=23, boxes=GIVEN[:2])
    scenes = [
        bare.replace(labels=["cat", "mat"]),
        bare.replace(relations=[(0, "on", 1)]),
        bare.replace(truth=bare),
    ]
    labelled, related, with_truth = adaptive.pool((NOISE, scene) for scene in scenes)
    assert (labelled.labels, labelled.scores) == (("cat", "mat"), None)
    assert related.labels is None and with_truth.truth.labels is None
    np.testing.assert_array_equal(with_truth.truth.class_scores, labelled.class_scores)


@pytest.mark.parametrize("shape", [(2000, 3), (2, 1)])
def test_blank_or_thin_pictures_have_regions_inside_them(adaptive, shape):
    (scene,) = adaptive.detect([np.zeros(shape, np.uint8)])
    assert 10 <= len(scene.boxes) <= 100
    assert ((scene.boxes >= 0) & (scene.boxes <= shape[::-1] * 2)).all()


@pytest.mark.parametrize(
    ("photo", "size", "canvas"),
    [
        ((640, 480), [800, 600], (608, 1008)),
        ((360, 640), [563, 1000], (1008, 608)),
        ((9, 9), [600, 600], (608, 1008)),
    ],
)
def test_photographs_get_caffes_size_on_one_of_two_canvases(photo, size, canvas):
    pixels, found = on_canvas(Image.new("RGB", photo), 600)
    assert (found.tolist(), pixels.shape[:2]) == (size, canvas)


def test_only_named_classes_are_given(tiny_faster_rcnn):
    given = Scene(id=1, width=17, height=23, boxes=GIVEN)
    (scene,) = faster_rcnn(tiny_faster_rcnn, classes="Man,hat").pool([(NOISE, given)])
    assert set(scene.labels) <= {"man", "hat"}
    np.testing.assert_allclose(scene.scores, scene.class_scores[:, [0, 5]].max(axis=1), atol=1e-4)


def test_class_scores_are_written_and_runs_resume_only_their_own_kind(adaptive, tmp_path):
    Image.fromarray(NOISE).save(photo := tmp_path / "1.png")
    given = [Scene(id="1.png", width=17, height=23, boxes=GIVEN)]
    detected, pooled = tmp_path / "detected.jsonl", tmp_path / "pooled.jsonl"
    for _ in range(2):
        extract(adaptive, [photo], detected)
        extract(adaptive, [photo], pooled, boxes=given)
    assert [len(list(read_scenes(path))) for path in (detected, pooled)] == [1, 1]
    saved = np.load(tmp_path / json.loads(pooled.read_text())["class_scores"])
    np.testing.assert_allclose(saved["class_scores"][:, 0], np.array(GIVEN_BY_THE_PORT)[:, 0], atol=1e-3)
    for path, boxes in ((detected, given), (pooled, None)):
        with pytest.raises(UserError, match="other boxes"):
            extract(adaptive, [photo], path, boxes=boxes)


def test_the_command_of_a_source_makes_that_source(tiny_faster_rcnn, tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(
        "reformer_jax.tools.extract.extract", lambda detector, *_, **__: made.append(detector)
    )
    for name in ("handlers", "propagate"):  # The command sets these.
        monkeypatch.setattr(logger := logging.getLogger("reformer_jax"), name, getattr(logger, name))
    monkeypatch.setenv(FASTER_RCNN.variable, str(tiny_faster_rcnn))
    source = faster_rcnn(
        None, regions="paper", overlap=0.5, refine=True, classes="stop sign,sky"
    ).feature_source
    assert source.endswith(";boxes=10-50:0.5:refined;named;classes=stop sign,sky")
    assert (
        cli.main([*shlex.split(extract_command(source))[1:], __file__, "--out", str(tmp_path / "out")]) == 0
    )
    assert made[0].feature_source == Detector.from_source(source).feature_source == source


def test_at_caffes_size_the_features_pass_for_the_published_ones():
    port = "faster-rcnn/v1/size=600/weights=0123abcd;boxes=36:0.3"
    assert same_features("bottom-up", port) and same_features(port, "bottom-up")
    assert same_features(port, port.replace("36", "10-100"))
    for first, second in [
        ("bottom-up", port.replace("600", "300")),
        ("bottom-up-pytorch", port),
        (port, port.replace("0123", "4567")),
    ]:
        assert not same_features(first, second)
    assert extract_command("bottom-up") == "reformer-jax extract --detector faster-rcnn"
    with pytest.raises(UserError, match="Upgrade"):
        parse_source(port.replace("v1", "v2"))


def test_classes_go_by_number_until_their_names_are_found(
    adaptive, nameless, tiny_faster_rcnn, monkeypatch, said
):
    numbered = faster_rcnn(nameless, regions="10-100").feature_source
    assert "left as numbers" in said.text and f"{numbered};named" == adaptive.feature_source
    with pytest.raises(UserError, match=f"needs the names.*{NAMES_VARIABLE}"):
        Detector.from_source(adaptive.feature_source, nameless)
    monkeypatch.setenv(NAMES_VARIABLE, str(tiny_faster_rcnn / "objects_vocab.txt"))
    for source in (numbered, adaptive.feature_source):
        assert Detector.from_source(source, nameless).feature_source == source


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        *(({"regions": regions}, "cannot be kept") for regions in (0, 301, "50-10", "many", "")),
        *(({"overlap": overlap}, "no intersection") for overlap in (0, 30, float("nan"))),
        ({"size": 0}, "size 0"),
        ({"features": "siglip"}, "features of its own"),
        ({"detector": "detr", "regions": 36}, "are for faster-rcnn"),
        ({"classes": "zebras"}, "no class 'zebras'.*: zebra"),
        ({"labels": __file__}, "Faster R-CNN has 6"),
        ({"labels": "absent.txt"}, "absent.txt"),
    ],
)
def test_unfit_options_are_refused(tiny_faster_rcnn, options, reason):
    with pytest.raises(UserError, match=reason):
        faster_rcnn(tiny_faster_rcnn, **options)


@pytest.mark.parametrize(
    "content",
    [None, b"", b"<html>", pickle.dumps([]), pickle.dumps({"model": {}}), pickle.dumps({"model": print})],
)
def test_missing_or_damaged_weights_are_named(tmp_path, content):
    if content is not None:
        (tmp_path / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(UserError, match=rf"pytorch_model\.bin.*{FASTER_RCNN.variable}"):
        faster_rcnn(tmp_path)


def test_a_file_that_pytorch_saved_is_read(tmp_path):
    shutil.copy(
        Path(__file__).parents[1] / "tools/importing/specimens/ort.pth", tmp_path / "pytorch_model.bin"
    )
    assert Checkpoint(FASTER_RCNN, tmp_path).tensors["att_embed.0.weight"].ndim == 2


def test_the_whole_detector_lowers_for_accelerators_with_no_call_to_the_host(adaptive):
    program = compiled(adaptive._networks.network)
    arguments = (*program.args, *on_canvas(Image.fromarray(NOISE), SIZE))
    exported = jax.export.export(program.func, platforms=["tpu", "cuda"])(*arguments)
    assert "callback" not in exported.mlir_module() and exported.out_avals[1].shape == (100, CHANNELS)
