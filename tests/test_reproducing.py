"""The commands of docs/reproducing.md, on generated downloads in the real layouts."""

import importlib
import json
import re
import shlex
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from benchmarks.published import TABLES
from reformer_jax import cli
from reformer_jax.data.dataset import Dataset
from reformer_jax.feature_source import WEIGHTS_VARIABLES
from reformer_jax.inference.evaluation import obstacle
from reformer_jax.training.run import Run
from tests.detector import random_faster_rcnn
from tests.formats import files

PAGE = (Path(__file__).parents[1] / "docs" / "reproducing.md").read_text()
COMMANDS = "".join(re.findall(r"(?s)```bash\n(.*?)```", PAGE)).replace("\\\n", "").splitlines()
FIRST_TABLE = COMMANDS.index("python -m benchmarks.tables reformer-1")
TINY = {"width": 16, "heads": 2, "ffn_width": 16, "box_width": 8, "label_width": 8, "max_words": 6}
TINY |= {"encoder_layers": 1, "decoder_layers": 1}
SETTINGS = [f"model.{key}={value}" for key, value in TINY.items()]
SETTINGS += [f"{stage}.steps=2" for stage in ("relations", "captions", "scst")]
SETTINGS += ["data.min_word_count=1", "data.buckets=1"]
# All that the test adds to the page's commands, by their first words.
SMALLER = {
    "reformer-jax extract": ["--size=64"],
    "python -m data_prep.vg150": ["--held-out=1"],
    "python -m benchmarks.tables": ["--no-java", "--set", *SETTINGS],
}
WRONG_SIZE, TURNED = 6, 7


def photograph(path, orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(list(path.name.encode())).integers(0, 256, (12, 16, 3), np.uint8)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(noise).resize((files.WIDTH, files.HEIGHT)).save(path, exif=exif)


def download(folder):
    captioned, genome = files.images(range(101, 106)), files.images(range(1, 8))
    for image, part in zip(
        [*captioned, *files.images([106])], ["train"] * 2 + ["val"] * 3 + ["test"], strict=True
    ):
        photograph(folder / f"{part}2014" / f"COCO_{part}2014_{image.id:012}.jpg")
    karpathy = files.karpathy(folder, captioned, ["train", "restval", "val", "test", "test"])
    karpathy.write_text(re.sub(r"val(2014_0+10[12])", r"train\1", karpathy.read_text()))

    genome[0].relations = []
    files.vg150(folder, genome, [0, 0, 0, 0, 0, 2, 2])
    listed = json.loads(files.image_data(folder, [*genome, *files.images([1592])], {3: 104}).read_text())
    listed[WRONG_SIZE - 1] |= {"width": 300, "height": 400}
    files.write(folder / "image_data.json", listed)
    for image in genome:
        part = "VG_100K" if image.id % 2 else "VG_100K_2"
        photograph(folder / part / f"{image.id}.jpg", orientation=6 if image.id == TURNED else 1)
    files.write(folder / "VG_100K" / "1592.jpg", "")

    files.write(folder / "objects_vocab.txt", "\n".join(["sky", "zebra", *files.NAMES]))
    with zipfile.ZipFile(folder / "glove.6B.zip", "w") as archive:
        archive.writestr(
            "glove.6B.300d.txt", "".join(f"{w} {len(w)} 1 -1\n" for w in ("person", "sky", "on"))
        )
    return genome


def run(command, *more):
    """A shell expands it, and this process runs it, which saves importing JAX each time."""
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True)
    words = printed.stdout.decode().split("\0")[:-1]
    words += next((added for start, added in SMALLER.items() if command.startswith(start)), [])
    if words[0] == "reformer-jax":
        assert cli.main([*words[1:], *more]) == 0, command
    else:
        assert not importlib.import_module(words[2]).main([*words[3:], *more]), command


@pytest.fixture
def genome(tmp_path, monkeypatch):
    """The true graphs, once the page has made its data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(WEIGHTS_VARIABLES["faster-rcnn"], str(random_faster_rcnn.save(tmp_path)))
    images = download(tmp_path / "downloads")
    for command in COMMANDS[:FIRST_TABLE]:
        run(command)
    return images


def test_the_data_serves_every_model(genome, monkeypatch, capsys):
    graphs = Dataset("data/vg150")
    assert {name: [s.id for s in graphs.split(name)] for name in graphs.splits} == {
        "train": [4, 5],
        "val": [2],
        "test": [WRONG_SIZE, TURNED],
    }
    assert not [note for note in graphs.notes if "keys ignored" in note or "two sizes" in note]
    for scene in graphs.split("test"):
        np.testing.assert_allclose(scene.truth.boxes, genome[scene.id - 1].boxes, atol=1.5)
        assert scene.truth.labels == genome[scene.id - 1].labels and scene.truth.features.any()
        assert set(scene.labels) <= set(files.NAMES) and len(scene.boxes) > 36

    capsys.readouterr()
    for command in COMMANDS:
        if "benchmarks.tables" in command:
            run(command, "--commands")
    runs = {}
    monkeypatch.setattr(Run, "train", lambda run: runs.setdefault(run.workdir.name, run))
    monkeypatch.setattr("reformer_jax.tools.run_summary.summary", lambda *_: "")
    trainings = set(capsys.readouterr().out.splitlines())
    for command in trainings:
        assert cli.main(shlex.split(command)[1:]) == 0
    assert len(trainings) == len(runs) == len({run.config for run in runs.values()}) == 17
    assert [stage.name for stage in runs["reformer"].stages] == ["relations", "captions", "scst"]
    for row in TABLES["reformer-3"].rows:
        (stage,) = runs[row.training.name].stages
        assert stage.card.max_regions == 80
        assert obstacle(row.task, stage.card, stage.source.held_out("test")) is None


@pytest.mark.parametrize("name", TABLES)
def test_the_page_has_each_tables_command_and_quotes_it_rightly(name):
    assert f"python -m benchmarks.tables {name}" in COMMANDS
    title, column, figure = re.search(rf"(?m)^\| `{name}` .*\| (.+): (\S+) (\S+) \|$", PAGE).groups()
    (row,) = (row for row in TABLES[name].rows if row.title == title)
    assert dict(zip(TABLES[name].columns.split(), row.published.split(), strict=True))[column] == figure


@pytest.mark.slow
@pytest.mark.usefixtures("genome")
def test_every_table_fills_and_the_server_gets_its_files(capsys):
    for command in COMMANDS[FIRST_TABLE:]:
        capsys.readouterr()
        run(command)
        if table := TABLES.get(command.split()[-1]):
            header, _, *rows = (line.strip("|").split("|") for line in capsys.readouterr().out.splitlines())
            assert len(rows) == len(table.rows) + bool(table.p_values)
            for row in rows:
                for column, cell in zip(header[1:], row[1:], strict=True):
                    assert cell.startswith(" -") == column.startswith((" METEOR", " SPICE")), (column, row)
    with zipfile.ZipFile("work/results.zip") as archive:
        ids = {
            name: [row["image_id"] for row in json.loads(archive.read(name))] for name in archive.namelist()
        }
    assert ids == {
        "captions_test2014_reformer_results.json": [106],
        "captions_val2014_reformer_results.json": [103, 104, 105],
    }
