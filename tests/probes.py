"""Watching what the library does."""

import pytest

from sparse3d_shared._neighbours import NeighbourTable


@pytest.fixture
def searches(monkeypatch):
    """The windows of the tables built so far."""
    windows, between = [], NeighbourTable.between

    def counted(sources, targets, window, search):
        windows.append(window)
        return between(sources, targets, window, search)

    monkeypatch.setattr(NeighbourTable, "between", counted)
    return windows
