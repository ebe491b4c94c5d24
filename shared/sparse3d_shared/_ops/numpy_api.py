"""Public functions on plain NumPy arrays, for data pipelines that load no framework."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.framework import NUMPY
from .merging import merge_rows
from .voxelize import voxelize_points


def merge_duplicates(
    feats: np.ndarray, coords: np.ndarray, reduce: str = "mean"
) -> tuple[np.ndarray, np.ndarray]:
    """Merge rows on one site; the arguments are those of `sparse3d.merge_duplicates`.

    Returns:
        The features and int32 coordinates of the distinct sites, sorted.
    """
    return merge_rows(NUMPY, feats, coords, reduce)


def voxelize(
    points: np.ndarray | Sequence[np.ndarray],
    feats: np.ndarray | Sequence[np.ndarray] | None,
    voxel_size: Any,
    *,
    origin: Any = 0.0,
    batch: np.ndarray | None = None,
    batch_size: int | None = None,
    reduce: str = "mean",
    scale: Any = None,
    bounds: Any = None,
    onto: np.ndarray | None = None,
    fill: float = 0,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gather points into voxels; the arguments are those of `sparse3d.voxelize`.

    Returns:
        The voxels' features, their int32 coordinates, and each point's voxel.
    """
    voxels = voxelize_points(
        NUMPY,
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
    return voxels.feats, voxels.sites.coords, voxels.voxel_of_point
