"""The notebook in a real kernel, with the real compiler settings. This is also the test of the demo's quality."""

import json
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.install import environments


def execute(notebook, python, folder, monkeypatch):
    kernel = folder / "kernels" / "tested" / "kernel.json"
    kernel.parent.mkdir(parents=True)
    command = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": command, "display_name": "tested", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(folder))
    monkeypatch.delenv("XLA_FLAGS")
    resources = {"metadata": {"path": folder}}
    NotebookClient(notebook, kernel_name="tested", timeout=1800, resources=resources).execute()

    demo = json.loads((folder / "runs/demo/results.json").read_text())["test"]
    assert demo["BLEU-4"] > 90
    assert demo["predcls/R@20"] > 90
    assert demo["sgcls/R@20"] > 85


@pytest.mark.slow
def test_the_cells_that_download_nothing_train_the_demo(tmp_path, monkeypatch):
    notebook = nbformat.read(environments.NOTEBOOK, as_version=4)
    notebook.cells = [cell for cell in notebook.cells if "photographs" not in cell.metadata.get("tags", ())]
    execute(notebook, sys.executable, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("month", environments.COLABS)
def test_every_cell_runs_on_colab(month, python313, tmp_path, monkeypatch):
    """In one kernel from the install on, which has loaded what Colab's has before the first cell."""
    python = environments.colab(python313, tmp_path / "env", month)
    before = environments.installed(python)
    notebook = nbformat.read(environments.NOTEBOOK, as_version=4)
    install = notebook.cells[1]
    install.source = install.source.replace('SOURCE = ".."', f'SOURCE = "{environments.ROOT}"')
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell("import google.protobuf, matplotlib, numpy, PIL.Image")
    )
    monkeypatch.delenv("PYTHONPATH", raising=False)
    execute(notebook, python, tmp_path, monkeypatch)

    after = environments.installed(python)
    assert (after["jax"], after["jaxlib"]) == (before["jax"], before["jaxlib"]) and "reformer-jax" in after
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any({"text/html", "image/png"} <= output.get("data", {}).keys() for output in outputs)
    tuned = "".join(output.get("text", "") for output in notebook.cells[-1].outputs)
    assert "launchpad" in tuned, "a word seen once, which the shipped model lacks"
