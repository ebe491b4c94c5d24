"""A backend's product over a map, in either direction.

Going back over windows that never overlap, each row has one entry at most. A table of rows by taps
would be nearly empty, so a large kernel runs as bundles of taps, each over its own rows.
"""

from typing import Any

from .._core.framework import Array, Framework, cached_array
from .._core.plan_ops import PlanArray
from .._geometry.neighbours import NeighbourMap, NeighbourTable
from .choice import Backend

# An estimate: up to 3x3x3, a whole table should cost less than several launches and a reordering.
_MOST_WHOLE_TAPS = 27
_BUNDLE_TAPS = 16


def multiply_over(
    framework: Framework,
    backend: Backend,
    feats: Array,
    weight: Array,
    bias: Array | None,
    neighbours: NeighbourMap,
) -> Array:
    table = neighbours.table
    if not is_bundled(neighbours):
        return backend.gather_multiply(feats, weight, bias, *neighbours.gathering())
    bundles, places = table.cache.get_or_build("bundles", lambda: _bundles(table))
    parts = [
        backend.gather_multiply(feats, weight[:, :, taps], bias, bundle, False)
        for taps, bundle in bundles
    ]
    rows = cached_array(framework, table, "places", feats, lambda: places)
    return framework.take(framework.xp.concatenate(parts), rows)


def prepare(neighbours: NeighbourMap) -> int:
    """Build the table that `multiply_over` will read, if it is one. Returns the result's rows."""
    if is_bundled(neighbours):
        return neighbours.table.source_count
    return neighbours.gathering()[0].target_count


def is_bundled(neighbours: NeighbourMap) -> bool:
    table = neighbours.table
    return neighbours.backwards and table.disjoint and table.taps > _MOST_WHOLE_TAPS


def _bundles(table: NeighbourTable) -> tuple[list[tuple[slice, NeighbourTable]], PlanArray]:
    """Each bundle's taps and transposed table, and each source's row in their joined results."""
    ops, count = table.ops, table.target_count
    # Row 0 has no entry, so it gets the bias alone, for the sources that no window reads.
    bundles: list[Any] = [(slice(1), NeighbourTable(ops, ops.full((1, 1), -1, "int32"), count))]
    places, done = ops.full((table.source_count,), 0), 1
    for first in range(0, table.taps, _BUNDLE_TAPS):
        taps = slice(first, min(first + _BUNDLE_TAPS, table.taps))
        sources, width = table.entries[:, taps].reshape(-1), taps.stop - first
        slots = ops.nonzero(sources >= 0)
        if len(slots):
            rows, entries = ops.arange(len(slots)), ops.full((len(slots), width), -1, "int32")
            entries[rows, slots % width] = ops.astype(slots // width, "int32")
            places[sources[slots]] = rows + done
            bundles.append((taps, NeighbourTable(ops, entries, count)))
            done += len(slots)
    return bundles, places
