"""`o_voxel.convert`. The grid is worked out in float32, as there, since that decides ties."""

from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.checks import per_axis
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._ops.meshes.grid import MeshGrid, checked_grid_size, counted
from sparse3d_shared._ops.meshes.to_voxels import Weights, dual_grid
from sparse3d_shared._ops.meshes.triangles import checked_mesh

from ..._arrays.framework import TORCH
from ..._backends.cpu import torch_threads
from ..._meshes import mesh_on_grid


def mesh_to_flexible_dual_grid(
    vertices: torch.Tensor,
    faces: torch.Tensor,
    voxel_size: Any = None,
    grid_size: Any = None,
    aabb: Any = None,
    face_weight: float = 1.0,
    boundary_weight: float = 1.0,
    regularization_weight: float = 0.1,
    timing: bool = False,
) -> tuple[torch.Tensor, ...]:
    """Coordinates, dual vertices in the mesh's units from the box's low corner, and flags."""
    TORCH.check_array("vertices", vertices)
    TORCH.check_array("faces", faces)
    faces = faces.int() if faces.is_floating_point() else faces
    weights = Weights(face_weight, boundary_weight, regularization_weight)
    points, corners = checked_mesh(TORCH, vertices.float(), faces)
    _check_one_size(voxel_size, grid_size)
    box = _padded_box(points, voxel_size, grid_size) if aabb is None else aabb
    grid = _grid(box, voxel_size, grid_size)
    shifted = (points - grid.origin).astype(np.float32).astype(np.float64)
    at_zero = MeshGrid(np.zeros(3), grid.voxel_size, grid.sizes)
    coords, offsets, flags = dual_grid(torch_threads(), shifted, corners, at_zero, weights)
    np.add(offsets, coords, out=offsets, dtype=np.float32)
    offsets *= grid.voxel_size.astype(np.float32)
    return tuple(TORCH.from_plan(array, vertices) for array in (coords, offsets, flags))


def flexible_dual_grid_to_mesh(
    coords: torch.Tensor,
    dual_vertices: torch.Tensor,
    intersected_flag: torch.Tensor,
    split_weight: torch.Tensor | None,
    aabb: Any,
    voxel_size: Any = None,
    grid_size: Any = None,
    train: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Vertices and faces, from dual vertices in voxels from each one's own low corner."""
    _check_one_size(voxel_size, grid_size)
    grid = _grid(aabb, voxel_size, grid_size if voxel_size is None else None)
    vertices, faces = mesh_on_grid(
        coords, dual_vertices, intersected_flag, grid, split_weight, train
    )
    return vertices, faces.long() if train else faces


def _check_one_size(voxel_size: Any, grid_size: Any) -> None:
    if voxel_size is None and grid_size is None:
        raise ValueError("Pass voxel_size or grid_size; got neither.")


def _lengths(voxel_size: Any) -> np.ndarray:
    return MeshGrid.checked(0, voxel_size, 1).voxel_size.astype(np.float32)


def _padded_box(points: np.ndarray, voxel_size: Any, grid_size: Any) -> np.ndarray:
    box = np.array(HOST.column_bounds(points) if len(points) else np.zeros((2, 3)), np.float32)
    outward = np.array([[-0.5], [0.5]], np.float32)
    # A flat mesh would leave the box no depth. The original divides by zero there.
    extent = box[1] - box[0]
    depth = (extent.max() or 1) if voxel_size is None else _lengths(voxel_size)
    box += outward * (extent == 0) * depth
    if voxel_size is not None:
        extent, lengths = box[1] - box[0], _lengths(voxel_size)
        box += outward * (np.ceil(extent / lengths) * lengths - extent)
    if grid_size is not None:
        gaps = np.array(checked_grid_size(grid_size, minimum=2), np.float32) - 1
        box += outward * ((box[1] - box[0]) / gaps)
    return box


def _grid(aabb: Any, voxel_size: Any, grid_size: Any) -> MeshGrid:
    box = np.array([per_axis("Each corner of aabb", corner, 3) for corner in aabb], np.float32)
    if len(box) != 2 or not (np.isfinite(box).all() and (box[0] < box[1]).all()):
        raise ValueError(
            f"aabb must be finite corners (low, high), with low < high on every axis; got {aabb!r}."
        )
    if voxel_size is None:
        voxel_size = (box[1] - box[0]) / np.array(checked_grid_size(grid_size), np.float32)
    elif grid_size is None:
        grid_size = counted(np.round((box[1] - box[0]) / _lengths(voxel_size)))
    return MeshGrid.checked(box[0], _lengths(voxel_size), grid_size)
