"""Comparing coordinates on the host, where they may repeat and need no site set."""

import numpy as np

from .._core.plan_ops import HOST
from .._geometry.keys import Box


def site_keys(*arrays: np.ndarray) -> list[np.ndarray]:
    """For each array of coords, int64 keys that order and match the rows of them all."""
    bounds = [HOST.column_bounds(coords) for coords in arrays if len(coords)]
    if not bounds:
        return [HOST.arange(0) for _ in arrays]
    lows, highs = np.min(bounds, (0, 1)).tolist(), np.max(bounds, (0, 1)).tolist()
    box = Box.spanning(highs[0] + 1, lows[1:], highs[1:])
    return [box.keys(HOST, coords) for coords in arrays]


def find_rows(coords: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A row of `coords` that equals each query, or -1."""
    if len(coords) == 0 or len(queries) == 0:
        return HOST.full((len(queries),), -1)
    keys, wanted = site_keys(coords, queries)
    keys, order = HOST.sort(keys, int(keys.max()) + 1)
    ranks = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[ranks] == wanted, order[ranks], -1)
