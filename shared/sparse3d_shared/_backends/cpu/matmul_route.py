"""Wide layers as gathers and the framework's own matrix products, which may use matrix units.

Float32 multiplies each tap's pairs and sums the results. Those would be rounded in half precision,
which therefore multiplies all taps at once, the absent ones too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._core.framework import Array, Framework
from ..._core.plan_ops import HOST
from ..._geometry.neighbours import NeighbourTable
from ..._geometry.row_maps import RowMap, offsets
from ..tap_batches import tap_pairs

# Gathered values in one block: tall enough products for a matrix unit, within the last cache.
_BLOCK_ELEMENTS = 1 << 22

# The products of left and right matrices, one below the other.
StackProducts = Callable[[Sequence[Array], Sequence[Array]], Array]


class _Block(NamedTuple):
    """Some target rows, with their pairs sorted by tap."""

    rows: slice
    counts: list[int]  # Of each tap.
    sources: RowMap  # Each pair's source.
    sums: RowMap  # Each target's pairs.


class MatmulRoute:
    """Both products for one group. `add_rows` sums features over a row map."""

    def __init__(
        self,
        framework: Framework,
        add_rows: Callable[[RowMap, Array], Array],
        view: Callable[[Array], np.ndarray],
        stack_products: StackProducts,
    ) -> None:
        self._framework, self._add_rows = framework, add_rows
        self._view, self._stack_products = view, stack_products

    def gather_multiply(
        self,
        feats: Array,
        weight: Array,
        bias: Array | None,
        table: NeighbourTable,
        mirrored: bool,
        out: np.ndarray,
    ) -> None:
        xp = self._framework.xp
        taps = [weight[0, :, ~tap if mirrored else tap].T for tap in range(table.taps)]
        if feats.itemsize == 2:
            matrix = xp.concatenate(taps)
            for rows, slots in _slots(table, _block_rows(table.taps, feats.shape[1])):
                left = self._add_rows(slots, feats).reshape(-1, len(matrix))
                out[rows] = self._view(
                    left @ matrix if bias is None else xp.addmm(bias, left, matrix)
                )
            return
        taps = list(xp.stack(taps))
        for block in _blocks(table, max(weight.shape[1], feats.shape[1])):
            gathered = self._framework.split(self._add_rows(block.sources, feats), block.counts)
            sums = self._add_rows(block.sums, self._stack_products(gathered, taps))
            out[block.rows] = self._view(sums if bias is None else sums + bias)

    def weight_gradient(
        self, target_feats: Array, source_feats: Array, table: NeighbourTable
    ) -> Array:
        """In half precision each tap is one product, so that it is rounded once."""
        framework, widths = self._framework, (target_feats.shape[1], source_feats.shape[1])
        step = table.target_count if source_feats.itemsize == 2 else _block_rows(1, max(widths))
        totals = []
        for tap in range(table.taps):
            total = framework.zeros(widths, source_feats)
            for first in range(0, table.target_count, step):
                targets, sources = tap_pairs(table.entries[first : first + step, tap])
                left = self._picked(target_feats, targets + first)
                total = total + left.T @ self._picked(source_feats, sources)
                self._view(total)  # MLX would keep every block until the end.
            totals.append(total)
        return framework.xp.stack(totals, 1)[None]

    def _picked(self, feats: Array, rows: np.ndarray) -> Array:
        return self._add_rows(RowMap.picking(HOST, rows, len(feats)), feats)


def filled_share(table: NeighbourTable) -> float:
    """How many of the table's entries are present."""
    return table.cache.get_or_build("filled share", lambda: float((table.entries >= 0).mean()))


def _block_rows(taps: float, channels: int) -> int:
    """A power of two, so that layers of similar widths share their blocks."""
    return 1 << max(8, int(_BLOCK_ELEMENTS / max(1, taps * channels)).bit_length() - 1)


def _slots(table: NeighbourTable, step: int) -> list[tuple[slice, RowMap]]:
    """Runs of target rows, each with a map that gives a row for each entry: zeros if absent."""

    def slots(rows: slice) -> tuple[slice, RowMap]:
        entries = table.entries[rows].ravel()
        present = entries >= 0
        return rows, RowMap(HOST, offsets(HOST, present), entries[present], table.source_count)

    return table.cache.get_or_build(("slots", step), lambda: list(map(slots, _runs(table, step))))


def _blocks(table: NeighbourTable, channels: int) -> list[_Block]:
    step = _block_rows(table.taps * filled_share(table), channels)

    def block(rows: slice) -> _Block:
        by_tap = table.entries[rows].T
        present = by_tap >= 0
        sources = RowMap.picking(HOST, by_tap[present], table.source_count)
        places = np.cumsum(present).reshape(present.shape) - 1
        sums = RowMap(
            HOST, offsets(HOST, present.sum(0)), places.T[present.T], len(sources.sources)
        )
        return _Block(rows, present.sum(1).tolist(), sources, sums)

    return table.cache.get_or_build(("blocks", step), lambda: list(map(block, _runs(table, step))))


def _runs(table: NeighbourTable, step: int) -> list[slice]:
    return [slice(first, first + step) for first in range(0, table.target_count, step)]
