"""Operations that choose, join, find or reorder sites."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from .._backends.row_reduce import ReduceRows
from .._core.checks import check_same_axes
from .._core.framework import Array, Framework
from .._core.listening import report_unbounded
from .._core.plan_ops import PlanArray
from .._core.tracing import untraced
from .._geometry.families import derived_cache
from .._geometry.keys import SiteIndex
from .._geometry.merges import Merge
from .._geometry.row_maps import RowMap
from .._geometry.sites import SiteSet, largest_extent
from .._tensors.coordinates import check_coords, int32_coords
from .._tensors.sparse import Self, SparseBase
from .._tensors.storage import store_scale


@untraced
def prune(x: Self, reduce_rows: ReduceRows, mask: Any) -> Self:
    sites = x._sites
    sites.bounds()
    kept = sites.ops.nonzero(row_mask(x, "mask", mask, 1).reshape(-1))
    feats = reduce_rows("sum", RowMap.picking(sites.ops, kept, len(sites)), x.feats)
    return x._on(feats, SiteSet(sites.ops, sites.coords[kept], sites.batch_size, sites.extent))


@untraced
def sort(x: Self, reduce_rows: ReduceRows) -> Self:
    sites = x._sites
    index, order = sites.index, sites.index.order
    if order is None:
        return x._with_feats(x.feats)
    rows = sites.cache.get_or_build("sorting", lambda: RowMap.picking(sites.ops, order, len(sites)))
    cache = derived_cache(
        sites.cache,
        sites.cache,
        "sorted",
        lambda: dataclasses.replace(index, coords=sites.coords[order], order=None),
    )
    return x._on(reduce_rows("sum", rows, x.feats), sites.derived(cache, sites.extent))


@untraced
def lookup(x: SparseBase, coords: Array) -> Array:
    report_unbounded("looks up sites anywhere in a sample")
    framework = x._framework
    check_coords(framework, coords, axes=x._coordinates.axes)
    framework.check_same_device("coords", coords, "x", x.feats)
    sites = x._sites
    queries = sites.ops.adopt(framework.to_plan(int32_coords(framework, coords)))
    return framework.from_plan(sites.index.lookup(queries), x.feats)


def checked_list(kind: type[Self], inputs: Sequence[Self]) -> list[Self]:
    if isinstance(inputs, kind):  # Iterating over it would give its samples.
        raise TypeError("inputs must be a list of tensors, got one tensor. Put it in a list.")
    inputs = list(inputs)
    for x in inputs:
        kind._check_instance("Each input", x)
    return inputs


@untraced
def union(framework: Framework, reduce_rows: ReduceRows, inputs: Sequence[Self]) -> list[Self]:
    sites, placements = _plan_union(inputs)
    return [
        x._on(reduce_rows("sum", rows, x.feats), sites)
        for x, rows in zip(inputs, placements, strict=True)
    ]


def add(x: Self, reduce_rows: ReduceRows, y: Self) -> Self:
    if tuple(x.feats.shape[1:]) != tuple(y.feats.shape[1:]):
        raise ValueError(
            f"x and y must have the same channels, got {tuple(x.feats.shape[1:])} and "
            f"{tuple(y.feats.shape[1:])}. To broadcast, add the results of sparse_union."
        )
    left, right = union(x._framework, reduce_rows, [x, y])
    return left._with_feats(left.feats + right.feats)


def _plan_union(inputs: Sequence[SparseBase]) -> tuple[SiteSet, list[RowMap]]:
    if len(inputs) == 0:
        raise ValueError("inputs must hold at least one tensor, got none.")
    check_same_axes("A union", [x._coordinates.axes for x in inputs])
    for x in inputs[1:]:
        x._framework.check_same_device("An input", x.feats, "the first", inputs[0].feats)
        if len(x) != len(inputs[0]) or x._scale != inputs[0]._scale:
            raise ValueError(
                "A union needs equal batch sizes and scales, got "
                f"{[(len(x), store_scale(x._scale)) for x in inputs]}. Pass shape=(B,) when "
                "building the tensors, and resample them to one scale."
            )
    first, *others = all_sites = [x._sites for x in inputs]
    ops = first.ops

    def build() -> tuple[SiteIndex, list[RowMap]]:
        # Through the index, which refuses duplicates: they would be added together.
        coords = ops.xp.concatenate([sites.index.coords for sites in all_sites])
        merge = Merge(ops, coords, first.batch_size)
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, all_sites))])
        picks = [RowMap.picking(ops, merge.site_of_row[a:b], len(merge.sites)) for a, b in bounds]
        return merge.sites.index, picks

    keeper = first.cache_with(*others)
    index, picks = keeper.get_or_build("union", build)
    cache = derived_cache(first.cache, keeper, "union's sites", lambda: index)
    return first.derived(cache, largest_extent(all_sites)), [pick.transposed() for pick in picks]


def row_mask(x: SparseBase, name: str, mask: Any, width: int) -> PlanArray:
    """A bool (N, width) array, or a tensor of one on the sites of `x`, as a plan array."""
    values = checked_mask(x, name, mask, width)
    if isinstance(mask, SparseBase) and not x._sites.same_sites(mask._sites):
        raise ValueError(
            f"{name} must lie on the sites of x, in their order; got other coords. "
            f"To use its rows anyway, pass {name}.feats."
        )
    return x._sites.ops.adopt(x._framework.to_plan(values))


def checked_mask(x: SparseBase, name: str, mask: Any, width: int) -> Array:
    framework, rows = x._framework, x.feats.shape[0]
    values: Array = mask.feats if isinstance(mask, SparseBase) else mask
    framework.check_array(name, values)
    framework.check_same_device(name, values, "x", x.feats)
    if "bool" not in str(values.dtype):
        raise TypeError(f"{name} must be bool, got {values.dtype}. Compare it with a threshold.")
    if tuple(values.shape) != ((rows,) if values.ndim == width == 1 else (rows, width)):
        raise ValueError(
            f"{name} must have a row for each row of x, shape {(rows, width)}; "
            f"got {tuple(values.shape)}."
        )
    return values
