"""Each voxel's dual vertex and flags.

A task owns a slab of whole layers along x, and keeps sums for those voxels alone. Every voxel adds
its terms in one order, so the result does not depend on the slabs or the threads.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from ..arguments import Int32Array, Int64Array, Scratch
from ..jobs import Job, claim_task, claim_worker, finish_task, unpack
from ..search import _leap
from ..threads import Threads
from . import TASKS, BoolArray, Float32Array, Float64Array, Float64Scratch, mesh_kernel
from .crossings import Crossings
from .quadrics import WIDTH, add_crossing, add_line, add_plane, least_point
from .shapes import (
    cell_of,
    corners_of,
    extent_in_layer,
    minus,
    normal_of,
    segment_passes_cube,
    triangle_meets_cube,
    vector_at,
)

_SLAB_VOXELS = 8192  # Whose sums stay in cache.
_SLACK = 1e-6  # In voxels: rounding must not hide a candidate from the exact tests.


class _Arguments(NamedTuple):
    points: Float64Array
    faces: Int32Array
    edges: Int64Array
    depths: Float64Array
    crossed_faces: Int32Array
    keys: Int64Array  # They end in a sentinel.
    shapes: Int32Array  # The triangles whose planes count, then each boundary edge as (a, b, b).
    first_layers: Int32Array
    last_layers: Int32Array
    triangle_count: int
    sizes: Int64Array
    sides: Float64Array
    weights: Float64Array  # Of a boundary edge, and of the crossings' mean.
    slab_layers: Int64Array
    slab_rows: Int64Array
    slab_crossings: Int64Array  # The first and the end of those that each slab records.
    sums: Float64Scratch
    coords: Int32Array
    dual_vertices: Float32Array
    flags: BoolArray


def place_dual_vertices(
    threads: Threads,
    points: np.ndarray,
    faces: np.ndarray,
    sizes: np.ndarray,
    sides: np.ndarray,
    crossings: Crossings,
    keys: np.ndarray,
    triangles: np.ndarray,
    boundary: np.ndarray,
    weights: tuple[float, float],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The coordinates, dual vertices and flags of the voxels with these ascending keys.

    Args:
        sides: A voxel's lengths, in any unit.
        crossings: Sorted by edge.
        triangles: The faces whose planes count in every voxel that they meet.
        boundary: (B, 2) ends of the edges whose lines count.
        weights: Of such a line, and of the mean of a voxel's crossings, which must be positive.
    """
    count, layer = len(keys), sizes[1] * sizes[2]
    results = (
        np.empty((count, 3), np.int32),
        np.empty((count, 3), np.float32),
        np.zeros((count, 3), np.bool_),
    )
    if count == 0:
        return results
    shapes = np.concatenate([triangles, boundary[:, [0, 1, 1]]], dtype=np.int32)
    a, b, c = np.floor(points[:, 0]).clip(-1, sizes[0]).astype(np.int32)[shapes.T]
    # Each slab looks at every shape's layers, so many shapes get fewer slabs.
    slab = min(max(_SLAB_VOXELS, len(shapes) // 16), max(count // TASKS, _SLAB_VOXELS))
    layers = np.append(np.unique(keys[::slab] // layer), keys[-1] // layer + 1)
    rows = np.searchsorted(keys, layers * layer)
    recorded = 4 * layer * np.stack([layers[:-1] - 1, layers[1:]], 1)
    arguments = _Arguments(
        points,
        faces,
        *crossings,
        keys=np.append(keys, np.iinfo(np.int64).max),
        shapes=np.ascontiguousarray(shapes),
        first_layers=np.minimum(np.minimum(a, b), c),
        last_layers=np.maximum(np.maximum(a, b), c),
        triangle_count=len(triangles),
        sizes=sizes,
        sides=sides / sides.max(),
        weights=np.array(weights, np.float64),
        slab_layers=layers,
        slab_rows=rows,
        slab_crossings=np.searchsorted(crossings.edges, recorded),
        sums=Scratch(WIDTH * int(np.diff(rows).max()), np.float64),
        coords=results[0],
        dual_vertices=results[1],
        flags=results[2],
    )
    tasks = len(layers) - 1
    Job(mesh_kernel(_dual_kernel), tasks, min(threads.size(), tasks), arguments).run(threads)
    return results


@numba.njit(inline="always")
def _seek(keys: np.ndarray, row: int, key: int) -> int:
    """The first row from `row` on whose key is not below `key`."""
    return row if keys[row] >= key else _leap(keys, row, key)


@numba.njit(inline="always")
def _add_crossings(args: Any, slab: int) -> None:
    keys, sides, line = args.keys, vector_at(args.sides, 0), args.sizes[2]
    first, end, layer = args.slab_rows[slab], args.slab_rows[slab + 1], args.sizes[1] * line
    # Edges ascend, so the place of each of the four lines of voxels about them only moves forward.
    own = beside = ahead = diagonal = first
    for crossing in range(args.slab_crossings[2 * slab], args.slab_crossings[2 * slab + 1]):
        key, axis = args.edges[crossing] >> 2, args.edges[crossing] & 3
        own, beside = _seek(keys, own, key), _seek(keys, beside, key + line)
        ahead, diagonal = _seek(keys, ahead, key + layer), _seek(keys, diagonal, key + layer + line)
        a, b, c = corners_of(args.points, args.faces, args.crossed_faces[crossing])
        normal, depth = normal_of(a, b, c, sides), args.depths[crossing]
        for corner in range(4):
            u, v = corner >> 1, corner & 1
            if axis == 0:
                x, row, point = 0, (beside if u else own) + v, (depth, 1.0 - u, 1.0 - v)
            elif axis == 1:
                x, row, point = u, (ahead if u else own) + v, (1.0 - u, depth, 1.0 - v)
            else:
                row = (diagonal if v else ahead) if u else (beside if v else own)
                x, point = u, (1.0 - u, 1.0 - v, depth)
            if key + x * layer >= args.slab_layers[slab] * layer and row < end:
                add_crossing(args.sums, WIDTH * (row - first), normal, point)
                if corner == 0:
                    args.flags[3 * row + axis] = 1


@numba.njit(inline="always")
def _add_shape(args: Any, slab: int, shape: int) -> None:
    """Add a triangle's plane, or an edge's line, to the slab's voxels that it meets."""
    keys, sides, first = args.keys, vector_at(args.sides, 0), args.slab_rows[slab]
    lines, line = args.sizes[1], args.sizes[2]
    a, b, c = corners_of(args.points, args.shapes, shape)
    is_triangle, normal = shape < args.triangle_count, normal_of(a, b, c, sides)
    if is_triangle and normal == (0.0, 0.0, 0.0):
        return
    y_least, y_most = min(a[1], b[1], c[1]), max(a[1], b[1], c[1])
    z_least, z_most = min(a[2], b[2], c[2]), max(a[2], b[2], c[2])
    row, x_end = first, min(args.last_layers[shape] + 1, args.slab_layers[slab + 1])
    for x in range(max(args.first_layers[shape], args.slab_layers[slab]), x_end):
        y_low, y_high, z_low, z_high = extent_in_layer(a, b, c, x)
        z_first = cell_of(max(z_low - _SLACK, z_least), 0, line)
        z_last = cell_of(min(z_high + _SLACK, z_most), -1, line - 1)
        y_last = cell_of(min(y_high + _SLACK, y_most), -1, lines - 1)
        y = cell_of(max(y_low - _SLACK, y_least), 0, lines)
        while y <= y_last:
            start = (x * lines + y) * line
            row = _seek(keys, row, start + z_first)
            while keys[row] <= start + z_last:
                corner, at = (float(x), float(y), float(keys[row] - start)), WIDTH * (row - first)
                near_a, near_b = minus(a, corner), minus(b, corner)
                if not is_triangle:
                    if segment_passes_cube(near_a, near_b):
                        add_line(args.sums, at, near_a, near_b, sides, args.weights[0])
                elif triangle_meets_cube(near_a, near_b, minus(c, corner)):
                    add_plane(args.sums, at, normal, near_a, 1.0)
                row += 1
            # Lines with no voxel are passed over: a huge triangle may span millions.
            y = y + 1 if keys[row] < start + 2 * line else keys[row] // line - x * lines


def _dual_kernel(_: str) -> Any:
    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (), worker)
        sides, lines, line = vector_at(args.sides, 0), args.sizes[1], args.sizes[2]

        slab = claim_task(job)
        while slab >= 0:
            first, end = args.slab_rows[slab], args.slab_rows[slab + 1]
            for word in range(WIDTH * (end - first)):
                args.sums[word] = 0
            _add_crossings(args, slab)
            low, high = args.slab_layers[slab], args.slab_layers[slab + 1]
            for shape in range(len(args.first_layers)):
                if (args.first_layers[shape] < high) & (args.last_layers[shape] >= low):
                    _add_shape(args, slab, shape)
            for row in range(first, end):
                point = least_point(args.sums, WIDTH * (row - first), sides, args.weights[1])
                rest, z = divmod(args.keys[row], line)
                cell = rest // lines, rest % lines, z
                for axis in range(3):
                    args.coords[3 * row + axis] = cell[axis]
                    args.dual_vertices[3 * row + axis] = point[axis]
            slab = finish_task(job)

    return kernel
