"""From triangle meshes to voxels, and back."""

from collections.abc import Sequence

import numpy as np
import torch

from sparse3d_shared._ops.meshes import holes, to_mesh, to_voxels
from sparse3d_shared._ops.meshes.grid import Bounds, MeshGrid

from ._arrays.framework import TORCH
from ._autograd.row_reduce import reduce_rows
from ._backends import backend_for
from ._backends.cpu import torch_threads


def mesh_to_voxels(
    vertices: torch.Tensor | np.ndarray,
    faces: torch.Tensor | np.ndarray,
    grid_size: int | Sequence[int] | None = None,
    bounds: Sequence[float | Sequence[float]] | np.ndarray | torch.Tensor | None = None,
    *,
    voxel_size: float | Sequence[float] | None = None,
    face_weight: float = 1.0,
    boundary_weight: float = 1.0,
    regularization_weight: float = 0.1,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, tuple[int, ...], Bounds]:
    """The four voxels about each edge of a grid that a triangle crosses, with a vertex in each.

    This is TRELLIS.2's flexible dual grid. The mesh may be open, and its winding plays no part.
    The work is done on the CPU in float64, and has no gradient.

    Args:
        vertices: (V, 3) positions.
        faces: (F, 3) rows of `vertices`.
        grid_size: The number of voxels along every axis, or along each.
        bounds: The grid's corners (low, high). What lies outside is left out. Default: a grid of
            cubes, or of `voxel_size`, centred on the mesh with half a voxel or more to spare.
        voxel_size: In place of `grid_size`: a length, or one per axis.
        face_weight: If positive, a dual vertex is drawn to the plane of each triangle that meets
            its voxel, as well as to those that cross its edges. The value does not matter.
        boundary_weight: The pull of each boundary edge that passes through the voxel.
        regularization_weight: The pull of the mean of the voxel's crossings, for each of them.

    Returns:
        The arguments of `voxels_to_mesh`: sorted (N, 3) int32 coordinates; (N, 3) float32 dual
        vertices, from 0 to 1 within each voxel; (N, 3) flags, of which column a says that the
        voxel's edge along axis a, at its high corner, is crossed; the grid's size; and its bounds.
    """
    weights = to_voxels.Weights(face_weight, boundary_weight, regularization_weight)
    return to_voxels.mesh_to_voxels(
        TORCH, torch_threads(), vertices, faces, grid_size, voxel_size, bounds, weights
    )


def voxels_to_mesh(
    coords: torch.Tensor | np.ndarray,
    dual_vertices: torch.Tensor | np.ndarray,
    intersected: torch.Tensor | np.ndarray,
    grid_size: int | Sequence[int],
    bounds: Sequence[float | Sequence[float]] | np.ndarray | torch.Tensor,
    *,
    split_weight: torch.Tensor | np.ndarray | None = None,
    train: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Join the dual vertices about each flagged edge in a quad, and split it into triangles.

    A quad is left out if one of its voxels is absent or outside the grid. Each faces down its
    axis, so winding is not consistent across a surface. The vertices are differentiable.

    Args:
        coords: (N, 3) distinct voxels of one sample, in any order.
        dual_vertices: (N, 3) positions in voxels, from each one's low corner. They may leave it.
        intersected: (N, 3) bool flags, as from `mesh_to_voxels`.
        grid_size: The number of voxels along every axis, or along each.
        bounds: The grid's corners (low, high), each one number or three.
        split_weight: (N,) or (N, 1) positive weights. A quad is split along the diagonal whose
            ends have the greater product.
        train: Whether to split each quad in four, about a new vertex that the weights slide
            between the midpoints of its diagonals, so that they get a gradient.

    Returns:
        The vertices, of which row n belongs to voxel n, and (F, 3) int32 faces. The vertices are
        float32, or float64 if `dual_vertices` is such a tensor.
    """
    grid = MeshGrid.dividing(bounds, grid_size)
    return mesh_on_grid(coords, dual_vertices, intersected, grid, split_weight, train)


def mesh_on_grid(
    coords: torch.Tensor | np.ndarray,
    dual_vertices: torch.Tensor | np.ndarray,
    intersected: torch.Tensor | np.ndarray,
    grid: MeshGrid,
    split_weight: torch.Tensor | np.ndarray | None,
    train: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    return to_mesh.voxels_to_mesh(
        TORCH,
        reduce_rows,
        backend_for,
        coords,
        dual_vertices,
        intersected,
        grid,
        split_weight,
        train,
    )


def fill_holes(
    vertices: torch.Tensor | np.ndarray,
    faces: torch.Tensor | np.ndarray,
    max_perimeter: float = 0.03,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Close each short loop of boundary edges with a fan about the mean of its vertices.

    Winding is neither needed nor followed. The vertices are differentiable.

    Args:
        vertices: (V, 3) positions.
        faces: (F, 3) rows of `vertices`.
        max_perimeter: Loops of this length or more stay open. The default suits a mesh that fills
            a unit cube.

    Returns:
        The vertices and int32 faces, with the new ones last. The vertices are float32, or float64
        if they came as such a tensor.
    """
    return holes.fill_holes(TORCH, reduce_rows, vertices, faces, max_perimeter)
