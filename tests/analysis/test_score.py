import csv
import json

import numpy as np
import pytest
from scipy import stats

import reformer_jax
from reformer_jax import Scene, UserError
from reformer_jax.analysis.score import score as score_in_python
from reformer_jax.cli import main
from reformer_jax.data.writing import write_dataset
from reformer_jax.metrics.captions import score_captions

REFERENCES = {
    1: ["A dog runs on grass.", "A brown dog."],
    2: ["Two cats on a bed."],
    3: ["A red bus in town."],
}
GOOD = {1: "a dog runs", 2: "two cats on a sofa", 3: "a red bus"}
POOR = {3: "a bus", 2: "a cat on a", 1: "a dog"}
GRAPH = {"boxes": [[0, 0, 9, 9], [20, 20, 39, 39]], "labels": ["man", "horse"]}


@pytest.fixture(autouse=True)
def in_a_folder_with_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    annotations = [{"image_id": i, "caption": c} for i, captions in REFERENCES.items() for c in captions]
    write("references.json", {"images": [{"id": i} for i in REFERENCES], "annotations": annotations})
    write_results("good.json", GOOD.items())
    write_results("poor.json", POOR.items())


def write(name, *values):
    with open(name, "w") as file:
        file.writelines(json.dumps(value) + "\n" for value in values)


def write_results(name, rows):
    write(name, [{"image_id": image, "caption": caption} for image, caption in rows])


def write_scenes(name, *scenes):
    write(name, *({"width": 50, "height": 50, **scene} for scene in scenes))


@pytest.fixture
def score(capsys):
    def run(results, *flags, references="references.json", status=0):
        assert main(["score", results, "--references", references, "--no-java", *flags]) == status
        out, run.log = capsys.readouterr()
        return json.loads(out) if "--json" in flags else out

    return run


def direct(results):
    return score_captions([results[image] for image in REFERENCES], list(REFERENCES.values()))


@pytest.mark.parametrize("results", ["good.json", "good.jsonl"])
@pytest.mark.parametrize("references", ["references.json", "references.jsonl"])
def test_either_format_on_either_side(score, results, references):
    write_scenes("good.jsonl", *({"id": f"COCO_val2014_{i:012}.jpg", "caption": c} for i, c in GOOD.items()))
    write_scenes(
        "references.jsonl",
        *({"id": str(i), "captions": c, "features": "gone.npy"} for i, c in REFERENCES.items()),
    )
    assert score(results, "--json", references=references) == pytest.approx(direct(GOOD).corpus)


def test_the_table(score):
    rows = dict(line.split() for line in score("poor.json").splitlines())
    assert rows == {name: f"{value:.2f}" for name, value in direct(POOR).corpus.items()}
    assert "33.33% end on an article or a preposition" in score.log


def test_what_holds_for_both_systems_is_said_once(said):
    truths = [Scene(id=i, width=1, height=1, captions=REFERENCES[i] * (i != 2)) for i in GOOD]
    first, second = ([Scene(id=i, width=1, height=1, caption=c) for i, c in s.items()] for s in (GOOD, POOR))
    score_in_python(first, truths, against=second, java=False)
    assert said.text.count("for want of reference captions") == 1


def test_against_pairs_images_by_id(score):
    output = score("good.json", "--against", "poor.json", "--json")
    expected = stats.ttest_rel(direct(GOOD).per_image["CIDEr-D"], direct(POOR).per_image["CIDEr-D"])
    test = output["t_test"]["CIDEr-D"]
    assert (test["t"], test["p"]) == pytest.approx((expected.statistic, expected.pvalue))
    assert output["against"] == pytest.approx(direct(POOR).corpus)
    assert output["t_test"].keys() == output["against"].keys()
    assert score("good.json", "--against", "poor.json").split()[-1] == f"{expected.pvalue:.2g}"


def test_graphs_beside_captions(score, tmp_path):
    truths = [[[0, "on", 1]], [[0, "on", 1], [1, "under", 0]]]
    write_scenes(
        "truth.jsonl",
        *({"id": i, "captions": REFERENCES[i], "relations": truths[i - 1], **GRAPH} for i in (1, 2)),
    )
    write_scenes(
        "ours.jsonl",
        *({"id": i, "caption": GOOD[i], "relations": [[0, "on", 1, 0.9]], **GRAPH} for i in (1, 2)),
    )
    write_scenes(
        "train.jsonl",
        {"id": 7, "split": "train", "relations": truths[0], **GRAPH},
        {"id": 8, "split": "test", "relations": truths[1], **GRAPH},
    )
    (tmp_path / "predicates.txt").write_text("on\nunder\nnext to\nabove\n")

    plain = score("ours.jsonl", "--json", references="truth.jsonl")
    assert (plain["R@20"], plain["mR@20"], "zR@20" in plain, "BLEU-4" in plain) == (75, 50, False, True)
    flags = ["--seen", "train.jsonl", "--predicates", "predicates.txt", "--against", "truth.jsonl", "--json"]
    full = score("ours.jsonl", *flags, references="truth.jsonl")
    assert (full["mR@20"], full["zR@20"], full["against"]["zR@20"]) == (25, 0, 100)
    assert full["t_test"]["R@20"] == pytest.approx({"images": 2, "mean_difference": -25, "t": -1, "p": 0.5})


def test_like_names_in_two_folders_stay_apart(score):
    captions = {"a/1.jpg": "a dog runs on grass", "b/1.jpg": "two cats in bed"}
    write_scenes("both.jsonl", *({"id": i, "caption": c, "captions": [c]} for i, c in captions.items()))
    assert score("both.jsonl", "--json", references="both.jsonl")["CIDEr-D"] == pytest.approx(1000)


def test_a_part_of_the_references_is_scored_aloud(score):
    write_results("part.json", list(GOOD.items())[:2])
    score("part.json")
    assert "Only 2 of the 3 images" in score.log
    score("good.json", "--against", "part.json", status=2)
    assert "good.json has 1 image (3) that part.json lacks" in score.log


@pytest.mark.parametrize(
    ("scenes", "message"),
    [
        ([{"id": 9, "caption": "a"}], "has 1 image (9) that references.json lacks"),
        ([{"id": 1, "caption": "a"}, {"id": "001.jpg", "caption": "b"}], "more than one result for image"),
        ([{"id": 1, "caption": "a"}, {"id": 2}], "has no caption for 1 image (2)"),
        ([{"id": 1, "captions": ["a"]}], "neither captions nor relations"),
        (
            [{"id": 1, "boxes": GRAPH["boxes"], "relations": [[0, "on", 1]]}],
            "line 1: image 1 has relations but no",
        ),
        ([], "is empty"),
    ],
)
def test_mistakes_name_the_file(score, scenes, message):
    write_scenes("bad.jsonl", *scenes)
    assert score("bad.jsonl", status=2) == ""
    assert "error: bad.jsonl" in score.log
    assert message in score.log


def test_a_published_row_of_the_karpathy_split(score, real_data):
    folder = real_data / "coco_karpathy_test"
    scores = score(str(folder / "puret_results.json"), "--json", references=str(folder / "references.json"))
    official = [82.1282, 67.3192, 52.9866, 40.8874, 60.1252, 138.1601]
    assert list(scores.values()) == pytest.approx(official, abs=1e-4)


def test_case_and_spacing_of_names_do_not_count(score, tmp_path):
    write_scenes("truth.jsonl", {"id": 1, "relations": [[0, "next to", 1]], **GRAPH})
    write_scenes(
        "ours.jsonl", {"id": 1, "relations": [[0, "Next  To ", 1]], **GRAPH, "labels": ["Man", "HORSE"]}
    )
    (tmp_path / "predicates.txt").write_text("NEXT_TO\nunder\n")
    flags = ["--predicates", "predicates.txt", "--seen", "ours.jsonl", "--json"]
    scores = score("ours.jsonl", *flags, references="truth.jsonl")
    assert (scores["R@20"], scores["mR@20"], "zR@20" in scores) == (100, 50, False)
    write_scenes("ours.jsonl", {"id": 1, "relations": [[0, "next to", 1]], **GRAPH, "labels": ["#1", "#2"]})
    assert score("ours.jsonl", "--json", references="truth.jsonl")["R@20"] == 0
    assert "shares no labels with the references" in score.log


def test_graphs_on_a_resized_copy_and_in_another_format(score):
    objects = {
        "a": {"name": "man", "x": 0, "y": 0, "w": 36, "h": 36, "relations": [{"name": "on", "object": "b"}]},
        "b": {"name": "horse", "x": 80, "y": 80, "w": 76, "h": 76},
    }
    write("gqa.json", {"1": {"width": 200, "height": 200, "objects": objects}})
    write_scenes("ours.jsonl", {"id": 1, "relations": [[0, "on", 1]], **GRAPH})
    assert score("ours.jsonl", "--json", references="gqa.json")["R@20"] == 100
    assert "scaled to match" in score.log


def test_rejected_and_empty_references_do_not_count(score):
    rows = [{"image_id": i, "caption": c} for i, captions in REFERENCES.items() for c in captions]
    rows += [{"image_id": 1, "caption": GOOD[1], "is_precanned": True}, {"image_id": 2, "caption": " "}]
    write("flagged.json", {"annotations": [*rows, {"image_id": 4, "caption": "spam", "is_rejected": True}]})
    write_results("four.json", [*GOOD.items(), (4, "spam")])
    assert score("four.json", "--json", references="flagged.json") == pytest.approx(direct(GOOD).corpus)
    assert "leave out 1 image (4)" in score.log


@pytest.mark.parametrize(
    ("results", "references", "bleu"),
    [
        (["一只狗在草地上跑", "两只猫"], ["一只猫在草地上跑。", "两只猫"], 100 * 10 / 11),
        (["一只 狗 在 草地 上 跑", "两 只 猫"], ["一只猫在草地上跑。", "两只猫"], 100 * 10 / 11),
        (["一只 狗 在 草地 上 跑", "两只 猫"], ["一只 猫 在 草地 上 跑 。", "两只 猫"], 100 * 7 / 8),
        (["สุนัขวิ่งบนหญ้า", "แมว"], ["สุนัขวิ่งบนหญ้า", "แมว"], 100),
        (["एक कुत्ता दौड़ता है", "काल"], ["एक कुत्ता दौड़ता है।", "कील"], 80),
        (["un cafe\u0301", "كلب يجري"], ["¿Un café?", "كلب، يجري؟"], 100),
    ],
)
def test_other_scripts(score, results, references, bleu):
    write_results("ours.json", enumerate(results))
    write_results("theirs.json", enumerate(references))
    assert score("ours.json", "--json", references="theirs.json")["BLEU-1"] == pytest.approx(bleu)


def scene(image, relations, **fields):
    return Scene(id=image, width=50, height=50, relations=relations, **GRAPH | fields)


def test_a_packed_data_set_brings_its_training_graphs(score):
    on, under, beside = (0, "on", 1), (1, "under", 0), (0, "beside", 1)
    splits = {1: ("train", [on, beside]), 2: ("val", [on]), 3: ("test", [on, under]), 4: ("test", [on])}
    write_dataset("packed", [scene(i, relations, split=split) for i, (split, relations) in splits.items()])
    write_scenes("ours.jsonl", *({"id": i, "relations": [on], **GRAPH} for i in (3, 4)))
    scores = score("ours.jsonl", "--json", references="packed")
    assert (scores["R@20"], scores["mR@20"], scores["zR@20"]) == pytest.approx((75, 100 / 3, 0))
    assert not score.log
    assert score("ours.jsonl", "--json", "--split", "test", references="packed") == scores
    assert score("ours.jsonl", "--json", "--seen", "packed", references="ours.jsonl")["R@20"] == 100
    score("ours.jsonl", "--split", "val", references="packed", status=2)
    assert "2 images (3, 4) that packed (split val) lacks" in score.log


def test_other_names_are_pointed_out_and_can_be_mended(score, tmp_path):
    write_scenes("truth.jsonl", {"id": 1, "relations": [[0, "ride", 1], [1, "under", 0]], **GRAPH})
    ours = {"id": 1, "relations": [[0, "riding", 1], [1, "under", 0]], **GRAPH, "labels": ["person", "horse"]}
    write_scenes("ours.jsonl", ours)
    assert score("ours.jsonl", "--json", references="truth.jsonl")["R@20"] == 0
    assert all(word in score.log for word in ("'man'", "'person'", "'ride'", "'riding'", "--names"))
    (tmp_path / "names.csv").write_text("kind,from,to\nlabel,man,person\npredicate,ride,riding\n")
    assert score("ours.jsonl", "--json", "--names", "names.csv", references="truth.jsonl")["R@20"] == 100
    assert not score.log


def test_cocos_instances_add_chair_and_change_nothing_else(score):
    boxes = [{"image_id": 2, "category_id": 1, "bbox": [0, 0, 9, 9]}]
    images = [{"id": i, "width": 50, "height": 50} for i in REFERENCES]
    write("boxes.json", {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]})
    expected = direct(GOOD).corpus | {"CHAIRs": 100 / 3, "CHAIRi": 25}  # The sofa.
    assert score("good.json", "--references", "boxes.json", "--json") == pytest.approx(expected)


def test_the_python_twin_takes_scenes():
    truths = [scene(i, None, captions=captions, labels=["tree", "sky"]) for i, captions in REFERENCES.items()]
    analysis = score_in_python([scene(i, None, caption=caption) for i, caption in POOR.items()], truths)
    assert analysis.scores == pytest.approx(direct(POOR).corpus)
    assert analysis.ids == [3, 2, 1]
    assert analysis.per_image["CIDEr-D"] == pytest.approx(direct(POOR).per_image["CIDEr-D"][::-1])
    with pytest.raises(UserError, match="Give a path, or a list of `Scene`s"):
        score_in_python(["a dog"], truths)


def test_the_interval_of_a_difference_is_paired_and_student_s():
    random, words = np.random.default_rng(0), np.array([f"w{number}" for number in range(50)])
    said = [random.choice(words, 8) for _ in range(300)]
    truths = [scene(i, None, captions=[" ".join(each)]) for i, each in enumerate(said)]
    lengths = random.integers(2, 8, 300)
    longer, shorter = (
        [scene(i, None, caption=" ".join(each[: counts[i]])) for i, each in enumerate(said)]
        for counts in (lengths + random.integers(2, size=300), lengths)
    )
    analysis = score_in_python(longer, truths, against=shorter)
    differences = analysis.per_image["ROUGE-L"] - score_in_python(shorter, truths).per_image["ROUGE-L"]
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert analysis.difference_intervals["ROUGE-L"] == pytest.approx(expected)
    assert np.ptp(analysis.intervals["ROUGE-L"]) > 2 * np.ptp(expected)


@pytest.mark.parametrize("flag", ["--synonyms", "--predicates"])
def test_an_empty_list_is_refused(score, flag, tmp_path):
    (tmp_path / "list.txt").write_text("\n")
    assert score("good.json", flag, "list.txt", status=2) == ""
    assert "list.txt is empty" in score.log


def test_one_system_without_labels_or_graphs_gets_its_page(score, tmp_path):
    assert "BLEU-4" in score(
        "good.json", "--html", "new/page.html", "--tables", "t", "--figures", "f", "--json"
    )
    assert "two cats on a sofa" in (tmp_path / "new/page.html").read_text(encoding="utf-8")
    assert (tmp_path / "t/scores.tex").exists() and (tmp_path / "f/caption-length.pdf").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--html", "references.json"], "is an input"),
        (["--tables", "poor.json"], "is not a folder"),
        (["--photos", "."], "Add --html"),
        (["--html", "page.html", "--photos", "gone"], "gone does not exist"),
        (["--html", "page.html", "--photos", "good.json"], "no photograph of these images"),
        (["--split", "val"], "Name another split"),
    ],
)
def test_bad_flags_are_refused_before_scoring(score, flags, message):
    assert score("good.json", *flags, status=2) == ""
    assert message in score.log and "captions, of which" not in score.log


@pytest.mark.parametrize(
    ("true", "ours"),
    [("reference", "prediction"), ("caption", "Generated Caption"), ("text", "pred"), ("reference", "blip")],
)
@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl"])
def test_a_reference_beside_the_prediction_is_never_scored(score, true, ours, suffix):
    rows = [{"image_id": i, true: REFERENCES[i][0], ours: GOOD[i]} for i in GOOD]
    with open("run.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    write("run.json", rows)
    write("run.jsonl", *rows)
    if ours == "blip":
        score(f"run.{suffix}", status=2)
        assert "'blip'" in score.log
    else:
        assert score(f"run.{suffix}", "--json") == pytest.approx(direct(GOOD).corpus)


def test_two_systems_are_compared_on_the_same_images():
    truths = [scene(i, [(0, "on", 1)]) for i in range(10)]
    quiet = [scene(i, [(0, "on", 1)] if i < 2 else []) for i in range(10)]
    full = [scene(i, [(0, "on" if i < 6 else "near", 1)]) for i in range(10)]
    analysis = score_in_python(quiet, truths, against=full)
    assert (analysis.scores["R@50"], analysis.against["R@50"]) == (20, 60)
    assert analysis.t_test["R@50"][:2] == analysis.t_test["mR@50"][:2] == (10, -40)


def test_two_systems_are_split_into_words_alike():
    truths = [scene(i, None, captions=[text]) for i, text in enumerate(["一只 猫 在 草地 上 跑", "两只 猫"])]
    spaced = [scene(i, None, caption=text) for i, text in enumerate(["一只 狗 在 草地 上 跑", "两只 猫"])]
    joined = [each.replace(caption=each.caption.replace(" ", "")) for each in spaced]
    analysis = score_in_python(spaced, truths, against=joined)
    assert analysis.scores == analysis.against


@pytest.mark.parametrize(("short", "long"), [(24, 16), (2, 1), (1, 2)])
def test_difference_interval_and_p_are_about_one_statistic(short, long):
    """One system is right on more captions, and the other on more words."""
    said = [[f"w{image}x{n}" for n in range(5 if image < short else 40)] for image in range(short + long)]
    truths = [scene(i, None, captions=[" ".join(words)]) for i, words in enumerate(said)]
    first, second = (
        [
            scene(i, None, caption=" ".join(w if len(w) == length else "x" * len(w)))
            for i, w in enumerate(said)
        ]
        for length in (5, 40)
    )
    analysis = score_in_python(first, truths, against=second)
    for metric, (low, high) in analysis.difference_intervals.items():
        difference, test = analysis.scores[metric] - analysis.against[metric], analysis.t_test[metric]
        assert difference == pytest.approx(test.mean_difference) == pytest.approx((low + high) / 2)
        assert (test.p < 0.05) == (low * high > 0) and test.t * difference > 0


def test_results_bring_their_models_names(score, tmp_path):
    on, table = [(0, "riding", 1)], [("label", "man", "person"), ("predicate", "ride", "riding")]
    splits = {1: "train", 2: "test", 3: "test"}
    write_dataset("packed", [scene(i, [(0, "ride", 1)], split=split) for i, split in splits.items()])
    ours = [scene(i, on, labels=["person", "horse"], renamings=table) for i in (2, 3)]
    reformer_jax.write_scenes("ours.jsonl", ours)
    scores = score("ours.jsonl", "--json", references="packed")
    assert scores == score_in_python(ours, "packed").scores
    assert (scores["R@20"], scores["mR@20"], "zR@20" in scores) == (100, 100, False)
    (tmp_path / "names.csv").write_text("kind,from,to\nlabel,man,guy\n")
    assert score("ours.jsonl", "--json", "--names", "names.csv", references="packed")["R@20"] == 0


@pytest.mark.parametrize("gap", [{}, {"prediction": 7}, {"prediction": float("nan")}, {"prediction": []}])
def test_a_reference_never_stands_in_for_a_missing_prediction(score, gap):
    rows = [{"image_id": i, "caption": REFERENCES[i][0], "prediction": GOOD[i]} for i in (1, 2)]
    write("run.jsonl", *rows, {"image_id": 3, "caption": REFERENCES[3][0], **gap})
    if gap in ({}, {"prediction": 7}):
        score("run.jsonl", status=2)
        assert "no caption for 1 image (3)" in score.log
    else:
        assert score("run.jsonl", "--json") == pytest.approx(direct(GOOD | {3: ""}).corpus)


def test_scores_that_print_alike_get_no_p():
    truths = [
        Scene(id=n, width=9, height=9, captions=[c])
        for n, c in enumerate(["a dog runs far", "a cat sits up"])
    ]

    def saying(*captions):
        return [truth.replace(caption=caption) for truth, caption in zip(truths, captions, strict=True)]

    analysis = score_in_python(
        saying("a dog is far", "a cat is up"), truths, against=saying("a b c", "a b c d")
    )
    assert analysis.scores["BLEU-3"] > analysis.against["BLEU-3"] and analysis.t_test["BLEU-3"].p is None
    assert analysis.t_test["BLEU-1"].p is not None
