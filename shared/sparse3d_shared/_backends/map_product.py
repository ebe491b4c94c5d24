"""A backend's two products over a map, in either direction.

Under a large kernel and stride, a table of rows by taps may be nearly empty. The kernel then runs
as bundles of taps, each with a row for every pair that exists.
"""

from typing import Any, NamedTuple

from .._core.framework import Array, Framework, cached_array
from .._core.plan_ops import PlanArray
from .._geometry.neighbours import MOST_WHOLE_TAPS, ListedTable, NeighbourMap, NeighbourTable
from .._geometry.row_maps import RowMap
from .choice import Backend
from .row_reduce import reduction_kernel

_BUNDLE_TAPS = 16


class _Bundle(NamedTuple):
    taps: slice
    table: NeighbourTable  # One entry in each row.
    rows: PlanArray  # The row of the map's result that each belongs to.


def multiply_over(
    framework: Framework,
    backend: Backend,
    feats: Array,
    weight: Array,
    bias: Array | None,
    neighbours: NeighbourMap,
) -> Array:
    if not is_bundled(neighbours, weight):
        return backend.gather_multiply(feats, weight, bias, *neighbours.gathering())
    table, bundles = neighbours.table, _bundles(neighbours)

    def products(feats: Array, weight: Array, bias: Array | None) -> Array:
        parts = [
            backend.gather_multiply(feats, weight[:, :, each.taps], bias, each.table, False)
            for each in bundles
        ]
        return framework.xp.concatenate(parts)

    if neighbours.backwards and table.most_readers == 1:  # Nothing to add up.
        places = cached_array(framework, table, "places", feats, lambda: _places(table, bundles))
        return framework.take(products(feats, weight, bias), places)
    sums = table.cache.get_or_build(("sums", neighbours.backwards), lambda: _sums(neighbours))
    terms = products(framework.widened(feats), framework.widened(weight), None)
    out = reduction_kernel(framework, backend)("sum", sums, terms)
    return framework.astype(out if bias is None else out + framework.widened(bias), feats.dtype)


def weight_gradient_over(
    framework: Framework,
    backend: Backend,
    target_feats: Array,
    source_feats: Array,
    table: NeighbourTable,
    groups: int,
    order: tuple[int, ...] | None = None,
) -> Array:
    """`order` lists the result's axes as they had best lie in memory, from the slowest."""
    if not isinstance(table, ListedTable):
        if order and backend.name == "cpu":  # On a GPU, copying into that order costs little.
            cpu: Any = backend
            return cpu.weight_gradient(target_feats, source_feats, table, groups, order)
        return backend.weight_gradient(target_feats, source_feats, table, groups)
    widths = target_feats.shape[1] // groups, source_feats.shape[1] // groups
    parts, done = [], 0

    def zeros_until(tap: int) -> Array:
        return framework.zeros((groups, widths[0], tap - done, widths[1]), source_feats)

    for taps, bundle, rows in _bundles(NeighbourMap(table))[1:]:
        targets = framework.take(target_feats, framework.from_plan(rows, target_feats))
        parts += [zeros_until(taps.start)] if taps.start > done else []
        parts.append(backend.weight_gradient(targets, source_feats, bundle, groups))
        done = taps.stop
    return framework.xp.concatenate([*parts, zeros_until(table.taps)], axis=2)


def prepare(neighbours: NeighbourMap) -> int:
    """Build the table that `multiply_over` will read, if it is one. Returns the result's rows."""
    if not is_bundled(neighbours):
        neighbours.gathering()
    return neighbours.result_count


def is_bundled(neighbours: NeighbourMap, weight: Array | None = None) -> bool:
    """Whether a product runs in bundles: with this weight, or else with a narrow one."""
    table = neighbours.table
    if table.taps <= MOST_WHOLE_TAPS:
        return False
    if isinstance(table, ListedTable):
        return True
    if not neighbours.backwards or table.symmetric:
        return False
    channels = 1 if weight is None else weight.shape[0] * weight.shape[1]
    pairs = min(table.source_count * table.most_readers, table.target_count * table.taps)
    # Each pair takes a row of a bundle, and a row of products before and after they are joined.
    is_smaller = pairs * (_BUNDLE_TAPS + 2 * channels) < table.source_count * table.taps
    return is_smaller or table.most_readers == 1


def _bundles(neighbours: NeighbourMap) -> list[_Bundle]:
    """Those with a pair, after one whose only row has no entry, and so gets the bias alone."""
    table, backwards = neighbours.table, neighbours.backwards
    ops, count = table.ops, neighbours.reversed().result_count

    def build() -> list[_Bundle]:
        targets, taps, sources = table.pairs()
        read, written = (targets, sources) if backwards else (sources, targets)
        firsts = range(0, table.taps, _BUNDLE_TAPS)
        numbers, order = ops.sort(ops.astype(taps // _BUNDLE_TAPS, "int64"), len(firsts))
        blank = NeighbourTable(ops, ops.full((1, 1), -1, "int32"), count)
        bundles, done = [_Bundle(slice(1), blank, written[:0])], 0
        for first, size in zip(firsts, ops.bincount(numbers, len(firsts)).tolist(), strict=True):
            chosen, done = order[done : done + size], done + size
            if size:
                width = min(_BUNDLE_TAPS, table.taps - first)
                entries = ops.full((size, width), -1, "int32")
                entries[ops.arange(size), taps[chosen] - first] = read[chosen]
                bundle = NeighbourTable(ops, entries, count)
                bundles.append(_Bundle(slice(first, first + width), bundle, written[chosen]))
        return bundles

    return table.cache.get_or_build(("bundles", backwards), build)


def _places(table: NeighbourTable, bundles: list[_Bundle]) -> PlanArray:
    """Each source's only row in the joined products."""
    ops, rows = table.ops, table.ops.xp.concatenate([each.rows for each in bundles])
    places = ops.full((table.source_count,), 0)
    places[rows] = ops.arange(len(rows)) + 1
    return places


def _sums(neighbours: NeighbourMap) -> RowMap:
    """Each result's rows in the joined products."""
    ops = neighbours.table.ops
    rows = ops.xp.concatenate([each.rows for each in _bundles(neighbours)])
    terms = RowMap.picking(ops, rows, neighbours.result_count).transposed()
    return RowMap(ops, terms.starts, terms.sources + 1, len(rows) + 1)
