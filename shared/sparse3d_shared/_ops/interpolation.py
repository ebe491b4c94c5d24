"""Reading voxel features at real positions. Voxel i spans [i, i + 1), with its centre halfway."""

from collections.abc import Sequence
from typing import Any

from .._backends.row_reduce import ReduceRows
from .._core.checks import check_choice, checked_triple
from .._core.framework import Array
from .._core.plan_ops import PlanArray
from .._core.tracing import untraced
from .._geometry.keys import SiteIndex
from .._geometry.row_maps import RowMap, offsets
from .._geometry.sites import check_batch_indices
from .._tensors.sparse import SparseBase
from .voxelize import batch_column, voxel_positions

MODES = ("trilinear", "nearest")

# Positions beyond this are as far from every int32 site as any, and still fit an integer.
_FAR = 2.0**32
_LEAST_WEIGHT_SUM = 1e-12


@untraced
def devoxelize(
    x: SparseBase,
    reduce_rows: ReduceRows,
    points: Any,
    voxel_size: Any,
    origin: Any,
    batch: Any,
    mode: str,
) -> Array:
    framework, sites = x._framework, x._sites
    ops = sites.ops
    positions = ops.adopt(voxel_positions(framework, points, voxel_size, origin))
    if batch is not None:
        samples = ops.adopt(batch_column(framework, batch, len(positions)))
        if len(samples):
            check_batch_indices(int(samples.min()), int(samples.max()), len(x))
    elif len(x) > 1:
        raise ValueError(f"x has {len(x)} samples, so batch must give each point's; got None.")
    else:
        samples = ops.full((len(positions),), 0)
    return _sample(reduce_rows, x, samples, positions, mode, None)


@untraced
def grid_sample(
    x: SparseBase, reduce_rows: ReduceRows, shape: Sequence[int], grid: Array, mode: str
) -> Array:
    framework, ops = x._framework, x._sites.ops
    framework.check_array("grid", grid)
    framework.check_same_device("grid", grid, "feats", x.feats)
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
    extent = checked_triple("shape", tuple(shape[-3:]), 0, 2**31)
    batch_size, length = grid.shape[:2]
    points = grid.reshape((batch_size * length, 3))
    positions = ops.adopt(voxel_positions(framework, points, 1.0, 0.0, "grid"))
    if mode == "nearest":
        positions = ops.xp.trunc(positions)
    samples = ops.arange(len(positions)) // max(length, 1)
    feats = _sample(reduce_rows, x, samples, positions, mode, extent)
    return feats.reshape((batch_size, length, x.feats.shape[1]))


def _sample(
    reduce_rows: ReduceRows,
    x: SparseBase,
    samples: PlanArray,
    positions: PlanArray,
    mode: str,
    extent: Sequence[int] | None,
) -> Array:
    check_choice("mode", mode, MODES)
    if mode == "trilinear":
        x._framework.check_floating("Trilinear interpolation", x.feats)
    index = x._sites.index
    ops, step = index.ops, index.ops.chunk_rows
    chunks = [
        _corners(
            index, samples[start : start + step], positions[start : start + step], mode, extent
        )
        for start in range(0, max(len(positions), 1), step)
    ]
    counts, sources, weights = (ops.xp.concatenate(part) for part in zip(*chunks, strict=True))
    weights = weights if mode == "trilinear" else None
    return reduce_rows(
        "sum", RowMap(ops, offsets(ops, counts), sources, len(index.keys), weights), x.feats
    )


def _corners(
    index: SiteIndex,
    samples: PlanArray,
    positions: PlanArray,
    mode: str,
    extent: Sequence[int] | None,
) -> tuple[PlanArray, PlanArray, PlanArray]:
    """How many voxels each point reads, and then their rows and weights, point by point."""
    ops, box, xp, count = index.ops, index.box, index.ops.xp, len(positions)
    side = 2 if mode == "trilinear" else 1
    positions = xp.clip(positions, -_FAR, _FAR) - (side - 1) / 2
    lows = xp.floor(positions)
    # Each step of the loop doubles the corners, with a row for each corner and z fastest.
    keys = ops.astype(samples, "int64")[None, :] * box.pitches[0]
    weights = ops.astype(box.holds(0, samples), "float64")[None, :]
    for column in (1, 2, 3):
        cells = ops.astype(lows[:, column - 1], "int64") + ops.arange(side)[:, None]
        inside = box.holds(column, cells)
        if extent is not None:
            inside &= (cells >= 0) & (cells < extent[column - 1])
        fraction = positions[:, column - 1] - lows[:, column - 1]
        shares = xp.stack([1 - fraction, fraction]) * inside if side == 2 else inside
        terms = xp.where(inside, cells - box.lows[column], 0) * box.pitches[column]
        keys = (keys[:, None] + terms[None]).reshape((side**column, count))
        weights = (weights[:, None] * shares[None]).reshape((side**column, count))
    # Point by point, a search mostly retraces the one before it, in cache.
    keys, weights = keys.T.reshape(-1), weights.T
    if len(index.keys):
        found, rows = index.match(ops.searchsorted(index.keys, keys), keys)
    else:
        found, rows = ops.full((len(keys),), 0, "bool"), keys
    weights = weights * found.reshape(weights.shape)
    read = weights > 0
    weights = weights / xp.clip(weights.sum(1), _LEAST_WEIGHT_SUM, None)[:, None]
    return read.sum(1), rows.reshape(weights.shape)[read], weights[read]
