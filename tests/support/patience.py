"""Longer limits for single commands, in tests that are not about those limits."""

import pytest

from tests.support.harness import PATIENCE


@pytest.fixture
def patient_waits(monkeypatch):
    """A wait that times out tells the view's state only if the server answers within a grace."""
    monkeypatch.setattr("materializer.client.patience._GRACE", PATIENCE)


@pytest.fixture
def patient_releases(monkeypatch):
    """A consumer that cannot release its lease in time leaves it to expire, and stays its holder."""
    monkeypatch.setattr("storage.consuming.hold._RELEASE_TIMEOUT", PATIENCE)
