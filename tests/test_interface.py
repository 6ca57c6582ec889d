"""What a program that imports the package can count on."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import networkx
import numpy as np
import pytest

import reformer_jax
from reformer_jax import Scene
from reformer_jax.config_files import to_schema

ROOT = Path(__file__).parents[1]
RELEASED = "Explanation Model Relation Scene UserError load load_config pack read_scenes train write_scenes"
USERS_COPY = """
from reformer_jax.config_files import preset_config
from reformer_jax.presets import DEMO, REFORMER_PAPER, SMALL, for_stages

def get_config(preset="demo"):
    return preset_config(preset, {"demo": [DEMO, for_stages("scst", epochs=7)], "more": [SMALL, REFORMER_PAPER]})
"""


def test_every_public_name_is_listed_documented_and_loaded_only_on_use():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert set(RELEASED.split()) <= set(reformer_jax.__all__) <= set(dir(reformer_jax))
    for name in reformer_jax.__all__:
        assert getattr(reformer_jax, name).__doc__ and re.search(rf"`{name}\b", manual), name
    program = "import sys, reformer_jax; dir(reformer_jax); sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_copy_of_a_released_config_still_loads(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_COPY)
    assert to_schema(str(tmp_path / "mine.py")).scst.epochs == 7


def test_the_api_page_runs(tiny_run, tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for link, target in {
        "runs/mine": tiny_run,
        "data/mine": tiny_data[1],
        "data/graphs": tiny_data[0],
    }.items():
        Path(link).parent.mkdir(exist_ok=True)
        Path(link).symlink_to(target)
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text())
    Path("page.py").write_text("\n".join(blocks))
    names = runpy.run_path("page.py")
    assert names["losses"][-1] < names["losses"][0]
    scene, caption = names["scene"], names["scene"].captions[0]
    before, after = (
        reformer_jax.load(path).log_probability(scene, caption) for path in ("runs/mine", "tuned")
    )
    assert after > before


def test_a_graph_goes_to_networkx_and_dot():
    scene = Scene(
        id=1,
        width=9,
        height=9,
        boxes=np.arange(4) + np.arange(3)[:, None],
        labels=['a "man"\\', "<b>horse</b>", "sky"],
        relations=[(0, "on", 1, 0.9), (0, "riding", 1), (1, "under", 2, 0.1)],
    )
    graph = scene.to_networkx()
    assert dict(graph[0][1]) == {
        "on": {"predicate": "on", "probability": 0.9},
        "riding": {"predicate": "riding"},
    }
    assert graph.nodes[1] == {"box": (1, 2, 3, 4), "label": "<b>horse</b>"}
    assert networkx.has_path(graph, 0, 2) and not networkx.has_path(scene.to_networkx(0.5), 0, 2)
    assert [line.strip() for line in scene.to_dot(0.5).splitlines()[1:-1]] == [
        r'0 [label="a \"man\"\\"]',
        '1 [label="<b>horse</b>"]',
        "0 -> 1 [label=on]",
        "0 -> 1 [label=riding]",
    ]


def test_the_reward_on_plain_lists_is_pycocoevalcap_s_cider_with_an_end_word():
    from pycocoevalcap.cider.cider import Cider

    references = [["a dog runs", "a brown dog runs fast"], ["a cat sleeps"], ["two cats sleep on a bed"]]
    candidates = [["A dog runs.", "a dog"], ["a cat"], ["two dogs sleep on a"]]
    found = reformer_jax.cider_reward(candidates, references)
    results = {0: ["a dog runs end"], 1: ["a cat end"], 2: ["two dogs sleep on a end"]}
    expected = Cider().compute_score(
        {i: [f"{c} end" for c in each] for i, each in enumerate(references)}, results
    )[1]
    assert [row[0] for row in found] == pytest.approx(expected, abs=1e-4)
    assert list(map(len, found)) == [2, 1, 1] and found[0][1] < found[0][0]
    assert reformer_jax.cider_reward(candidates[:1], references[:1], corpus=references)[0] == pytest.approx(
        found[0]
    )
    with pytest.raises(reformer_jax.UserError, match="a list of captions for each image"):
        reformer_jax.cider_reward(["a dog"], [["a dog"]])
