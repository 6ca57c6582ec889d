"""Builds the environments that users have: the lowest versions that we allow, the newest, and Colab's."""

import json
import os
import subprocess
import sys
from pathlib import Path

from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "notebooks" / "quickstart.ipynb"
COLABS = {path.stem: path for path in sorted(Path(__file__).with_name("colab").iterdir())}


def run(*command, status=0, **options):
    """Sees neither this environment nor the clone, and no compiler flag that an older JAX lacks."""
    environment = os.environ | {"PYTHONPATH": "", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def _uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments).stdout


def _empty(interpreter, folder):
    _uv("venv", "--python", interpreter, folder)
    return folder / "bin" / "python"


def installed(python):
    packages = json.loads(_uv("pip", "list", "--python", python, "--format=json"))
    return {canonicalize_name(package["name"]): package["version"] for package in packages}


def lowest(interpreter, folder):
    python = _empty(interpreter, folder)
    wanted = ["--requirement", ROOT / "pyproject.toml", "--extra=gcs"]
    _uv("pip", "install", "--python", python, "--resolution=lowest-direct", *wanted)
    _uv("pip", "install", "--python", python, "--no-deps", ROOT)
    return python


def newest(interpreter, folder):
    python = _empty(interpreter, folder)
    _uv("pip", "install", "--python", python, "--upgrade", ROOT)
    return python


def colab(interpreter, folder, month):
    """As a user finds it, before the notebook has installed anything."""
    python = _empty(interpreter, folder)
    _uv("pip", "install", "--python", python, "pip", "--requirement", COLABS[month])
    return python
