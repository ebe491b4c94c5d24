"""The voxels that a position reads, and their weights. Voxel i has its centre at i + 0.5."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .._core.framework import Array, Framework
from .._core.plan_ops import PlanArray
from .._geometry.keys import SiteIndex
from .._geometry.row_maps import RowMap, offsets
from .point_grid import FAR

_LEAST_WEIGHT_SUM = 1e-12


@dataclass(frozen=True, eq=False)
class Corners:
    """A search for the 2^D voxels around each position, or the one that holds it.

    Corners are numbered with the last axis fastest. Nobody may edit the arrays afterwards.
    """

    index: SiteIndex
    samples: PlanArray
    positions: PlanArray  # (P, D) float64, in voxels.
    is_linear: bool
    normalize: bool
    extent: Sequence[int] | None = None  # Voxels outside it count as absent.

    def row_map(self) -> RowMap:
        """The map whose sum reads features at the positions."""
        ops = self.index.ops
        chunks = [chunk._entries() for chunk in self._chunks()]
        counts, sources, weights = (ops.xp.concatenate(part) for part in zip(*chunks, strict=True))
        starts, source_count = offsets(ops, counts), len(self.index.keys)
        return RowMap(ops, starts, sources, source_count, weights if self.is_linear else None)

    def change(self, framework: Framework, sizes: np.ndarray, shift: Array, feats: Array) -> Array:
        """What moving the positions by `shift / sizes` adds to a linear reading, at no shift.

        This is zero, but it is made of the framework's operations, which give its derivatives.
        """
        ops, xp, channels = self.index.ops, framework.xp, tuple(feats.shape[1:])
        chunks = [chunk._search()[:2] for chunk in self._chunks()]
        rows, found = (ops.xp.concatenate(part) for part in zip(*chunks, strict=True))
        weights = self._moving_weights(framework, found, sizes, framework.widest(shift))
        weights = framework.astype(weights - framework.detached(weights), shift.dtype)
        # Widest, since a second derivative adds up a voxel's points one by one.
        table = framework.widest(xp.concatenate([framework.zeros((1, *channels), feats), feats]))
        total: Array = 0
        for corner, ranks in enumerate(ops.xp.where(found, rows + 1, 0).T):
            read = framework.take(table, framework.from_plan(ops.copy(ranks), feats))
            weight = weights[:, corner].reshape((len(found), *(1,) * len(channels)))
            total = total + weight * framework.astype(read, shift.dtype)
        return framework.astype(total, feats.dtype)

    def _moving_weights(
        self, framework: Framework, found: PlanArray, sizes: np.ndarray, shift: Array
    ) -> Array:
        """The (P, 2^D) weights as a function of `shift`, with the corners that they have now."""
        ops, xp, (count, axes) = self.index.ops, framework.xp, self.positions.shape
        precision = "float64" if shift.itemsize == 8 else "float32"

        def constant(values: PlanArray) -> Array:
            return framework.from_plan(ops.astype(values, precision), shift)

        fractions, weights = self._cells_and_fractions()[1], constant(found)
        for axis in range(axes):
            shape = (count, 2**axis, 2, 2 ** (axes - axis - 1))
            step = shift[:, axis] / constant(ops.adopt(sizes[axis : axis + 1]))
            if self.normalize:
                # A share that all present corners have cancels, but its rounding error would not.
                step = step * constant(found.reshape(shape).any(3).any(1).all(1))
            low, high = constant(1 - fractions[:, axis]), constant(fractions[:, axis])
            shares = xp.stack([low - step, high + step], 1).reshape((count, 1, 2, 1))
            weights = (weights.reshape(shape) * shares).reshape(found.shape)
        if not self.normalize:
            return weights
        # With no weight to scale, the reading is about to jump from 0, and gets no derivative.
        total = weights.sum(1)[:, None]
        is_read = total > _LEAST_WEIGHT_SUM
        return xp.where(is_read, weights / xp.where(is_read, total, 1), 0)

    def _chunks(self) -> Iterator["Corners"]:
        step = self.index.ops.chunk_rows
        for start in range(0, max(len(self.positions), 1), step):
            rows = slice(start, start + step)
            yield replace(self, samples=self.samples[rows], positions=self.positions[rows])

    def _entries(self) -> tuple[PlanArray, PlanArray, PlanArray]:
        """How many voxels each position reads, and then their rows and weights, one by one."""
        rows, found, weights = self._search()
        weights = weights * found
        read = weights > 0
        if self.normalize:
            totals = self.index.ops.xp.clip(weights.sum(1), _LEAST_WEIGHT_SUM, None)
            weights = weights / totals[:, None]
        return read.sum(1), rows[read], weights[read]

    def _cells_and_fractions(self) -> tuple[PlanArray, PlanArray]:
        """Each position's first corner, and how far it is from there to the last."""
        ops = self.index.ops
        positions = ops.xp.clip(self.positions, -FAR, FAR) - (0.5 if self.is_linear else 0)
        lows = ops.xp.floor(positions)
        return ops.astype(lows, "int64"), positions - lows

    def _search(self) -> tuple[PlanArray, PlanArray, PlanArray]:
        """For each position and corner: a row, whether that is the corner's, and its weight."""
        index, side = self.index, 2 if self.is_linear else 1
        ops, box, xp, (count, axes) = index.ops, index.box, index.ops.xp, self.positions.shape
        lows, fractions = self._cells_and_fractions()
        # Each step of the loop doubles the corners, with a row for each corner.
        keys, possible = self.samples[None] * box.pitches[0], box.holds(0, self.samples)[None]
        weights = ops.full((1, count), 1, "float64")
        for axis in range(axes):
            column, shape = axis + 1, (side ** (axis + 1), count)
            cells = lows[:, axis] + ops.arange(side)[:, None]
            inside = box.holds(column, cells)
            if self.extent is not None:
                inside &= (cells >= 0) & (cells < self.extent[axis])
            terms = xp.where(inside, cells - box.lows[column], 0) * box.pitches[column]
            keys = (keys[:, None] + terms[None]).reshape(shape)
            possible = (possible[:, None] & inside[None]).reshape(shape)
            if self.is_linear:
                shares = xp.stack([1 - fractions[:, axis], fractions[:, axis]])
                weights = (weights[:, None] * shares[None]).reshape(shape)
        # Point by point, a search mostly retraces the one before it, in cache.
        keys, weights = keys.T.reshape(-1), weights.T
        if len(index.keys):
            found, rows = index.match(ops.searchsorted(index.keys, keys), keys)
        else:
            found, rows = ops.full((len(keys),), 0, "bool"), keys
        return rows.reshape(weights.shape), found.reshape(weights.shape) & possible.T, weights
