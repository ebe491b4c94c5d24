"""Moving features between points and voxels, by indices that the model has looked up."""

from typing import Any

import torch

from sparse3d_shared._core.plan_ops import PlanArray
from sparse3d_shared._geometry.row_maps import RowMap, offsets

from ..._arrays.framework import TORCH
from ..._autograd.row_reduce import reduce_rows
from ..._compile.tracing import untraced


def _voxel_rows(index: torch.Tensor, voxel_count: int) -> PlanArray:
    """Checked indices of voxels. A negative one stands for none."""
    TORCH.check_array("The index", index)
    if not TORCH.is_integer(index):
        raise TypeError(f"The index must hold integers, got {index.dtype}.")
    rows = TORCH.plan_ops(index).astype(TORCH.to_plan(index), "int64")
    if index.numel() and (greatest := int(rows.max())) >= voxel_count:
        raise ValueError(f"The index reaches {greatest}, but there are {voxel_count} voxels.")
    return rows


def _check_feats(feats: torch.Tensor, **others: torch.Tensor) -> None:
    TORCH.check_array("feats", feats)
    TORCH.check_floating("Moving features", feats)
    for name, other in others.items():
        TORCH.check_array(name, other)
        TORCH.check_same_device(name, other, "feats", feats)


@untraced
def spcount(coords: torch.Tensor, num: Any) -> torch.Tensor:
    """How many of the indices name each of `num` voxels."""
    ops, rows = TORCH.plan_ops(coords), _voxel_rows(coords, int(num))
    return TORCH.from_plan(ops.astype(ops.bincount(rows[rows >= 0], int(num)), "int32"), coords)


@untraced
def spvoxelize(feats: torch.Tensor, coords: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The sum of each voxel's points over its count. `coords` is each point's voxel."""
    _check_feats(feats, coords=coords, counts=counts)
    if coords.numel() != len(feats) or counts.ndim != 1:
        raise ValueError(
            f"coords must have an index for each of {len(feats)} points, and counts one axis; got "
            f"{tuple(coords.shape)} and {tuple(counts.shape)}."
        )
    ops, rows = TORCH.plan_ops(feats), _voxel_rows(coords, len(counts)).reshape(-1)
    voxels, divisors = rows[rows >= 0], ops.astype(TORCH.to_plan(counts), "float64")
    shares = (divisors != 0) / (divisors + (divisors == 0))
    by_point = RowMap(ops, offsets(ops, rows >= 0), voxels, len(counts), shares[voxels])
    return reduce_rows("sum", by_point.transposed(), feats)


@untraced
def spdevoxelize(feats: torch.Tensor, coords: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each point's weighted sum of the voxels that `coords` lists. Only `feats` has a gradient."""
    _check_feats(feats, coords=coords, weights=weights)
    if coords.shape[1:] != (8,) or weights.shape != coords.shape:
        raise ValueError(
            f"coords and weights must both be (N, 8), got {tuple(coords.shape)} and "
            f"{tuple(weights.shape)}."
        )
    ops, rows = TORCH.plan_ops(feats), _voxel_rows(coords, len(feats))
    present = rows >= 0
    shares = ops.astype(TORCH.to_plan(TORCH.widened(weights))[present], "float64")
    corners = RowMap(ops, offsets(ops, present.sum(1)), rows[present], len(feats), shares)
    return reduce_rows("sum", corners, feats)


@torch.no_grad()
def calc_ti_weights(
    coords: torch.Tensor, idx_query: torch.Tensor, scale: float = 1
) -> torch.Tensor:
    """The (N, 8) trilinear weights of the corners that exist, z fastest, scaled to sum to 1."""
    if idx_query.shape != (len(coords), 8):
        raise ValueError(
            f"idx_query must have 8 corners for each of {len(coords)} points: (N, 8) in "
            "torchsparse 2.1, and (8, N) in 1.4."
        )
    points = TORCH.widened(coords[:, :3] if coords.is_floating_point() else coords[:, :3].float())
    beyond = (points - (points / scale).floor() * scale) / scale
    x, y, z = torch.stack([1 - beyond, beyond], 2).unbind(1)
    weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).flatten(1)
    weights.masked_fill_(idx_query == -1, 0)
    return weights / (weights.sum(1, keepdim=True) + 1e-8)


def calc_ti_weights_14(
    coords: torch.Tensor, idx_query: torch.Tensor, scale: float = 1
) -> torch.Tensor:
    """The same, with both arrays (8, N)."""
    return calc_ti_weights(coords, idx_query.T, scale).T.contiguous()
