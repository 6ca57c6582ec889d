import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from reformer_jax.cli import _COMMANDS

ROOT = Path(__file__).parents[2]


def python(program, folder):
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def test_the_wheel_holds_the_configs_the_model_and_the_page(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        sizes = {file.filename: file.file_size for file in wheel.filelist}
    assets = [path for path in ROOT.glob("reformer_jax/*/*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(ROOT).as_posix() for path in assets} <= sizes.keys()
    models = [size for name, size in sizes.items() if name.endswith("weights.safetensors")]
    assert len(models) == 3 and sum(models) <= 30e6
    program = (
        "import reformer_jax as r; r.load(); print(r.__file__, r.load_config('configs/ort.py:paper').name)"
    )
    assert python(program, tmp_path / "site").split() == [
        str(tmp_path / "site/reformer_jax/__init__.py"),
        "ort-paper",
    ]


@pytest.mark.parametrize("command", ["", *_COMMANDS])
def test_help_imports_nothing_heavy(command, tmp_path):
    program = (
        "import sys; sys.modules.update(jax=None, numpy=None)\n"
        f"from reformer_jax.cli import main; main({[*command.split(), '--help']})"
    )
    assert python(program, tmp_path).startswith(f"usage: reformer-jax {command}")
