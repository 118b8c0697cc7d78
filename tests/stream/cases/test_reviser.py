"""The reviser, when its own machine fails it."""

import asyncio
import sqlite3
from types import SimpleNamespace

import pytest

from memetag.stream.cases import reviser


class TriedAgain(Exception):
    pass


def test_a_full_temporary_disk_does_not_end_the_worker(monkeypatch, caplog):
    faults = iter([sqlite3.OperationalError("database or disk is full"), TriedAgain()])

    def window(*_):
        raise next(faults)

    monkeypatch.setattr(reviser, "Window", window)
    monkeypatch.setattr(reviser, "_DISK_SECONDS", 0)
    settings, replica = SimpleNamespace(window="window"), SimpleNamespace(topic_id="")
    with pytest.raises(TriedAgain):
        asyncio.run(reviser.Reviser(settings, replica, None, None, None)._lead())
    assert "disk is full" in caplog.text
