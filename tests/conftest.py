import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that some tests compare against."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("REFORMER_JAX_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs the public data sets: set REFORMER_JAX_TEST_DATA")
    return folder
