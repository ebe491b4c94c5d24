"""From points and raw arrays to distinct sites."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from sparse3d_shared._merging import merge_rows, voxelize_points

from ._framework import MLX
from ._tensors import MlxSparseTensor


def mlx_voxelize(
    points: mx.array | np.ndarray,
    feats: mx.array | np.ndarray | None,
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: mx.array | np.ndarray | None = None,
    batch_size: int | None = None,
    reduce: str = "mean",
) -> tuple[MlxSparseTensor, mx.array]:
    """Gather points into voxels; the arguments and results are those of `sparse3d.voxelize`.

    Pass float64 positions as a NumPy array: `mx.array` would round them to float32.
    """
    merged, sites, voxel_of_point = voxelize_points(
        MLX, points, feats, voxel_size, origin, batch, batch_size, reduce
    )
    return MlxSparseTensor._from_sites(merged, sites), voxel_of_point


def mlx_merge_duplicates(
    feats: mx.array, coords: mx.array, reduce: str = "mean"
) -> tuple[mx.array, mx.array]:
    """Merge rows with equal (batch, x, y, z) by "mean", "sum" or "max". Differentiable.

    Returns:
        The features and int32 coordinates of the distinct sites, sorted.
    """
    return merge_rows(MLX, feats, coords, reduce)
