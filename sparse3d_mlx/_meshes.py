"""From triangle meshes to voxels, and back."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from sparse3d_shared._backends.cpu.threads import Threads, default_thread_count
from sparse3d_shared._ops.meshes import holes, to_mesh, to_voxels
from sparse3d_shared._ops.meshes.grid import Bounds, MeshGrid

from ._arrays.framework import MLX
from ._autograd.row_reduce import reduce_rows
from ._backends import backend_for


def mlx_mesh_to_voxels(
    vertices: mx.array | np.ndarray,
    faces: mx.array | np.ndarray,
    grid_size: int | Sequence[int] | None = None,
    bounds: Sequence[float | Sequence[float]] | np.ndarray | mx.array | None = None,
    *,
    voxel_size: float | Sequence[float] | None = None,
    face_weight: float = 1.0,
    boundary_weight: float = 1.0,
    regularization_weight: float = 0.1,
) -> tuple[mx.array, mx.array, mx.array, tuple[int, ...], Bounds]:
    """Voxels with dual vertices and crossing flags. See `sparse3d.mesh_to_voxels`.

    Pass float64 positions as a NumPy array: `mx.array` would round them to float32.
    """
    weights = to_voxels.Weights(face_weight, boundary_weight, regularization_weight)
    return to_voxels.mesh_to_voxels(
        MLX, Threads(default_thread_count), vertices, faces, grid_size, voxel_size, bounds, weights
    )


def mlx_voxels_to_mesh(
    coords: mx.array | np.ndarray,
    dual_vertices: mx.array | np.ndarray,
    intersected: mx.array | np.ndarray,
    grid_size: int | Sequence[int],
    bounds: Sequence[float | Sequence[float]] | np.ndarray | mx.array,
    *,
    split_weight: mx.array | np.ndarray | None = None,
    train: bool = False,
) -> tuple[mx.array, mx.array]:
    """The vertices and triangles of a dual grid. See `sparse3d.voxels_to_mesh`."""
    grid = MeshGrid.dividing(bounds, grid_size)
    return to_mesh.voxels_to_mesh(
        MLX, reduce_rows, backend_for, coords, dual_vertices, intersected, grid, split_weight, train
    )


def mlx_fill_holes(
    vertices: mx.array | np.ndarray, faces: mx.array | np.ndarray, max_perimeter: float = 0.03
) -> tuple[mx.array, mx.array]:
    """Close each short loop of boundary edges. See `sparse3d.fill_holes`."""
    return holes.fill_holes(MLX, reduce_rows, vertices, faces, max_perimeter)
