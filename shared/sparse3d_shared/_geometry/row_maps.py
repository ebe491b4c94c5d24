"""The source rows to reduce into each target row: the plan of every layer without weights."""

import weakref
from collections.abc import Callable

from .._core.cache import Cache
from .._core.plan_ops import PlanArray, PlanOps
from .neighbours import ListedTable, NeighbourTable


class RowMap:
    """Target t reduces rows `sources[starts[t] : starts[t + 1]]`, times any float64 `weights`.

    The gradient of a sum is the sum over the transposed map, so no pass needs an atomic add.
    """

    def __init__(
        self,
        ops: PlanOps,
        starts: PlanArray,
        sources: PlanArray,
        source_count: int,
        weights: PlanArray | None = None,
    ) -> None:
        self.ops = ops
        self.starts, self.sources, self.weights = starts, ops.astype(sources, "int32"), weights
        self.target_count, self.source_count = len(starts) - 1, source_count
        self.is_picking = False  # Known to have one unweighted source for each target.
        self.cache = Cache()  # Nothing in it may refer to this map.
        self._transpose_of: Callable[[], RowMap | None] = lambda: None

    @classmethod
    def picking(cls, ops: PlanOps, sources: PlanArray, source_count: int) -> "RowMap":
        """One source for each target."""
        owned = ops.copy(ops.astype(sources, "int32"))
        rows = cls(ops, ops.arange(len(sources) + 1), owned, source_count)
        rows.is_picking = True
        return rows

    @classmethod
    def of_table(cls, table: NeighbourTable) -> "RowMap":
        def build() -> RowMap:
            if isinstance(table, ListedTable):
                targets, _, sources = table.pairs()
                counts = table.ops.bincount(targets, table.target_count)
            else:
                present = table.entries >= 0
                counts, sources = present.sum(1), table.entries[present]
            return cls(table.ops, offsets(table.ops, counts), sources, table.source_count)

        return table.cache.get_or_build("row map", build)

    def counts(self) -> PlanArray:
        return self.starts[1:] - self.starts[:-1]

    def targets(self) -> PlanArray:
        """The target of each entry."""
        ops, entries = self.ops, len(self.sources)
        return ops.xp.cumsum(ops.bincount(self.starts[1:], entries + 1), 0)[:entries]

    def averaged(self) -> "RowMap":
        """The map whose sum is this one's mean."""

        def build() -> RowMap:
            weights = 1 / self.ops.astype(self.counts()[self.targets()], "float64")
            return RowMap(self.ops, self.starts, self.sources, self.source_count, weights)

        return self.cache.get_or_build("averaged", build)

    def exceeds(self, count: int) -> bool:
        """Whether some target has more sources than this."""
        if self.is_picking or len(self.sources) <= count:
            return False
        return self.cache.get_or_build("longest", lambda: int(self.counts().max())) > count

    def in_runs(self, length: int) -> tuple["RowMap", "RowMap"]:
        """A map to runs of at most `length` of a target's entries, and one from those runs."""

        def build() -> tuple[RowMap, RowMap]:
            ops = self.ops
            firsts = offsets(ops, (self.counts() + (length - 1)) // length)
            runs = ops.arange(int(firsts[-1]))
            gathering = RowMap(ops, firsts, runs, len(runs))
            owners = gathering.targets()
            starts = ops.full((len(runs) + 1,), len(self.sources))
            starts[:-1] = self.starts[owners] + (runs - firsts[owners]) * length
            return RowMap(ops, starts, self.sources, self.source_count, self.weights), gathering

        return self.cache.get_or_build(("runs", length), build)

    def transposed(self) -> "RowMap":
        return self._transpose_of() or self.cache.get_or_build("transposed", self._transpose)

    def _transpose(self) -> "RowMap":
        ops, sources = self.ops, self.ops.astype(self.sources, "int64")
        order = ops.sort(sources, self.source_count)[1]
        starts = offsets(ops, ops.bincount(sources, self.source_count))
        weights = None if self.weights is None else self.weights[order]
        transposed = RowMap(ops, starts, self.targets()[order], self.target_count, weights)
        transposed._transpose_of = weakref.ref(self)
        return transposed


def offsets(ops: PlanOps, counts: PlanArray) -> PlanArray:
    starts = ops.full((len(counts) + 1,), 0)
    starts[1:] = ops.xp.cumsum(counts, 0)
    return starts
