"""Sharing a model, through the hub's real client and a stand-in for its server."""

import shutil
import time
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

import reformer_jax
from reformer_jax import UserError
from reformer_jax.cli import main
from reformer_jax.inference.folder import load_model
from tests.inference.hub import TOKEN, Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.shutdown()


def test_an_uploaded_model_loads_by_its_name_and_nothing_else_travels(hub, tiny_run, tmp_path, capsys):
    folder = shutil.copytree(tiny_run / "model", tmp_path / "model")
    (folder / "secrets.txt").write_text("mine")
    (folder / "README.md").unlink()  # As in a folder of the first release.
    assert main(["upload", str(folder), "hf://lab/tiny"]) == 0
    assert hub.private["lab/tiny"] and capsys.readouterr().out == f"{hub.url}/lab/tiny\n"
    assert sorted(hub.files["lab/tiny"]) == ["README.md", "model.json", "weights.safetensors"]
    assert (
        huggingface_hub.ModelCard(hub.files["lab/tiny"]["README.md"].decode()).data.library_name
        == "reformer-jax"
    )

    hub.files["lab/tiny"]["setup.py"] = b"raise SystemExit"
    np.testing.assert_equal(tuple(load_model("hf://lab/tiny")), tuple(load_model(folder)))
    assert reformer_jax.load(["hf://lab/tiny@main", folder]).card == load_model(folder).card
    assert hub.downloads == ["model.json", "README.md", "weights.safetensors"]
    del hub.files["lab/tiny"]["README.md"]
    assert load_model("hf://lab/tiny").card == load_model(folder).card


def test_a_rate_limit_is_waited_out_and_never_costs_a_model_its_terms(hub, tiny_run, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=mock.Mock()))
    reformer_jax.upload(tiny_run, "hf://lab/tiny")
    hub.refusals["README.md"] = 100
    with pytest.raises(UserError, match=r"Cannot get hf://lab/tiny: .*429"):
        load_model("hf://lab/tiny")
    hub.refusals["README.md"] = 2
    card = load_model("hf://lab/tiny").card
    assert sorted(hub.downloads) == ["README.md", "model.json", "weights.safetensors"]

    next(Path(constants.HF_HUB_CACHE).rglob("README.md")).unlink()  # As the first release left the cache.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_model("hf://lab/tiny").card == card


def test_what_goes_wrong_is_named(hub, tiny_run, monkeypatch):
    with pytest.raises(UserError, match=r"Cannot get hf://lab/typo.*Check the name"):
        reformer_jax.load("hf://lab/typo")
    with pytest.raises(UserError, match="Write it as hf://OWNER/NAME"):
        reformer_jax.load("hf://tiny")
    reformer_jax.upload(tiny_run, "hf://lab/hidden")
    hub.files["lab/open"], hub.private["lab/open"] = {}, False
    with pytest.raises(UserError, match="exists and is public"):
        reformer_jax.upload(tiny_run, "hf://lab/open")
    assert hub.private["lab/hidden"] and not hub.files["lab/open"]
    assert (
        main(["upload", str(tiny_run), "hf://lab/shared", "--public"]) == 0 and not hub.private["lab/shared"]
    )
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(UserError, match=r"Cannot upload to hf://lab/tiny.*hf auth login"):
        reformer_jax.upload(tiny_run, "hf://lab/tiny")
