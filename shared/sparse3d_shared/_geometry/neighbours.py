"""Neighbour tables, and the plain search that fills them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from .._core.cache import Cache
from .._core.plan_ops import PlanArray, PlanOps
from .kernel_geometry import KernelGeometry
from .keys import SiteIndex
from .pairs import Pairs, search_pairs

# (sources, targets, geometry), both non-empty, to the int32 entries of a NeighbourTable.
Search = Callable[[SiteIndex, SiteIndex, KernelGeometry], PlanArray]

# Estimates: up to 3x3x3, or with more than one slot in 32 filled, a whole table should cost less
# than several launches and a reordering.
MOST_WHOLE_TAPS, _MOST_SLOTS_PER_PAIR = 27, 32


class NeighbourTable:
    """For each target row and tap, a source row or -1. A source appears once per tap at most."""

    def __init__(
        self,
        ops: PlanOps,
        entries: PlanArray,
        source_count: int,
        symmetric: bool = False,
        most_readers: int | None = None,
    ) -> None:
        self.ops = ops
        self.entries = entries
        self.target_count, self.taps = entries.shape
        self.source_count = source_count
        self.symmetric = symmetric  # Its transpose is itself with the taps reversed.
        self.most_readers = most_readers or self.taps  # How often one source can appear.
        self.cache = Cache()  # For what backends derive. Nothing in it may refer to this table.

    @classmethod
    def between(
        cls, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry, search: Search
    ) -> "NeighbourTable":
        ops, source_count, target_count = sources.ops, len(sources.keys), len(targets.keys)
        taps, readers = geometry.taps, geometry.most_readers
        is_thin = 0 < source_count * readers * _MOST_SLOTS_PER_PAIR < target_count * taps
        if is_thin and taps > MOST_WHOLE_TAPS and not geometry.is_cross:
            return ListedTable(sources, targets, geometry)
        if source_count and target_count:
            entries = search(sources, targets, geometry)
        else:
            entries = ops.full((target_count, taps), -1, "int32")
        symmetric = sources is targets and geometry.is_centred
        return cls(ops, entries, source_count, symmetric, readers)

    def pairs(self) -> Pairs:
        flat = self.entries.reshape(-1)
        slots = self.ops.nonzero(flat >= 0)
        return Pairs.at(self.ops, slots, self.taps, flat[slots])

    def transposed(self) -> "NeighbourTable":
        return self.cache.get_or_build("transposed", self._transpose)

    def _transpose(self) -> "NeighbourTable":
        ops = self.ops
        if (entries := ops.fused_transposed(self.entries, self.source_count)) is not None:
            return NeighbourTable(ops, entries, self.target_count)
        # Absent entries index the spare last row, so no mask is needed and no device waits.
        entries = ops.full((self.source_count + 1, self.taps), -1, "int32")
        targets = ops.astype(ops.arange(self.target_count), "int32")[:, None]
        taps = ops.arange(self.taps)[None, :]
        for start in range(0, self.target_count, ops.chunk_rows):
            chunk = slice(start, start + ops.chunk_rows)
            entries[self.entries[chunk], taps] = targets[chunk]
        return NeighbourTable(ops, entries[:-1], self.target_count)


class ListedTable(NeighbourTable):
    """A table that would be nearly empty, so it keeps only its pairs."""

    def __init__(self, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> None:
        self.ops, self.symmetric, self.cache = sources.ops, False, Cache()
        self.target_count, self.source_count = len(targets.keys), len(sources.keys)
        self.taps, self.most_readers = geometry.taps, geometry.most_readers
        self._pairs = search_pairs(sources, targets, geometry)

    def pairs(self) -> Pairs:
        return self._pairs

    @functools.cached_property
    def entries(self) -> PlanArray:
        targets, taps, sources = self._pairs
        entries = self.ops.full((self.target_count, self.taps), -1, "int32")
        entries[targets, taps] = sources
        return entries


@dataclass(frozen=True, eq=False)
class NeighbourMap:
    """A table with a direction: from its sources to its targets, or back."""

    table: NeighbourTable
    backwards: bool = False

    @property
    def result_count(self) -> int:
        return self.table.source_count if self.backwards else self.table.target_count

    def reversed(self) -> "NeighbourMap":
        return NeighbourMap(self.table, not self.backwards)

    def gathering(self) -> tuple[NeighbourTable, bool]:
        """The table with a row per output, and whether its column k stands for tap K - 1 - k."""
        if self.backwards and not self.table.symmetric:
            return self.table.transposed(), False
        return self.table, self.backwards


def search_sorted(sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> PlanArray:
    """The portable neighbour search: binary search over sorted keys."""
    ops = sources.ops
    entries = ops.full((len(targets.keys), geometry.taps), -1, "int32")
    for start in range(0, len(targets.keys), ops.chunk_rows):
        chunk = slice(start, start + ops.chunk_rows)
        # Ascending queries keep the binary searches in cache.
        rows = chunk if targets.order is None else targets.order[chunk]
        entries[rows] = _search_chunk(
            sources, ops.astype(targets.coords[rows], "int64"), geometry
        ).T
    return entries


def _search_chunk(sources: SiteIndex, coords: PlanArray, geometry: KernelGeometry) -> PlanArray:
    ops, box = sources.ops, sources.box
    terms, inside = [], []
    for column, (kernel, stride, padding, dilation) in enumerate(geometry.axes(), start=1):
        cells = coords[:, column] * stride - padding + ops.arange(kernel)[:, None] * dilation
        inside.append(box.holds(column, cells))
        terms.append((cells - box.lows[column]) * box.pitches[column])
    sample_keys, sample_inside = coords[:, 0] * box.pitches[0], box.holds(0, coords[:, 0])

    by_tap = ops.full((geometry.taps, len(coords)), -1, "int32")
    run, line = geometry.run, None
    for tap, (*leading, last) in enumerate(geometry.positions()):
        if leading != line:
            line, line_keys, line_inside = leading, sample_keys, sample_inside
            for axis, k in enumerate(leading):
                line_keys, line_inside = line_keys + terms[axis][k], line_inside & inside[axis][k]
        keys = line_keys + terms[-1][last]
        if tap % run == 0:
            ranks = ops.searchsorted(sources.keys, keys)
        found, rows = sources.match(ranks, keys)
        by_tap[tap] = ops.xp.where(found & line_inside & inside[-1][last], rows, -1)
        ranks = ranks + found
    return by_tap
