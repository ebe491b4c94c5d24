"""Reading voxel features at real positions."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from .._backends.row_reduce import ReduceRows
from .._core.checks import check_choice, checked_sizes
from .._core.framework import Array
from .._core.listening import report_unbounded
from .._core.plan_ops import PlanArray
from .._core.tracing import untraced
from .._geometry.row_maps import RowMap
from .._tensors.sparse import SparseBase
from .._tensors.storage import store_scale
from .clouds import Clouds
from .corners import Corners
from .point_grid import PointGrid

MODES = ("trilinear", "linear", "nearest")


@untraced
def devoxelize(
    x: SparseBase,
    reduce_rows: ReduceRows,
    points: Any,
    voxel_size: Any,
    origin: Any,
    batch: Any,
    mode: str,
    follow_scale: bool | None,
    normalize: bool,
    bounds: Any,
) -> Array:
    report_unbounded("reads points anywhere in a sample")
    sites, is_linear = x._sites, _is_linear(x, mode)
    ops, clouds = sites.ops, Clouds.checked(x._framework, points, batch)
    clouds.check_fit("x", sites.axes, len(x))
    scale = x._scale if follow_scale else (Fraction(1),) * clouds.axes
    grid, values = PointGrid.checked(voxel_size, origin, scale, bounds), clouds.values(ops)
    grid.warn_if_origin_is_missed(sites, values, stacklevel=5)
    positions = grid.positions(ops, values)
    corners = Corners(sites.index, clouds.samples(ops), positions, is_linear, normalize)
    rows = corners.row_map()
    if follow_scale is None and scale != x._scale:
        _warn_if_scale_is_missed(corners, rows, replace(grid, scale=x._scale), values)
    return _read(x, reduce_rows, corners, rows, clouds.points, grid.sizes)


@untraced
def grid_sample(
    x: SparseBase,
    reduce_rows: ReduceRows,
    shape: Sequence[int],
    grid: Array,
    mode: str,
    normalize: bool,
) -> Array:
    report_unbounded("reads points anywhere in a sample")
    framework, sites, is_linear = x._framework, x._sites, _is_linear(x, mode)
    framework.check_array("grid", grid)
    framework.check_same_device("grid", grid, "feats", x.feats)
    if sites.axes != 3:
        raise ValueError(
            f"coords must have shape (N, 4), got {tuple(sites.coords.shape)}. "
            "Use devoxelize for any other number of axes."
        )
    if grid.ndim != 3 or grid.shape[2] != 3:
        raise ValueError(f"grid must have shape (B, L, 3), got {tuple(grid.shape)}.")
    if (
        not hasattr(shape, "__len__")
        or tuple(shape[-4:-3]) != tuple(x.feats.shape[1:])
        or x.ndim != 2
    ):
        raise ValueError(
            f"shape must end in (C, X, Y, Z) for (N, C) feats; got {shape!r} for feats of shape "
            f"{tuple(x.feats.shape)}."
        )
    extent = checked_sizes("shape", tuple(shape[-3:]), 3, 0, 2**31)
    ops, (batch_size, length) = sites.ops, grid.shape[:2]
    points = grid.reshape((batch_size * length, 3))
    values = Clouds.checked(framework, points, None).values(ops, "grid")
    positions = ops.copy(values) if is_linear else ops.xp.trunc(values)
    samples = ops.arange(len(positions)) // max(length, 1)
    corners = Corners(sites.index, samples, positions, is_linear, normalize, extent)
    feats = _read(x, reduce_rows, corners, corners.row_map(), points, np.ones(3))
    return feats.reshape((batch_size, length, x.feats.shape[1]))


def _is_linear(x: SparseBase, mode: str) -> bool:
    check_choice("mode", mode, MODES)
    if mode != "nearest":
        x._framework.check_floating("Trilinear interpolation", x.feats)
    return mode != "nearest"


def _warn_if_scale_is_missed(
    corners: Corners, rows: RowMap, scaled: PointGrid, points: PlanArray
) -> None:
    """Larger voxels catch more points by chance, so only a stark difference counts."""
    hits = int((rows.counts() > 0).sum())
    if 4 * hits >= 3 * len(points):
        return
    following = replace(corners, positions=scaled.positions(rows.ops, points)).row_map()
    scaled_hits = int((following.counts() > 0).sum())
    if scaled_hits == len(points) or scaled_hits > 4 * hits:
        warnings.warn(
            f"{len(points) - hits} of {len(points)} points read zeros. x has scale "
            f"({', '.join(store_scale(scaled.scale))}), and voxel_size is taken as the size of its "
            "own voxels. Pass follow_scale=True if it is the size at scale 1, or "
            "follow_scale=False to keep this reading.",
            stacklevel=6,
        )


def _read(
    x: SparseBase,
    reduce_rows: ReduceRows,
    corners: Corners,
    rows: RowMap,
    points: Any,
    sizes: np.ndarray,
) -> Array:
    framework, result = x._framework, reduce_rows("sum", rows, x.feats)
    if not (corners.is_linear and framework.owner(points).may_need_gradient(points)):
        return result
    change = functools.partial(corners.change, framework, sizes)
    return framework.with_derivatives(result, change, points, x.feats)
