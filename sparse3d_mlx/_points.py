"""From points and raw arrays to distinct sites, and back to points."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from sparse3d_shared._ops import interpolation
from sparse3d_shared._ops.merging import merge_rows
from sparse3d_shared._ops.voxelize import voxelize_points

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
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


def mlx_devoxelize(
    x: MlxSparseTensor,
    points: mx.array | np.ndarray,
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: mx.array | np.ndarray | None = None,
    mode: str = "trilinear",
) -> mx.array:
    """Read the features of `x` back at points. See `sparse3d.devoxelize`."""
    MlxSparseTensor._check_instance("x", x)
    return interpolation.devoxelize(x, reduce_rows, points, voxel_size, origin, batch, mode)


def mlx_grid_sample_3d(
    feats: mx.array,
    coords: mx.array,
    shape: Sequence[int],
    grid: mx.array,
    mode: str = "trilinear",
) -> mx.array:
    """Read sparse features at positions in voxel units, as FlexGEMM's function does.

    See `sparse3d.grid_sample_3d`.
    """
    return interpolation.grid_sample(MlxSparseTensor(feats, coords), reduce_rows, shape, grid, mode)
