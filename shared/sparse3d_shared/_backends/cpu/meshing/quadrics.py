"""Sums of squared distances within a voxel, and the point of the voxel where one is least.

A voxel's energy at p is `p @ A @ p - 2 * b @ p` and a constant, with p measured from its own low
corner, so that precision does not depend on where the voxel lies.
"""

import itertools
import math

import numba
import numpy as np

from .shapes import Vector, dot, minus, scaled, times, vector_at

# A voxel's sums: A's upper triangle, b, the total of its crossings, and their number.
_XX, _XY, _XZ, _YY, _YZ, _ZZ, _B, _TOTAL, _COUNT, WIDTH = 0, 1, 2, 3, 4, 5, 6, 9, 12, 13

# Each coordinate is held at 0 or 1, or is free: the inside, 6 faces, 12 edges and 8 corners.
_FREE = -1.0
_PLACES = np.array(
    sorted(itertools.product((_FREE, 0.0, 1.0), repeat=3), key=lambda held: -held.count(_FREE))
).ravel()


@numba.njit
def add_plane(sums: np.ndarray, at: int, normal: Vector, point: Vector, weight: float) -> None:
    x, y, z = scaled(normal, weight)
    offset = dot(normal, point)
    sums[at + _XX] += x * normal[0]
    sums[at + _XY] += x * normal[1]
    sums[at + _XZ] += x * normal[2]
    sums[at + _YY] += y * normal[1]
    sums[at + _YZ] += y * normal[2]
    sums[at + _ZZ] += z * normal[2]
    sums[at + _B] += x * offset
    sums[at + _B + 1] += y * offset
    sums[at + _B + 2] += z * offset


@numba.njit
def add_crossing(sums: np.ndarray, at: int, normal: Vector, point: Vector) -> None:
    add_plane(sums, at, normal, point, 1.0)
    sums[at + _TOTAL] += point[0]
    sums[at + _TOTAL + 1] += point[1]
    sums[at + _TOTAL + 2] += point[2]
    sums[at + _COUNT] += 1


@numba.njit
def _add_point(sums: np.ndarray, at: int, point: Vector, sides: Vector, weight: float) -> None:
    x, y, z = scaled(times(sides, sides), weight)
    sums[at + _XX] += x
    sums[at + _YY] += y
    sums[at + _ZZ] += z
    sums[at + _B] += x * point[0]
    sums[at + _B + 1] += y * point[1]
    sums[at + _B + 2] += z * point[2]


@numba.njit
def add_line(
    sums: np.ndarray, at: int, start: Vector, end: Vector, sides: Vector, weight: float
) -> None:
    """The squared distance from a point on the line, less its part along the line."""
    step = times(minus(end, start), sides)
    _add_point(sums, at, start, sides, weight)
    add_plane(sums, at, times(step, sides), start, -weight / dot(step, step))


@numba.njit(error_model="numpy")
def _least_at(rows: tuple[Vector, Vector, Vector], b: Vector, held: Vector) -> Vector:
    """The minimiser with some coordinates held, by elimination, which suits a nearly singular A."""
    free = 1.0 * (held[0] == _FREE), 1.0 * (held[1] == _FREE), 1.0 * (held[2] == _FREE)
    base = max(held[0], 0.0), max(held[1], 0.0), max(held[2], 0.0)
    # A held coordinate's equation becomes `step = 0`.
    x, y, z = times(minus(b, (dot(rows[0], base), dot(rows[1], base), dot(rows[2], base))), free)
    xy, xz = rows[0][1] * free[0] * free[1], rows[0][2] * free[0] * free[2]
    by_xx = 1 / rows[0][0]
    yz = rows[1][2] * free[1] * free[2] - xy * xz * by_xx
    by_yy = 1 / (rows[1][1] - xy * xy * by_xx)
    y -= xy * by_xx * x
    z = (z - xz * by_xx * x - yz * by_yy * y) / (rows[2][2] - xz * xz * by_xx - yz * yz * by_yy)
    y = (y - yz * z) * by_yy
    x = (x - xy * y - xz * z) * by_xx
    return base[0] + x, base[1] + y, base[2] + z


@numba.njit
def _pushes_outward(held: float, slope: float) -> bool:
    return held == _FREE or (slope <= 0 if held else slope >= 0)


@numba.njit(error_model="numpy")
def least_point(sums: np.ndarray, at: int, sides: Vector, regularization: float) -> Vector:
    """Where in the closed voxel its energy is least, with a pull to the mean of its crossings."""
    count = sums[at + _COUNT]
    mean = scaled((sums[at + _TOTAL], sums[at + _TOTAL + 1], sums[at + _TOTAL + 2]), 1 / count)
    _add_point(sums, at, mean, sides, regularization * count)
    rows = (
        (sums[at + _XX], sums[at + _XY], sums[at + _XZ]),
        (sums[at + _XY], sums[at + _YY], sums[at + _YZ]),
        (sums[at + _XZ], sums[at + _YZ], sums[at + _ZZ]),
    )
    b = sums[at + _B], sums[at + _B + 1], sums[at + _B + 2]
    best, least = (0.5, 0.5, 0.5), math.inf
    for place in range(len(_PLACES) // 3):
        held = vector_at(_PLACES, place)
        point = _least_at(rows, b, held)
        if not (0 <= point[0] <= 1 and 0 <= point[1] <= 1 and 0 <= point[2] <= 1):
            continue
        slope = minus((dot(rows[0], point), dot(rows[1], point), dot(rows[2], point)), b)
        # The energy is convex, so a point from which no move helps is the answer.
        if (
            _pushes_outward(held[0], slope[0])
            and _pushes_outward(held[1], slope[1])
            and _pushes_outward(held[2], slope[2])
        ):
            return point
        energy = dot(point, minus(slope, b))
        if energy < least:
            best, least = point, energy
    return best
