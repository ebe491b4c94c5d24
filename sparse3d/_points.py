"""From points and raw arrays to distinct sites, and back to points."""

from collections.abc import Sequence

import numpy as np
import torch

from sparse3d_shared._ops import interpolation
from sparse3d_shared._ops.merging import merge_rows
from sparse3d_shared._ops.voxelize import voxelize_points

from ._arrays.framework import TORCH
from ._autograd.row_reduce import reduce_rows
from ._tensors import SparseTensor


def voxelize(
    points: torch.Tensor | np.ndarray,
    feats: torch.Tensor | np.ndarray | None,
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: torch.Tensor | np.ndarray | None = None,
    batch_size: int | None = None,
    reduce: str = "mean",
) -> tuple[SparseTensor, torch.Tensor]:
    """Gather points into the voxels `floor((points - origin) / voxel_size)`, found in float64.

    Args:
        points: (P, 3) positions. They get no gradient.
        feats: (P, *C) features, or None for one channel of ones. NumPy features become
            float32, or int64 for a sum or maximum of integers that float32 cannot hold.
        voxel_size: A length, or one per axis.
        origin: The low corner of voxel (0, 0, 0).
        batch: (P,) sample indices. Default: one sample.
        batch_size: Keeps trailing empty samples.
        reduce: How a voxel's points are merged: "mean", "sum" or "max".

    Returns:
        The voxels, sorted by (batch, x, y, z), and the (P,) int64 row of each point's voxel.
    """
    merged, sites, voxel_of_point = voxelize_points(
        TORCH, points, feats, voxel_size, origin, batch, batch_size, reduce
    )
    return SparseTensor._from_sites(merged, sites), voxel_of_point


def merge_duplicates(
    feats: torch.Tensor, coords: torch.Tensor, reduce: str = "mean"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge rows with equal (batch, x, y, z) by "mean", "sum" or "max". Differentiable.

    Returns:
        The features and int32 coordinates of the distinct sites, sorted.
    """
    return merge_rows(TORCH, feats, coords, reduce)


def devoxelize(
    x: SparseTensor,
    points: torch.Tensor | np.ndarray,
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: torch.Tensor | np.ndarray | None = None,
    mode: str = "trilinear",
) -> torch.Tensor:
    """Read the features of `x` back at points.

    Args:
        x: The voxels.
        points: (P, 3) positions. They get no gradient.
        voxel_size: The size of a voxel of `x`: a length, or one per axis.
        origin: The low corner of voxel (0, 0, 0).
        batch: (P,) sample indices, needed if `x` has several samples.
        mode: "nearest" reads the voxel that holds the point. "trilinear" blends the eight whose
            centres surround it, with the weights of those present scaled to sum to 1.

    Returns:
        (P, *C) features; 0 for a point with no voxel to read.
    """
    SparseTensor._check_instance("x", x)
    return interpolation.devoxelize(x, reduce_rows, points, voxel_size, origin, batch, mode)


def grid_sample_3d(
    feats: torch.Tensor,
    coords: torch.Tensor,
    shape: Sequence[int],
    grid: torch.Tensor,
    mode: str = "trilinear",
) -> torch.Tensor:
    """Read sparse features at positions in voxel units, as FlexGEMM's function does.

    Args:
        feats: (N, C) features. Only they get a gradient.
        coords: (N, 4) rows (batch, x, y, z).
        shape: Ends in (C, X, Y, Z). Voxels outside that grid count as absent.
        grid: (B, L, 3) positions, with the centre of voxel i at i + 0.5.
        mode: As in `devoxelize`, except that "nearest" truncates toward zero.

    Returns:
        (B, L, C) features; 0 for a position with no voxel to read.
    """
    return interpolation.grid_sample(SparseTensor(feats, coords), reduce_rows, shape, grid, mode)
