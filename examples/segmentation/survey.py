"""What one pass over a scan tells, and the model's inputs for any chunk of its points."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from examples.segmentation import las
from examples.segmentation.terrain import SQUARE, LowPoints, Terrain
from examples.segmentation.units import metres_per_unit

# What heights are measured from: the ground below each point, or the lowest of the whole scan.
HEIGHTS = ("terrain", "lowest")
NOISE = [7, 18]  # LAS classes.

_HILLY = 5.0  # Metres between low and high ground.


class Survey:
    """Its memory grows with the scan's area, by about 10 bytes for a square metre."""

    def __init__(
        self, name: str, header: Any, chunks: Iterable[Any], heights: str, unit: str | None = None
    ) -> None:
        self._metres, self._heights = metres_per_unit(name, header, unit), heights
        # It only aligns the ground's squares, so bounds that a writer left unset do no harm.
        self._corner = np.append(np.nan_to_num(header.mins[:2] * self._metres[:2]) % SQUARE, 0)
        lows, noise, count, total = LowPoints(), LowPoints(), 0, np.zeros(3)
        intensities, levels, has_returns = _Tally(), _Tally(), False
        step = max(1, int(1e-3 / abs(header.z_scale)))  # Finer levels would be too many to tally.
        for points in chunks:
            positions, is_noise = self._positions(points), np.isin(points.classification, NOISE)
            count, total = count + len(positions), total + positions.sum(0)
            positions -= self._corner
            lows.add(positions[~is_noise])
            noise.add(positions[is_noise])
            intensities.add(np.asarray(points.intensity))
            levels.add(np.asarray(points.Z) // step * step)
            has_returns |= bool(
                np.max(points.number_of_returns) > 1 and np.max(points.return_number)
            )

        keys, low_points, self.counts = lows.by_cell()
        if len(keys) == 0:
            keys, low_points, self.counts = noise.by_cell()
        self._terrain = Terrain(keys, low_points)
        lowest = (levels.quantile(0.01) * header.z_scale + header.z_offset) * self._metres[2]
        self._origin = np.append(total[:2] / count, lowest)
        # `counts` has the number of points around each of these.
        self.places = (low_points + self._corner - self._origin)[:, :2]
        self._intensity = max(intensities.quantile(0.5), 1)

        present = {"intensity": len(intensities.values) > 1, "return numbers": has_returns}
        if missing := " or ".join(field for field in present if not present[field]):
            las.warn(
                f"{name} has no {missing}, or the same for every point. A model trained on scans "
                "that have them labels such a scan badly."
            )
        if heights == "lowest" and (relief := self._terrain.relief()) > _HILLY:
            las.warn(
                f"The ground in {name} rises by {relief:.0f} m, but the model measures heights "
                "from its lowest point. Try --heights terrain."
            )

    def points(self, points: Any) -> np.ndarray:
        """(P, 3) metres from the scan's centre, and above its ground."""
        positions = self._positions(points)
        if self._heights == "lowest":
            return positions - self._origin
        positions[:, 2] -= self._terrain.height(positions[:, :2] - self._corner[:2])
        positions[:, :2] -= self._origin[:2]
        return positions

    def echoes(self, points: Any) -> np.ndarray:
        """(P, 3): the brightness, and whether the pulse has other echoes, and later ones."""
        returns = np.maximum(points.number_of_returns, 1)
        # Scanners use different intensity scales.
        brightness = np.minimum(np.asarray(points.intensity) / self._intensity, 3) - 1
        return np.column_stack(
            [brightness, returns > 1, np.asarray(points.return_number) < returns]
        )

    def _positions(self, points: Any) -> np.ndarray:
        return np.column_stack([points.x, points.y, points.z]) * self._metres


class _Tally:
    """How often each integer has occurred."""

    def __init__(self) -> None:
        self.values: np.ndarray = np.empty(0, np.int64)
        self._counts: np.ndarray = np.empty(0)

    def add(self, values: np.ndarray) -> None:
        values, counts = np.unique(values, return_counts=True)
        self.values, rows = np.unique(np.append(self.values, values), return_inverse=True)
        self._counts = np.bincount(rows, np.append(self._counts, counts))

    def quantile(self, share: float) -> float:
        """What `np.quantile` would give for all that were added."""
        ends = np.cumsum(self._counts)
        rank = share * (ends[-1] - 1)
        below, above = self.values[np.searchsorted(ends, [np.floor(rank), np.ceil(rank)], "right")]
        return float(below + (above - below) * (rank % 1))
