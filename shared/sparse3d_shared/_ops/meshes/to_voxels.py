"""From triangles to the voxels about each edge of the grid that they cross."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ..._backends.choice import BackendBroken
from ..._backends.cpu import load_kernels
from ..._backends.cpu.threads import Threads
from ..._core.checks import Sizes
from ..._core.framework import Array, Framework
from ..._core.plan_ops import HOST
from ..._core.tracing import untraced
from .grid import Bounds, MeshGrid
from .triangles import checked_mesh, odd_edges, placed_like

MAX_CROSSINGS = 2**27  # A smooth surface has about one for each voxel.

_FARTHEST = 2.0**40  # In voxels. Beyond it, float64 no longer places a crossing within its voxel.
# A boundary edge shorter than both, in the mesh's units and in voxels, has no reliable direction.
_SHORT_LENGTH, _SHORT_VOXELS = 1e-6, 1e-2
# Enough to choose among equally good points, as on a flat face, and too little to move any other.
_LEAST_REGULARIZATION = 1e-8


class Weights(NamedTuple):
    face: float
    boundary: float
    regularization: float


@untraced
def mesh_to_voxels(
    framework: Framework,
    threads: Threads,
    vertices: Any,
    faces: Any,
    grid_size: Any,
    voxel_size: Any,
    bounds: Any,
    weights: Weights,
) -> tuple[Array, Array, Array, Sizes, Bounds]:
    """The public `mesh_to_voxels`."""
    points, corners = checked_mesh(framework, vertices, faces)
    like = placed_like(framework, vertices=vertices, faces=faces)
    grid = MeshGrid.for_mesh(points, grid_size, voxel_size, bounds)
    arrays = dual_grid(threads, points, corners, grid, weights)
    coords, dual_vertices, flags = (framework.from_plan(array, like) for array in arrays)
    return coords, dual_vertices, flags, grid.sizes, grid.bounds


def dual_grid(
    threads: Threads, points: np.ndarray, faces: np.ndarray, grid: MeshGrid, weights: Weights
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sorted coordinates, dual vertices in voxel units, and flags of a `checked_mesh`."""
    _check_weights(weights)
    positions, sizes = _positions(points, grid), np.array(grid.sizes, np.int64)
    _check_count(_expected_crossings(positions, faces, sizes), grid)
    _require_numba()
    from ..._backends.cpu.meshing.crossings import Crossings, count_crossings, find_crossings
    from ..._backends.cpu.meshing.dual_vertices import place_dual_vertices

    counts = count_crossings(threads, positions, faces, sizes)
    _check_count(counts.sum(), grid)  # Exact, where the first check was an estimate.
    crossings = find_crossings(threads, positions, faces, sizes, counts)
    edges, order = HOST.sort(crossings.edges, 4 * math.prod(grid.sizes))
    crossings = Crossings(edges, crossings.depths[order], crossings.faces[order])
    del order

    return place_dual_vertices(
        threads,
        positions,
        faces,
        sizes,
        grid.voxel_size,
        crossings,
        _voxels_about(edges, sizes),
        triangles=faces if weights.face > 0 else faces[:0],
        boundary=_boundary(positions, faces if weights.boundary > 0 else faces[:0], grid),
        weights=(weights.boundary, max(weights.regularization, _LEAST_REGULARIZATION)),
    )


def _check_weights(weights: Weights) -> None:
    for name, weight in weights._asdict().items():
        if not isinstance(weight, numbers.Real):
            raise TypeError(f"{name}_weight must be a number, got {weight!r}.")
        if not math.isfinite(weight):
            raise ValueError(f"{name}_weight must be finite, got {weight}. Use 0 to turn it off.")


def _require_numba() -> None:
    try:
        load_kernels()
    except BackendBroken as reason:
        raise RuntimeError(f"Turning a mesh into voxels needs Numba, but {reason}.") from None


def _positions(points: np.ndarray, grid: MeshGrid) -> np.ndarray:
    with np.errstate(over="ignore"):
        positions = (points - grid.origin) / grid.voxel_size
    if (farthest := np.abs(positions).max(initial=0)) > _FARTHEST:
        raise ValueError(
            f"vertices reach {farthest:.3g} voxels from the grid; the limit is 2^40. "
            "Drop the outliers, or check that the grid is in the mesh's units."
        )
    return positions


def _expected_crossings(positions: np.ndarray, faces: np.ndarray, sizes: np.ndarray) -> float:
    """The area of the shadows, along the axes, of the triangles that lie wholly in the grid."""
    if len(faces) * (sizes * sizes[[1, 2, 0]]).sum(dtype=float) <= MAX_CROSSINGS:
        return 0  # Nothing to refuse.
    total, columns = 0.0, np.ascontiguousarray(positions.T)
    for start in range(0, len(faces), HOST.chunk_rows):
        a, b, c = (columns.take(rows, 1) for rows in faces[start : start + HOST.chunk_rows].T)
        low, high = np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)
        is_within = ((low >= 0) & (high <= sizes[:, None])).all(0)
        total += np.abs(np.cross(b - a, c - a, axis=0)).sum(where=is_within) / 2
    return total


def _check_count(crossings: float, grid: MeshGrid) -> None:
    if crossings > MAX_CROSSINGS:
        raise ValueError(
            f"On a grid of {' x '.join(map(str, grid.sizes))}, this mesh needs about "
            f"{crossings:,.0f} voxels; the limit is 2^27. Use a coarser grid, or bounds that hold "
            "one part of the mesh at a time."
        )


def _boundary(positions: np.ndarray, faces: np.ndarray, grid: MeshGrid) -> np.ndarray:
    edges = odd_edges(faces).boundary
    steps = (positions[edges[:, 0]] - positions[edges[:, 1]]) * grid.voxel_size
    shortest = min(_SHORT_LENGTH, _SHORT_VOXELS * grid.voxel_size.min())
    return edges[np.linalg.norm(steps, axis=1) >= shortest]


def _voxels_about(edges: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The distinct keys of the four voxels about each of the ascending edges."""
    x, y, z = sizes[1] * sizes[2], sizes[2], 1
    steps = np.array([[0, y, z, y + z], [0, z, x, z + x], [0, x, y, x + y]])
    # Sort runs of whole layers while they are in cache. A run also needs the layer before's edges.
    layers = np.unique(edges[:: HOST.chunk_rows] // (4 * x)).tolist()
    runs = [edges[:0]]
    for low, high in zip(layers, [*layers[1:], int(sizes[0])], strict=False):
        first, end = np.searchsorted(edges, [4 * x * (low - 1), 4 * x * high])
        keys = steps.take(edges[first:end] & 3, 0) + (edges[first:end, None] >> 2)
        keys = HOST.distinct_keys(keys.ravel())
        runs.append(keys[slice(*np.searchsorted(keys, [x * low, x * high]))])
    return np.concatenate(runs)
