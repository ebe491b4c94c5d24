"""Where the grid's lines cross triangles."""

from typing import Any, NamedTuple

import numba
import numpy as np

from ..arguments import Int32Array, Int64Array
from ..jobs import Job, claim_task, claim_worker, finish_task, unpack
from ..threads import Threads
from . import TASKS, Float64Array, mesh_kernel
from .shapes import Vector, cell_of, corners_of

RowEnd = tuple[float, float]  # The (u, depth) at which a row meets a triangle's side.


class Crossings(NamedTuple):
    """Each crossing of a triangle by a voxel's edge."""

    edges: np.ndarray  # 4 * the key of the lowest of the four voxels about the edge + its axis.
    depths: np.ndarray  # How far along the edge.
    faces: np.ndarray


class _Arguments(NamedTuple):
    points: Float64Array
    faces: Int32Array
    sizes: Int64Array
    slots: Int64Array  # Where each task writes next. With no room to write in, it only counts.
    edges: Int64Array
    depths: Float64Array
    crossed_faces: Int32Array


def count_crossings(
    threads: Threads, points: np.ndarray, faces: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """How many crossings each task will find."""
    counts = np.zeros(4 * TASKS, np.int64)
    _scan(threads, points, faces, sizes, counts, 0)
    return counts


def find_crossings(
    threads: Threads, points: np.ndarray, faces: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> Crossings:
    """The crossings that were counted, in the order of their faces."""
    return _scan(threads, points, faces, sizes, counts.cumsum() - counts, int(counts.sum()))


def _scan(
    threads: Threads,
    points: np.ndarray,
    faces: np.ndarray,
    sizes: np.ndarray,
    slots: np.ndarray,
    room: int,
) -> Crossings:
    found = Crossings(np.empty(room, np.int64), np.empty(room), np.empty(room, np.int32))
    arguments = _Arguments(points, faces, sizes, slots, *found)
    Job(mesh_kernel(_crossing_kernel), len(slots), threads.size(), arguments).run(threads)
    return found


@numba.njit
def _at_row(low: Vector, high: Vector, v: int) -> RowEnd:
    """Both triangles on a side get the same bits, so no line slips by."""
    if v == high[1]:
        return high[0], high[2]
    rise, span = v - low[1], high[1] - low[1]
    return low[0] + rise * (high[0] - low[0]) / span, low[2] + rise * (high[2] - low[2]) / span


@numba.njit
def _by_row(a: Vector, b: Vector, c: Vector) -> tuple[Vector, Vector, Vector]:
    a, b = (a, b) if a[1] <= b[1] else (b, a)
    b, c = (b, c) if b[1] <= c[1] else (c, b)
    return (a, b, c) if a[1] <= b[1] else (b, a, c)


@numba.njit
def _depth_at(left: RowEnd, right: RowEnd, i: int) -> float:
    """Where line i + 1 crosses a row. Rounding keeps this monotonic in i."""
    return left[1] + (i + 1 - left[0]) * (right[1] - left[1]) / (right[0] - left[0])


@numba.njit
def _side(left: RowEnd, right: RowEnd, i: int, size: int) -> int:
    """-1 before a row enters the grid's depth, 0 within it, and 1 after it has left."""
    depth = _depth_at(left, right, i)
    side = int(depth >= size) - int(depth <= -1)
    return side if right[1] >= left[1] else -side


@numba.njit
def _first_on(side: int, left: RowEnd, right: RowEnd, first: int, end: int, size: int) -> int:
    """The first i of a range that is on that `_side`, or a later one."""
    while first < end:
        middle = (first + end) // 2
        if _side(left, right, middle, size) < side:
            first = middle + 1
        else:
            end = middle
    return first


@numba.njit
def _crossed_lines(left: RowEnd, right: RowEnd, last: int, size: int) -> tuple[int, int]:
    """The range of i at which a row is within the grid, found without visiting each."""
    first, end = cell_of(left[0], 0, last), cell_of(right[0], 0, last)
    if 0 <= left[1] <= size - 1 and 0 <= right[1] <= size - 1:
        return first, end
    return _first_on(0, left, right, first, end, size), _first_on(1, left, right, first, end, size)


def _crossing_kernel(_: str) -> Any:
    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (), worker)
        sizes, count, tasks = args.sizes, len(args.faces) // 3, len(args.slots)
        pitches = sizes[1] * sizes[2], sizes[2], np.int64(1)

        task = claim_task(job)
        while task >= 0:
            slot = args.slots[task]
            for face in range(task * count // tasks, (task + 1) * count // tasks):
                a, b, c = corners_of(args.points, args.faces, face)
                for axis in range(3):
                    # Turned so that a corner reads (u, v, depth), with the lines along the depth.
                    a, b, c = (a[1], a[2], a[0]), (b[1], b[2], b[0]), (c[1], c[2], c[0])
                    u, v = (axis + 1) % 3, (axis + 2) % 3
                    low, middle, high = _by_row(a, b, c)
                    last_u, last_v = sizes[u] - 1, sizes[v] - 1
                    for j in range(cell_of(low[1], 0, last_v), cell_of(high[1], 0, last_v)):
                        side = (low, middle) if j + 1 <= middle[1] else (middle, high)
                        left, right = _at_row(side[0], side[1], j + 1), _at_row(low, high, j + 1)
                        if left[0] > right[0]:
                            left, right = right, left
                        first, end = _crossed_lines(left, right, last_u, sizes[axis])
                        if len(args.edges) == 0:
                            slot += end - first
                            continue
                        for i in range(first, end):
                            depth = _depth_at(left, right, i)
                            k = int(depth)
                            key = i * pitches[u] + j * pitches[v] + k * pitches[axis]
                            args.edges[slot], args.depths[slot] = 4 * key + axis, depth - k
                            args.crossed_faces[slot] = face
                            slot += 1
            args.slots[task] = slot
            task = finish_task(job)

    return kernel
