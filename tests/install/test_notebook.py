"""The notebook in a real kernel, with the real compiler settings. This is also the test of the demo's quality."""

import json
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from reformer_jax import UserError
from reformer_jax.detector.checkpoint import load_detr, load_dinov2


def test_every_cell_runs(tmp_path, monkeypatch):
    try:
        load_detr()
        load_dinov2()
    except UserError as error:
        pytest.skip(f"needs the detector's weights: {error}")
    monkeypatch.delenv("XLA_FLAGS")
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb", as_version=4)
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any({"text/html", "image/png"} <= output.get("data", {}).keys() for output in outputs)
    demo = json.loads((tmp_path / "runs/demo/results.json").read_text())["test"]
    assert demo["BLEU-4"] > 90
    assert demo["predcls/R@20"] > 90
    assert demo["sgcls/R@20"] > 85
    tuned = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert "launchpad" in tuned, "a word seen once, which the shipped model lacks"
