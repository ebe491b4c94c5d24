"""From points and raw arrays to distinct sites, and back to points."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import torch

from sparse3d_shared._ops import interpolation
from sparse3d_shared._ops.merging import merge_rows
from sparse3d_shared._ops.voxelize import voxelize_points

from ._arrays.framework import TORCH
from ._autograd.row_reduce import reduce_rows
from ._tensors import SparseTensor


def voxelize(
    points: torch.Tensor | np.ndarray | Sequence[torch.Tensor] | Sequence[np.ndarray],
    feats: torch.Tensor | np.ndarray | Sequence[torch.Tensor] | Sequence[np.ndarray] | None,
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: torch.Tensor | np.ndarray | None = None,
    batch_size: int | None = None,
    reduce: str = "mean",
    scale: float | Fraction | Sequence[float | Fraction] | None = None,
    bounds: Sequence[float | Sequence[float] | np.ndarray | torch.Tensor]
    | np.ndarray
    | torch.Tensor
    | None = None,
    onto: SparseTensor | torch.Tensor | None = None,
    fill: float = 0,
) -> tuple[SparseTensor, torch.Tensor]:
    """Gather points into the voxels `floor((points - origin) / voxel_size / scale)`, in float64.

    Args:
        points: (P, D) positions on 1 to 4 axes, or a list of such clouds, one for each sample.
            They get no gradient.
        feats: (P, *C) features, a list with those of each cloud, or None for one channel of ones.
            NumPy features become float32. NumPy integers become int64 under "min", "first" and
            "mode", and for a sum or maximum that float32 cannot hold.
        voxel_size: The size of a voxel at scale 1: a length, or one per axis.
        origin: The low corner of the voxel whose coordinates are all 0.
        batch: (P,) sample indices. Default: one sample.
        batch_size: Keeps trailing empty samples.
        reduce: How a voxel's points are merged, as in `merge_duplicates`.
        scale: The result's scale, which multiplies the size of its voxels. Default: 1.
        bounds: The corners (low, high) of a fixed grid. The low one is the origin, the result
            declares the grid's extent, and points outside [low, high) are dropped.
        onto: A tensor whose sites, order, scale, extent and link the result takes, or (M, 1 + D)
            coordinates. Points in no such voxel are dropped.
        fill: The value of a site of `onto` that holds no point.

    Returns:
        The voxels, sorted by (batch, x, y, z) unless `onto` is given, and the (P,) int64 row of
        each point's voxel, which is -1 for a dropped point.
    """
    voxels = voxelize_points(
        TORCH,
        points,
        feats,
        voxel_size,
        origin=origin,
        batch=batch,
        batch_size=batch_size,
        reduce=reduce,
        scale=scale,
        bounds=bounds,
        onto=onto,
        fill=fill,
    )
    return voxels.tensor(SparseTensor), voxels.voxel_of_point


def merge_duplicates(
    feats: torch.Tensor, coords: torch.Tensor, reduce: str = "mean"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge rows with equal coordinates. Differentiable.

    Args:
        feats: (N, *C) features.
        coords: (N, 1 + D) rows such as (batch, x, y, z), on 1 to 4 axes.
        reduce: "mean", "sum", "max", "min", "first" (the earliest row) or "mode" (each channel's
            commonest value, and the smallest of ties). All but the mean are exact for integers.

    Returns:
        The features and int32 coordinates of the distinct sites, sorted.
    """
    return merge_rows(TORCH, feats, coords, reduce)


def devoxelize(
    x: SparseTensor,
    points: torch.Tensor | np.ndarray | Sequence[torch.Tensor] | Sequence[np.ndarray],
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: torch.Tensor | np.ndarray | None = None,
    mode: str = "trilinear",
    follow_scale: bool | None = None,
    normalize: bool = True,
    bounds: Sequence[float | Sequence[float] | np.ndarray | torch.Tensor]
    | np.ndarray
    | torch.Tensor
    | None = None,
) -> torch.Tensor:
    """Read the features of `x` back at points.

    Args:
        x: The voxels.
        points: (P, D) positions, or a list with a cloud for each sample. Trilinear reading gives
            them a gradient.
        voxel_size: The size of a voxel of `x`, or with `follow_scale` of a voxel at scale 1: a
            length, or one per axis.
        origin: The low corner of the voxel whose coordinates are all 0.
        batch: (P,) sample indices, needed for one array of points if `x` has several samples.
        mode: "nearest" reads the voxel that holds the point. "trilinear", or its synonym
            "linear", blends the 2^D voxels whose centres surround it.
        follow_scale: Whether a voxel of `x` measures `voxel_size * x.scale`. None means False,
            with a warning if many points find a voxel only when the scale is followed.
        normalize: Whether the weights of the voxels present are scaled to sum to 1. Otherwise
            absent voxels count as zeros.
        bounds: Those that `voxelize` was given. The low corner is the origin.

    Returns:
        (P, *C) features; 0 for a point with no voxel to read.
    """
    SparseTensor._check_instance("x", x)
    return interpolation.devoxelize(
        x, reduce_rows, points, voxel_size, origin, batch, mode, follow_scale, normalize, bounds
    )


def grid_sample_3d(
    feats: torch.Tensor,
    coords: torch.Tensor,
    shape: Sequence[int],
    grid: torch.Tensor,
    mode: str = "trilinear",
    *,
    normalize: bool = True,
) -> torch.Tensor:
    """Read sparse features at positions in voxel units, as FlexGEMM's function does.

    Args:
        feats: (N, C) features.
        coords: (N, 4) rows (batch, x, y, z).
        shape: Ends in (C, X, Y, Z). Voxels outside that grid count as absent.
        grid: (B, L, 3) positions, with the centre of voxel i at i + 0.5. Trilinear reading gives
            them a gradient.
        mode: As in `devoxelize`, except that "nearest" truncates toward zero.
        normalize: As in `devoxelize`.

    Returns:
        (B, L, C) features; 0 for a position with no voxel to read.
    """
    return interpolation.grid_sample(
        SparseTensor(feats, coords), reduce_rows, shape, grid, mode, normalize
    )
