"""A smooth estimate of the ground, from the low points of a scan of any size and shape."""

import numpy as np

CELL = 5.0  # Metres. Each cell gives one low point.
_NODE = 2  # Cells between the places where the ground is estimated.
SQUARE = CELL * _NODE  # The same in metres.
_RADIUS = 8  # Cells that an estimate looks across. Roofs up to twice as wide are told from ground.
# How steeply the ground may rise above the local trend. What rises faster is a roof or a tree.
_RISE, _ROUGHNESS = 0.25, 0.3
_LOWEST_KEPT = 4  # In a cell, so that a few false echoes from below the ground do no harm.
_BATCH = 2048  # Nodes.
_PITCH = 2**31


def _keys(cells: np.ndarray) -> np.ndarray:
    cells = cells.astype(np.int64)
    return cells[..., 0] * _PITCH + cells[..., 1]


def _cells(keys: np.ndarray) -> np.ndarray:
    x = (keys + _PITCH // 2) // _PITCH
    return np.column_stack([x, keys - x * _PITCH])


class LowPoints:
    """Each cell's number of points and its lowest few, gathered chunk by chunk."""

    def __init__(self) -> None:
        self._parts = [(np.empty((0, 3)), np.empty(0))]

    def add(self, points: np.ndarray) -> None:
        self._parts.append(self._thinned(points, np.ones(len(points))))
        if sum(len(part[1]) for part in self._parts[1:]) > len(self._parts[0][1]):
            self._merge()

    def by_cell(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ascending keys of the cells, a low point of each, and their numbers of points."""
        points, counts = self._merge()
        keys, firsts = np.unique(_keys(np.floor(points[:, :2] / CELL)), return_index=True)
        ranks = np.minimum(counts[firsts] // 100, _LOWEST_KEPT - 1).astype(int)
        return keys, points[firsts + ranks], counts[firsts]

    def _merge(self) -> tuple[np.ndarray, np.ndarray]:
        self._parts = [self._thinned(*map(np.concatenate, zip(*self._parts, strict=True)))]
        return self._parts[0]

    @staticmethod
    def _thinned(points: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sorted by cell and height. A cell's first point carries its whole count."""
        keys, cell = np.unique(_keys(np.floor(points[:, :2] / CELL)), return_inverse=True)
        cell_counts, higher = np.bincount(cell, counts), points[:, 2].copy()
        for _ in range(_LOWEST_KEPT):  # Far faster than sorting them all.
            lowest = np.full(len(keys), np.inf)
            np.minimum.at(lowest, cell, higher)
            higher[higher == lowest[cell]] = np.inf
        low = np.flatnonzero(np.isinf(higher))
        # Ties go by position, so the order of the file does not matter.
        low = low[np.lexsort([*points[low].T, cell[low]])]
        ranks = np.arange(len(low)) - np.searchsorted(cell[low], cell[low])
        kept, ranks = low[ranks < _LOWEST_KEPT], ranks[ranks < _LOWEST_KEPT]
        return points[kept], np.where(ranks == 0, cell_counts[cell[kept]], 0)


class Terrain:
    """The ground's height at the corners of each square that holds points."""

    def __init__(self, keys: np.ndarray, lows: np.ndarray) -> None:
        self._squares = np.unique(_keys(_cells(keys) // _NODE))
        corners = self._squares[:, None] + [0, 1, _PITCH, _PITCH + 1]
        nodes, node_of_corner = np.unique(corners.ravel(), return_inverse=True)
        batches = np.split(_cells(nodes) * _NODE, range(_BATCH, len(nodes), _BATCH))
        heights = np.concatenate([_ground_at(batch, keys, lows) for batch in batches])
        self._corners = heights[node_of_corner].reshape(-1, 4)

    def height(self, xy: np.ndarray) -> np.ndarray:
        squares = np.floor(xy / CELL) // _NODE
        u, v = (xy / SQUARE - squares).T
        # A square of nothing but noise has no estimate, and borrows another's.
        rows = np.minimum(np.searchsorted(self._squares, _keys(squares)), len(self._squares) - 1)
        a, b, c, d = self._corners.take(rows, 0).T
        return (a + (b - a) * v) * (1 - u) + (c + (d - c) * v) * u

    def relief(self) -> float:
        return float(np.ptp(np.percentile(self._corners, [5, 95])))


def _ground_at(nodes: np.ndarray, keys: np.ndarray, lows: np.ndarray) -> np.ndarray:
    """At these corners of cells: the level of the nearest low points that can be ground."""
    steps = np.arange(-_RADIUS, _RADIUS)
    wanted = _keys(nodes)[:, None, None] + steps[:, None] * _PITCH + steps
    rows = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    x, y = (lows[rows, axis] - nodes[:, axis, None, None] * CELL for axis in (0, 1))
    z = np.where(keys[rows] == wanted, lows[rows, 2], np.nan)
    for _ in range(3):  # Take out the trend. Low points lie anywhere in their cells, so it repeats.
        z = z - _typical(np.diff(z, axis=1)) / CELL * x - _typical(np.diff(z, axis=2)) / CELL * y
    z, distance = z.reshape(len(nodes), -1), np.hypot(x, y).reshape(len(nodes), -1)
    outliers = np.isfinite(z).sum(1, keepdims=True) // 50
    ceiling = np.take_along_axis(np.sort(z + _RISE * distance), outliers, 1) + _ROUGHNESS
    order = np.argsort(z)
    weights = np.take_along_axis((z <= ceiling) / (distance**2 + CELL**2) ** 2, order, 1).cumsum(1)
    median = (weights < weights[:, -1:] / 2).sum(1, keepdims=True)
    return np.take_along_axis(z, np.take_along_axis(order, median, 1), 1)[:, 0]


def _typical(steps: np.ndarray) -> np.ndarray:
    """For each node, the mean of the middle fifth of its steps, which leaves walls out; or 0."""
    steps = np.sort(steps.reshape(len(steps), -1))
    count, ranks = np.isfinite(steps).sum(1, keepdims=True), np.arange(steps.shape[1])
    is_middle = (abs(2 * ranks + 1 - count) <= count / 5 + 1) & (count >= _RADIUS)
    return (steps.sum(1, where=is_middle) / np.maximum(is_middle.sum(1), 1))[:, None, None]
