import time

import pytest

from support.stage import Stage


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        yield stage


@pytest.fixture
def berlin(monkeypatch):
    """Makes the local zone one that has summer time."""
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.fixture(autouse=True)
def no_ambient_daemon(monkeypatch):
    for name in ("STALLWATCH_SOCKET", "STALLWATCH_DEBUG", "NOTIFY_SOCKET", "JOURNAL_STREAM", "STATE_DIRECTORY"):
        monkeypatch.delenv(name, raising=False)
