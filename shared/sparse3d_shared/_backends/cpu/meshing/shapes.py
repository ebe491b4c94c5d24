"""Triangles, segments and unit cubes. A vector is a tuple, which stays in registers."""

import math

import numba
import numpy as np

Vector = tuple[float, float, float]

# Corners on one line give a cross product this small, relative to their sides, by rounding alone.
_COLLINEAR = 1e-12


@numba.njit(inline="always")
def vector_at(values: np.ndarray, row: int) -> Vector:
    return values[3 * row], values[3 * row + 1], values[3 * row + 2]


@numba.njit
def corners_of(points: np.ndarray, faces: np.ndarray, face: int) -> tuple[Vector, Vector, Vector]:
    a, b, c = vector_at(faces, face)
    return vector_at(points, int(a)), vector_at(points, int(b)), vector_at(points, int(c))


@numba.njit
def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@numba.njit
def times(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@numba.njit
def scaled(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@numba.njit
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@numba.njit
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@numba.njit
def cell_of(position: float, low: int, high: int) -> int:
    """The cell that holds a position, clamped before it can overflow an integer."""
    return math.floor(min(max(position, low), high))


@numba.njit
def normal_of(a: Vector, b: Vector, c: Vector, sides: Vector) -> Vector:
    """The n for which `dot(n, p - a)` is p's true distance from the plane; 0 without a plane."""
    first, second = times(minus(b, a), sides), times(minus(c, b), sides)
    normal = cross(first, second)
    squared = dot(normal, normal)
    if squared <= _COLLINEAR**2 * dot(first, first) * dot(second, second):
        return 0.0, 0.0, 0.0
    return times(scaled(normal, 1 / math.sqrt(squared)), sides)


@numba.njit
def extent_in_layer(a: Vector, b: Vector, c: Vector, x: int) -> tuple[float, float, float, float]:
    """The least and greatest y, then z, of the triangle between x and x + 1."""
    y_low = z_low = math.inf
    y_high = z_high = -math.inf
    for _ in range(3):
        start, end = (a, b) if a[0] <= b[0] else (b, a)
        if start[0] <= x + 1 and end[0] >= x:
            step = minus(end, start)
            enter = (x - start[0]) / step[0] if start[0] < x else 0.0
            leave = (x + 1 - start[0]) / step[0] if end[0] > x + 1 else 1.0
            for share in (enter, leave):
                y, z = start[1] + share * step[1], start[2] + share * step[2]
                y_low, y_high = min(y_low, y), max(y_high, y)
                z_low, z_high = min(z_low, z), max(z_high, z)
        a, b, c = b, c, a
    return y_low, y_high, z_low, z_high


@numba.njit
def _separates(axis: Vector, first: Vector, second: Vector) -> bool:
    """Whether both points lie to one side of the unit cube at the origin, seen along `axis`."""
    low = min(axis[0], 0.0) + min(axis[1], 0.0) + min(axis[2], 0.0)
    high = max(axis[0], 0.0) + max(axis[1], 0.0) + max(axis[2], 0.0)
    one, other = dot(axis, first), dot(axis, second)
    return min(one, other) > high or max(one, other) < low


@numba.njit
def triangle_meets_cube(a: Vector, b: Vector, c: Vector) -> bool:
    """For the closed unit cube at the origin, given that the triangle's bounds meet it."""
    if _separates(cross(minus(b, a), minus(c, b)), a, a):
        return False
    for _ in range(3):
        x, y, z = minus(b, a)
        if (
            _separates((0.0, -z, y), a, c)
            or _separates((z, 0.0, -x), a, c)
            or _separates((-y, x, 0.0), a, c)
        ):
            return False
        a, b, c = b, c, a
    return True


@numba.njit
def _stay(start: float, end: float) -> tuple[float, float]:
    """When a point that moves from `start` to `end` enters the cell [0, 1), and when it leaves."""
    is_rising = end > start
    enter = -math.inf if 0 <= start < 1 else ((0 if is_rising else 1) - start) / (end - start)
    leave = math.inf if 0 <= end < 1 else ((1 if is_rising else 0) - start) / (end - start)
    return enter, leave


@numba.njit
def segment_passes_cube(start: Vector, end: Vector) -> bool:
    """For the unit cube at the origin, given that the segment's bounds meet it.

    A segment goes from cube to cube through their faces. At a cube's edge it steps along z, then
    y, then x.
    """
    x, y, z = _stay(start[0], end[0]), _stay(start[1], end[1]), _stay(start[2], end[2])
    enters_in_time = x[0] < y[1] and x[0] < z[1] and y[0] < z[1]
    return enters_in_time and y[0] <= x[1] and z[0] <= x[1] and z[0] <= y[1]
