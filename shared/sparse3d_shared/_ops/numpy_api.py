"""Public functions on plain NumPy arrays, for data pipelines that load no framework."""

from typing import Any

import numpy as np

from .._core.framework import NUMPY
from .merging import merge_rows
from .voxelize import voxelize_points


def merge_duplicates(
    feats: np.ndarray, coords: np.ndarray, reduce: str = "mean"
) -> tuple[np.ndarray, np.ndarray]:
    """Merge rows with equal (batch, x, y, z) by "mean", "sum" or "max".

    Returns:
        The features and int32 coordinates of the distinct sites, sorted.
    """
    return merge_rows(NUMPY, feats, coords, reduce)


def voxelize(
    points: np.ndarray,
    feats: np.ndarray | None,
    voxel_size: Any,
    *,
    origin: Any = 0.0,
    batch: np.ndarray | None = None,
    batch_size: int | None = None,
    reduce: str = "mean",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gather points into voxels; the arguments are those of `sparse3d.voxelize`.

    Returns:
        The voxels' features, their sorted (batch, x, y, z) coordinates, and each point's voxel.
    """
    merged, sites, voxel_of_point = voxelize_points(
        NUMPY, points, feats, voxel_size, origin, batch, batch_size, reduce
    )
    return merged, sites.coords, voxel_of_point
