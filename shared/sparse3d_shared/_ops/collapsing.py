"""Removing a spatial axis, by reducing over it or folding it into the channels."""

from typing import Any

from .._backends.row_reduce import ReduceRows, summable
from .._core.checks import MAX_AXES, check_choice, check_row_count, checked_int
from .._core.framework import Array
from .._core.listening import report_collapse
from .._core.tracing import untraced
from .._geometry.families import derived_cache
from .._geometry.keys import SiteIndex
from .._geometry.merges import Merge
from .._geometry.row_maps import RowMap
from .._geometry.sites import SiteSet
from .._tensors.sparse import Self, SparseBase

REDUCTIONS = ("max", "mean", "sum", "concat")


def checked_settings(
    axis: Any, reduce: str, size: Any, axes: int = MAX_AXES
) -> tuple[int, int | None]:
    """The axis and the size."""
    check_choice("reduce", reduce, REDUCTIONS)
    if size is not None and reduce != "concat":
        raise ValueError(f"size goes only with reduce='concat', got {size!r} with {reduce!r}.")
    axis = checked_int("axis, which does not count the batch column,", axis, -axes, axes - 1)
    return axis, None if size is None else checked_int("size", size)


@untraced
def collapse(x: Self, reduce_rows: ReduceRows, axis: int, reduce: str, size: int | None) -> Self:
    framework, sites = x._framework, x._sites
    if sites.axes == 1:
        raise ValueError(
            "Collapsing needs a tensor of two or more axes, got a 1D one. To reduce each sample, "
            "use a global pooling layer."
        )
    axis, size = checked_settings(axis, reduce, size, sites.axes)
    axis %= sites.axes
    flat, columns = _flattened(sites, axis)
    report_collapse(x, flat, axis)
    if reduce == "concat":
        feats = _folded(x, reduce_rows, columns, axis, _checked_size(sites, axis, size))
    elif reduce == "mean":
        framework.check_floating("A mean", x.feats)
        feats = reduce_rows("sum", columns.averaged(), x.feats)
    else:
        values = summable(framework, x.feats) if reduce == "sum" else x.feats
        feats = reduce_rows(reduce, columns, values)
    return x._on(feats, flat, _without(x._scale, axis))


def _without(values: tuple[Any, ...], axis: int) -> tuple[Any, ...]:
    return values[:axis] + values[axis + 1 :]


def _flattened(sites: SiteSet, axis: int) -> tuple[SiteSet, RowMap]:
    """The sites that remain, and the rows that fall on each."""
    ops, coords = sites.ops, sites.index.coords  # The index refuses duplicates.

    def build() -> tuple[SiteIndex, RowMap]:
        kept = ops.xp.concatenate([coords[:, : axis + 1], coords[:, axis + 2 :]], 1)
        merge = Merge(ops, ops.copy(kept), sites.batch_size)
        return merge.sites.index, merge.rows

    index, columns = sites.cache.get_or_build(("collapse", axis), build)
    cache = derived_cache(sites.cache, sites.cache, ("collapsed sites", axis), lambda: index)
    return sites.derived(cache, sites.extent and _without(sites.extent, axis)), columns


def _checked_size(sites: SiteSet, axis: int, size: int | None) -> int:
    if size is None:
        if sites.extent is None:
            raise ValueError(
                "reduce='concat' needs the number of cells along the axis, or the channels would "
                "vary with the sites. Pass size=, or build the tensor with spatial_shape=."
            )
        return sites.extent[axis]
    low, high = (bound[axis + 1] for bound in sites.bounds())
    if low < 0 or high >= size:
        raise ValueError(
            f"size {size} holds the cells 0 to {size - 1} of axis {axis}, but the sites run from "
            f"{low} to {high}. Enlarge it, shift the coords, or drop those sites with sparse_prune."
        )
    return size


def _folded(x: SparseBase, reduce_rows: ReduceRows, columns: RowMap, axis: int, size: int) -> Array:
    if x.feats.ndim != 2:
        raise ValueError(f"feats must have shape (N, C), got {tuple(x.feats.shape)}. Reshape x.")
    ops, coords = columns.ops, x._sites.coords
    count, channels = columns.target_count, x.feats.shape[1]
    check_row_count("The array of all cells", count * size)

    def build() -> RowMap:
        places = ops.astype(columns.transposed().sources, "int64") * size + coords[:, axis + 1]
        return RowMap.picking(ops, places, count * size)

    cells = columns.cache.get_or_build(("cells", size), build).transposed()
    feats = reduce_rows("sum", cells, x.feats).reshape((count, size, channels))
    return feats.swapaxes(1, 2).reshape((count, channels * size))
