import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def python313(made_once):
    """Colab's Python: from the PATH, or else from conda-forge."""
    found = shutil.which("python3.13")
    if found and not subprocess.run([found, "-V"], capture_output=True).returncode:  # pyenv's may be a husk.
        return found
    if not shutil.which("micromamba"):
        pytest.skip("needs python3.13, or micromamba to install it")

    def install(folder):
        command = ["micromamba", "create", "-qy", "-p", folder, "--override-channels", "-c", "conda-forge"]
        subprocess.run([*command, "python=3.13"], check=True)

    return made_once("python3.13", install) / "bin" / "python"
