"""From points to the voxels that hold them."""

import math
from typing import Any

import numpy as np

from .._core.checks import check_batch_size, check_choice, check_row_count, checked_int, per_axis
from .._core.framework import NUMPY, Array, Framework
from .._core.plan_ops import PlanArray, PlanOps
from .._core.tracing import untraced
from .._geometry.keys import check_int32_range
from .._geometry.merges import Merge
from .._geometry.sites import SiteSet
from .._tensors.coordinates import int32_coords
from .merging import MERGES, check_one_row_each, merge_feats


@untraced
def voxelize_points(
    framework: Framework,
    points: Any,
    feats: Any,
    voxel_size: Any,
    origin: Any,
    batch: Any,
    batch_size: int | None,
    reduce: str,
) -> tuple[Array, SiteSet, Array]:
    """Voxel features, their sites and each point's voxel. Any array may be a NumPy array."""
    check_choice("reduce", reduce, MERGES)
    given = [array for array in (feats, points) if isinstance(array, framework.array_type)]
    like = given[0] if given else framework.xp.zeros((0,))
    ops = framework.plan_ops(like)
    cells = _cells(ops, ops.adopt(voxel_positions(framework, points, voxel_size, origin)))
    coords = ops.full((len(cells), 4), 0, "int32")
    coords[:, 1:] = cells
    if batch_size is not None:
        batch_size = checked_int("batch_size", batch_size, 0)
        check_batch_size(batch_size)
    if batch is not None:
        coords[:, 0] = ops.adopt(batch_column(framework, batch, len(cells)))
    elif batch_size is None:
        batch_size = 1
    merge = Merge(ops, coords, batch_size)

    if feats is None:
        merged = framework.from_plan(np.ones((len(merge.sites), 1), np.float32), like)
    else:
        check_one_row_each(_owner(framework, feats), feats, len(cells), "points")
        if isinstance(feats, np.ndarray) and framework is not NUMPY:
            merged = _merge_from_numpy(framework, merge, feats, reduce, like)
        else:
            merged = merge_feats(framework, merge, feats, reduce)
    return merged, merge.sites, framework.from_plan(merge.site_of_row, like)


def _merge_from_numpy(
    framework: Framework, merge: Merge, feats: np.ndarray, reduce: str, like: Array
) -> Array:
    """As float32, unless that would change the sum or maximum of integers."""
    xp = framework.xp
    if not NUMPY.is_integer(feats) or feats.max(initial=0) >= 2**63:
        return merge_feats(
            framework, merge, framework.from_plan(feats.astype(np.float32), like), reduce
        )
    merged = merge_feats(
        framework, merge, framework.from_plan(feats.astype(np.int64), like), reduce
    )
    rounded = framework.astype(merged, xp.float32)
    is_exact = reduce == "mean" or bool((framework.astype(rounded, xp.int64) == merged).all())
    return rounded if is_exact else merged


def _owner(framework: Framework, array: Any) -> Framework:
    return NUMPY if isinstance(array, np.ndarray) else framework


def voxel_positions(
    framework: Framework, points: Any, voxel_size: Any, origin: Any, name: str = "points"
) -> PlanArray:
    """`(points - origin) / voxel_size` in float64, where the points' device plans."""
    framework = _owner(framework, points)
    framework.check_array("points", points)
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"points must have shape (N, 3), got {tuple(points.shape)}.")
    check_row_count("points", points.shape[0])
    sizes = np.array(per_axis("voxel_size", voxel_size), np.float64)
    corner = np.array(per_axis("origin", origin), np.float64)
    if not (np.isfinite(sizes).all() and (sizes > 0).all()):
        raise ValueError(f"voxel_size must be positive and finite, got {voxel_size!r}.")
    if not np.isfinite(corner).all():
        raise ValueError(f"origin must be finite, got {origin!r}.")
    ops = framework.plan_ops(points)
    positions = ops.astype(framework.to_plan(framework.widened(points)), "float64")
    if len(positions):
        lows, highs = ops.column_bounds(positions)
        if not all(map(math.isfinite, lows + highs)):
            row = int(ops.nonzero(~ops.xp.isfinite(positions).all(1))[0])
            raise ValueError(
                f"{name} must be finite, but row {row} is {positions[row].tolist()}. "
                "Drop such rows first."
            )
    return (positions - ops.adopt(corner)) / ops.adopt(sizes)


def _cells(ops: PlanOps, positions: PlanArray) -> PlanArray:
    cells = ops.xp.floor(positions)
    if len(cells):
        remedy = "Pass an origin near the points, or a larger voxel_size."
        check_int32_range("Voxel coordinates", *ops.column_bounds(cells), remedy)
    return ops.astype(cells, "int32")


def batch_column(framework: Framework, batch: Any, rows: int) -> PlanArray:
    framework = _owner(framework, batch)
    framework.check_array("batch", batch)
    if not framework.is_integer(batch) or tuple(batch.shape) != (rows,):
        raise ValueError(
            f"batch must hold one integer per point, shape ({rows},); "
            f"got {batch.dtype} of shape {tuple(batch.shape)}."
        )
    remedy = "Number the samples from 0."
    return framework.to_plan(int32_coords(framework, batch[:, None], "batch", remedy))[:, 0]
