import logging

import pytest


@pytest.fixture
def said(caplog, monkeypatch):
    """The library's log, even after a command in this process has turned it to stderr."""
    logger = logging.getLogger("reformer_jax")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog
