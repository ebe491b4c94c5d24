"""A neighbour table's entries as a list, for kernels with far more taps than neighbours."""

import itertools
from typing import NamedTuple

from .._core.plan_ops import PlanArray, PlanOps
from .kernel_geometry import KernelGeometry
from .keys import SiteIndex


class Pairs(NamedTuple):
    """The entries that exist, ordered by target and then by tap."""

    targets: PlanArray
    taps: PlanArray
    sources: PlanArray

    @classmethod
    def at(cls, ops: PlanOps, slots: PlanArray, taps: int, sources: PlanArray) -> "Pairs":
        """From each entry's place in the flattened table."""
        columns = slots // taps, slots % taps, sources
        return cls(*(ops.astype(column, "int32") for column in columns))


def search_pairs(sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry) -> Pairs:
    """Look from each source for the few windows that can hold it."""
    ops, queries = sources.ops, sources.ops.copy(sources.ops.astype(sources.coords, "int64"))
    axes = [geometry.readers(axis, queries[:, axis + 1]) for axis in range(3)]
    slots, rows = [], []
    for x, y, z in itertools.product(*axes):
        queries[:, 1], queries[:, 2], queries[:, 3] = x.cells, y.cells, z.cells
        found = targets.lookup(queries)
        rows.append(ops.nonzero((found >= 0) & x.exists & y.exists & z.exists))
        taps = (x.taps * geometry.kernel[1] + y.taps) * geometry.kernel[2] + z.taps
        slots.append((found * geometry.taps + taps)[rows[-1]])
    ascending, order = ops.sort(ops.xp.concatenate(slots), len(targets.keys) * geometry.taps)
    return Pairs.at(ops, ascending, geometry.taps, ops.xp.concatenate(rows)[order])
