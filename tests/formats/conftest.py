import pytest

from reformer_jax.data.packing import joined_scenes
from reformer_jax.formats.parsing.report import Report
from tests.formats import files


@pytest.fixture
def images():
    return files.images()


@pytest.fixture
def join():
    """What `pack` would write, without writing it."""

    def scenes(report=None, splits=None, labels=None, **inputs):
        return [scene for _, scene in joined_scenes(inputs, report or Report(), splits, labels)]

    return scenes
