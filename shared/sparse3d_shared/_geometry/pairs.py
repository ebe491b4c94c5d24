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
    """Look from each source for the few windows of a box kernel that can hold it."""
    ops, queries = sources.ops, sources.ops.copy(sources.ops.astype(sources.coords, "int64"))
    axes = [geometry.readers(axis, queries[:, axis + 1]) for axis in range(len(geometry.kernel))]
    slots, rows = [], []
    for readers in itertools.product(*axes):
        taps, exists = 0, True
        for axis, reader in enumerate(readers):
            queries[:, axis + 1] = reader.cells
            taps, exists = taps * geometry.kernel[axis] + reader.taps, exists & reader.exists
        found = targets.lookup(queries)
        rows.append(ops.nonzero((found >= 0) & exists))
        slots.append((found * geometry.taps + taps)[rows[-1]])
    ascending, order = ops.sort(ops.xp.concatenate(slots), len(targets.keys) * geometry.taps)
    return Pairs.at(ops, ascending, geometry.taps, ops.xp.concatenate(rows)[order])
