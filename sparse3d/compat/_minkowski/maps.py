"""Maps between a manager's lists, and the reductions over them."""

import operator

import torch

from sparse3d_shared._core.checks import INT32_MAX, MAX_AXES, MAX_TAPS
from sparse3d_shared._core.plan_ops import PlanArray, PlanOps
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import (
    ListedTable,
    NeighbourMap,
    NeighbourTable,
    search_sorted,
)
from sparse3d_shared._geometry.row_maps import RowMap, offsets
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._ops.corners import Corners

from ..._arrays.framework import TORCH
from ..._autograd.row_reduce import reduce_rows
from ..._backends import backend_for
from .kernels import Window, geometry_of
from .site_lists import PointList, SiteList, floored, with_whole_batches


def _sides(
    inputs: SiteList, outputs: SiteList, window: Window, transposed: bool
) -> tuple[SiteSet, SiteSet, KernelGeometry]:
    """The sites that the window reads, whose tensor stride spaces its taps, and their readers."""
    read, readers = (outputs, inputs) if transposed else (inputs, outputs)
    if read is not readers and any(map(operator.mod, readers.unit, read.unit)):
        read = read.in_finest_units
    return read.sites, readers.sites, geometry_of(window, read.stride, read.unit, readers.unit)


def neighbours(
    inputs: SiteList, outputs: SiteList, window: Window, transposed: bool, like: torch.Tensor
) -> NeighbourMap:
    """A layer's map, searched by the backend of `like`."""
    window.check_taps()
    read, readers, geometry = _sides(inputs, outputs, window, transposed)
    search = backend_for(like).search if len(window.size) <= MAX_AXES else search_sorted
    forward = read.map_onto(readers, geometry, False, search)
    return forward.reversed() if transposed else forward


def from_cells(fine: SiteList | PointList, coarse: SiteList) -> RowMap:
    """The map that gives each fine row the coarse one whose cell holds it, if there is one."""

    def build() -> RowMap:
        rows = coarse.rows_at(floored(fine.place, fine.cells(), coarse.stride))
        found = rows >= 0
        if bool(found.all()):
            return RowMap.picking(fine.ops, rows, len(coarse))
        return RowMap(fine.ops, offsets(fine.ops, found), rows[found], len(coarse))

    # Sets with equal coordinates may share a cache even if their units differ, so the key has them.
    key = "from cells", getattr(fine, "unit", None), coarse.unit, coarse.stride
    return fine.sites.cache_with(coarse.sites).get_or_build(key, build)


def pooling_rows(
    inputs: SiteList, outputs: SiteList, window: Window, transposed: bool, like: torch.Tensor
) -> RowMap:
    if window.is_whole_cell:
        if transposed:
            return from_cells(outputs, inputs)
        return from_cells(inputs, outputs).transposed()
    if window.taps <= MAX_TAPS or window.is_cross:
        table = neighbours(inputs, outputs, window, transposed, like).table
    else:
        table = _wide_table(*_sides(inputs, outputs, window, transposed))
    rows = RowMap.of_table(table)
    return rows.transposed() if transposed else rows


def _wide_table(read: SiteSet, readers: SiteSet, geometry: KernelGeometry) -> NeighbourTable:
    """Pooling has no weights, so its cost depends on how far windows overlap, not on their taps."""
    if geometry.most_readers > MAX_TAPS or geometry.taps > INT32_MAX:
        raise ValueError(
            f"A pooling window of {geometry.taps} taps puts a site in up to "
            f"{geometry.most_readers} windows; the limits are 2^31 taps and {MAX_TAPS} windows. "
            "Use a smaller kernel_size or a larger stride."
        )
    return read.cache_with(readers).get_or_build(
        ("listed", geometry), lambda: ListedTable(read.index, readers.index, geometry)
    )


def merging_rows(ops: PlanOps, site_of_row: PlanArray, site_count: int) -> RowMap:
    return RowMap.picking(ops, site_of_row, site_count).transposed()


def first_sources(rows: RowMap) -> RowMap:
    """The map with only the first source of each target."""
    has_one = rows.counts() > 0
    firsts = rows.sources[rows.starts[:-1][has_one]]
    return RowMap(rows.ops, offsets(rows.ops, has_one), firsts, rows.source_count)


def interpolation_rows(sites: SiteList, queries: torch.Tensor) -> RowMap:
    """The map that reads values, held at the sites themselves, linearly at each (batch, *axes)."""
    ops, width = sites.ops, 1 + len(sites.stride)
    TORCH.check_array("The query coordinates", queries)
    if queries.ndim != 2 or queries.shape[1] != width:
        raise ValueError(
            f"The query coordinates must have shape (N, {width}), got {tuple(queries.shape)}."
        )
    if 0 in sites.stride:
        raise ValueError("Interpolation needs a positive tensor stride, got 0.")
    if sites.unit != sites.stride:  # Only multiples of the stride can be corners.
        kept = sites.aligned_rows(sites.stride)
        aligned = SiteList.of(sites.place, sites.cells()[kept], sites.stride)
        rows = interpolation_rows(aligned, queries)
        return RowMap(ops, rows.starts, kept[rows.sources], len(sites), rows.weights)
    values = ops.astype(sites.place.plan(with_whole_batches(TORCH.widened(queries))), "float64")
    if not bool(ops.xp.isfinite(values).all()):
        raise ValueError("The query coordinates must be finite, but hold a NaN or an infinity.")
    scaled = values / sites.place.row(1, sites.stride)
    # `Corners` holds a voxel's value at its centre.
    positions = scaled[:, list(range(width - 1, 0, -1))] + 0.5
    samples = ops.astype(values[:, 0], "int64")
    return Corners(sites.sites.index, samples, positions, True, False).row_map()


def row_pairs(sites: SiteList, rows: RowMap) -> torch.Tensor:
    """A map's targets above its sources, on the device of `sites`."""
    return torch.stack([sites.place.tensor(each).long() for each in (rows.targets(), rows.sources)])


def weighted_pairs(sites: SiteList, rows: RowMap, dtype: torch.dtype) -> list[torch.Tensor]:
    """A map's sources, targets and weights."""
    weights = sites.ops.astype(rows.weights, "float64" if dtype == torch.float64 else "float32")
    return [*row_pairs(sites, rows).flip(0).int(), sites.place.tensor(sites.ops.copy(weights))]


def reduce(op: str, rows: RowMap, feats: torch.Tensor) -> torch.Tensor:
    """The "sum", "avg" or "max" over a map. A target with no sources gets 0."""
    check_rows(feats, rows.source_count)
    if op == "avg" or rows.weights is not None:
        TORCH.check_floating("Averaging", feats)
    if op == "avg":
        return reduce_rows("sum", rows.averaged(), feats)
    return reduce_rows(op, rows, feats)


def check_rows(feats: torch.Tensor, count: int) -> None:
    if len(feats) != count:
        raise ValueError(
            f"The features have {len(feats)} rows, but their coordinates have {count}. Features "
            "are attached to coordinates, or to a key, by position."
        )
