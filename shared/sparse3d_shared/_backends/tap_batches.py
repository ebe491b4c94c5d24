"""A table as batched matrix products that need no scatter and multiply few absent neighbours."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# Taps share a product while padding them to one length adds no more than this.
_MOST_PADDING = 1.25


class TapBatch(NamedTuple):
    """Some taps of a run of target rows: gather `sources`, multiply, then gather `slots` and sum.

    Attributes:
        taps: (T,) columns of the table.
        sources: (T, P) source rows, padded with row 0. The very last one is always padding.
        slots: (T, rows) each target's place in `sources`, flattened; the last place if it has none.
    """

    taps: np.ndarray
    sources: np.ndarray
    slots: np.ndarray


def plan_tap_batches(entries: np.ndarray, most_taps: int) -> Iterator[TapBatch]:
    """Tap batches that cover each pair in (rows, K) entries once."""
    by_tap = np.ascontiguousarray(entries.T)
    counts = np.array([np.count_nonzero(column >= 0) for column in by_tap])
    waiting = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].astype(np.int32)
    while len(waiting):
        useful = np.cumsum(counts[waiting[:most_taps]])
        padded = useful[0] * np.arange(1, len(useful) + 1)
        taken = np.count_nonzero(padded <= _MOST_PADDING * useful)
        taps, waiting = waiting[:taken], waiting[taken:]
        length = max(counts[taps[0]], counts[taps[-1]] + 1)
        sources = np.zeros((len(taps), length), np.int32)
        slots = np.full((len(taps), len(entries)), sources.size - 1, np.int32)
        for n, tap in enumerate(taps):
            targets, sources[n, : counts[tap]] = tap_pairs(by_tap[tap])
            slots[n][targets] = np.arange(n * length, n * length + counts[tap], dtype=np.int32)
        yield TapBatch(taps, sources, slots)


def tap_pairs(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The target rows that have a neighbour in a column of a table, and those neighbours."""
    targets = np.flatnonzero(column >= 0)
    return targets, column[targets]
