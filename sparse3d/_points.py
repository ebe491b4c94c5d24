"""From points and raw arrays to distinct sites."""

from collections.abc import Sequence

import numpy as np
import torch

from sparse3d_shared._merging import merge_rows, voxelize_points

from ._framework import TORCH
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
        feats: (P, *C) features, or None for one channel of ones. NumPy features become float32.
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
