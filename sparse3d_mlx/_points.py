"""From points and raw arrays to distinct sites, and back to points."""

from collections.abc import Sequence
from fractions import Fraction

import mlx.core as mx
import numpy as np

from sparse3d_shared._ops import interpolation
from sparse3d_shared._ops.merging import merge_rows
from sparse3d_shared._ops.voxelize import voxelize_points

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
from ._tensors import MlxSparseTensor


def mlx_voxelize(
    points: mx.array | np.ndarray | Sequence[mx.array] | Sequence[np.ndarray],
    feats: mx.array | np.ndarray | Sequence[mx.array] | Sequence[np.ndarray] | None,
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: mx.array | np.ndarray | None = None,
    batch_size: int | None = None,
    reduce: str = "mean",
    scale: float | Fraction | Sequence[float | Fraction] | None = None,
    bounds: Sequence[float | Sequence[float] | np.ndarray | mx.array]
    | np.ndarray
    | mx.array
    | None = None,
    onto: MlxSparseTensor | mx.array | None = None,
    fill: float = 0,
) -> tuple[MlxSparseTensor, mx.array]:
    """Gather points into voxels; the arguments and results are those of `sparse3d.voxelize`.

    Pass float64 positions as a NumPy array: `mx.array` would round them to float32.
    """
    voxels = voxelize_points(
        MLX,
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
    return voxels.tensor(MlxSparseTensor), voxels.voxel_of_point


def mlx_merge_duplicates(
    feats: mx.array, coords: mx.array, reduce: str = "mean"
) -> tuple[mx.array, mx.array]:
    """Merge rows on one site. See `sparse3d.merge_duplicates`."""
    return merge_rows(MLX, feats, coords, reduce)


def mlx_devoxelize(
    x: MlxSparseTensor,
    points: mx.array | np.ndarray | Sequence[mx.array] | Sequence[np.ndarray],
    voxel_size: float | Sequence[float] | np.ndarray,
    *,
    origin: float | Sequence[float] | np.ndarray = 0.0,
    batch: mx.array | np.ndarray | None = None,
    mode: str = "trilinear",
    follow_scale: bool | None = None,
    normalize: bool = True,
    bounds: Sequence[float | Sequence[float] | np.ndarray | mx.array]
    | np.ndarray
    | mx.array
    | None = None,
) -> mx.array:
    """Read the features of `x` back at points. See `sparse3d.devoxelize`."""
    MlxSparseTensor._check_instance("x", x)
    return interpolation.devoxelize(
        x, reduce_rows, points, voxel_size, origin, batch, mode, follow_scale, normalize, bounds
    )


def mlx_grid_sample_3d(
    feats: mx.array,
    coords: mx.array,
    shape: Sequence[int],
    grid: mx.array,
    mode: str = "trilinear",
    *,
    normalize: bool = True,
) -> mx.array:
    """Read sparse features at positions in voxel units, as FlexGEMM's function does.

    See `sparse3d.grid_sample_3d`.
    """
    return interpolation.grid_sample(
        MlxSparseTensor(feats, coords), reduce_rows, shape, grid, mode, normalize
    )
