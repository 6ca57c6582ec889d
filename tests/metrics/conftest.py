import logging

import pytest


@pytest.fixture
def logged(caplog, monkeypatch):
    """`caplog`, even after a command has pointed the package's log at standard error."""
    logger = logging.getLogger("reformer_jax")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog
