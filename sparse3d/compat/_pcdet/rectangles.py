"""Overlap and suppression of rotated rectangles: float64 rows of (x, y, length, width, angle)."""

import numpy as np

_PAIRS_PER_STEP = 1 << 12  # Keeps the temporaries in cache.
_TESTS_PER_STEP = 1 << 20
_SUPPRESSION_BLOCK = 64
# Of a rectangle's area. Less is rounding, and callers compare the result with zero.
_NOISE = 1e-14
_LEAST_UNION = 1e-8
# Anticlockwise, and back to the first.
_CORNERS = np.array([[1, -1, -1, 1, 1], [1, 1, -1, -1, 1]])[:, :, None] / 2


def paired_overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that each row of `a` shares with that row of `b`."""
    areas, rows = np.zeros(len(a)), np.flatnonzero(_is_solid(a) & _is_solid(b))
    areas[rows] = _listed_overlaps(a, b, rows, rows)
    return areas


def all_overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The area that each row of `a` shares with each row of `b`."""
    areas, (rows, columns) = np.zeros((len(a), len(b))), _near_pairs(_bounds(a), _bounds(b))
    areas[rows, columns] = _listed_overlaps(a, b, rows, columns)
    return areas


def area(rectangles: np.ndarray) -> np.ndarray:
    return np.where(_is_solid(rectangles), rectangles.T[2:4], 0).prod(0)


def over_union(shared: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of shapes with these areas."""
    return shared / np.maximum(first + second - shared, _LEAST_UNION)


def survivors(rectangles: np.ndarray, threshold: float) -> np.ndarray:
    """The rows whose IoU with no earlier survivor exceeds `threshold`, compared in float32."""
    waiting = np.arange(len(rectangles))
    if threshold < 0 or len(waiting) == 0:
        return waiting[:1]
    bounds, areas = _bounds(rectangles), area(rectangles)

    def clashes(earlier: np.ndarray, later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = _near_pairs(bounds[:, earlier], bounds[:, later])
        first, second = earlier[rows], later[columns]
        # The overlap fits in each rectangle and in both bounds, which rules out most pairs.
        a, b = bounds.take(first, 1), bounds.take(second, 1)
        boxed = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).prod(0)
        sizes = areas[first], areas[second]
        ceiling = over_union(np.minimum(boxed, np.minimum(*sizes)), *sizes)
        possible = np.flatnonzero((first < second) & (ceiling >= threshold))
        rows, columns, first, second = (each[possible] for each in (rows, columns, first, second))
        shared = _listed_overlaps(rectangles, rectangles, first, second)
        ious = over_union(shared, areas[first], areas[second])
        exceeds = ious.astype(np.float32) > np.float32(threshold)
        return rows[exceeds], columns[exceeds]

    # Settle a block within itself. Only its survivors meet the rest, and thin them out.
    kept = []
    while len(waiting):
        block, waiting = waiting[:_SUPPRESSION_BLOCK], waiting[_SUPPRESSION_BLOCK:]
        alive = [True] * len(block)
        for row, column in np.transpose(clashes(block, block)).tolist():
            alive[column] &= not alive[row]
        kept.append(block[alive])
        waiting = np.delete(waiting, clashes(kept[-1], waiting)[1])
    return np.concatenate(kept)


def _is_solid(rectangles: np.ndarray) -> np.ndarray:
    """Any other rectangle overlaps nothing."""
    return np.isfinite(rectangles).all(1) & (rectangles[:, 2:4] > 0).all(1)


def _bounds(rectangles: np.ndarray) -> np.ndarray:
    """The (4, N) least x and y and greatest x and y; NaN, which is near nothing, unless solid."""
    x, y, length, width, angle = np.where(_is_solid(rectangles), rectangles.T, np.nan)
    cos, sin = np.abs(np.cos(angle)) / 2, np.abs(np.sin(angle)) / 2
    reach_x, reach_y = length * cos + width * sin, length * sin + width * cos
    return np.stack([x - reach_x, y - reach_y, x + reach_x, y + reach_y])


def _near_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs whose bounds overlap, in row-major order."""
    count, b = max(b.shape[1], 1), np.ascontiguousarray(b)
    step, pairs = max(_TESTS_PER_STEP // count, 1), [np.zeros(0, np.int64)]
    for start in range(0, a.shape[1], step):
        left, low, right, high = a[:, start : start + step, None]
        near = (left < b[2]) & (low < b[3]) & (right > b[0]) & (high > b[1])
        pairs.append(np.flatnonzero(near) + start * count)
    return np.divmod(np.concatenate(pairs), count)


def _listed_overlaps(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    areas = np.empty(len(rows))
    for start in range(0, len(rows), _PAIRS_PER_STEP):
        step = slice(start, start + _PAIRS_PER_STEP)
        areas[step] = _overlaps(a[rows[step]].T, b[columns[step]].T)
    return areas


def _overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Clamping b's outline into a leaves the outline of their overlap, whose area is ∮ x dy.

    That is continuous in every corner, so shared edges and corners need no cases of their own.
    """
    # Work in the smaller one's frame, where rounding is in proportion to its area.
    is_smaller = a[2] * a[3] <= b[2] * b[3]
    a, b = np.where(is_smaller, a, b), np.where(is_smaller, b, a)
    centre_x, centre_y = turned(b[0] - a[0], b[1] - a[1], -a[4])
    xs, ys = turned(_CORNERS[0] * b[2], _CORNERS[1] * b[3], b[4] - a[4])
    xs, ys, half_length, half_width = xs + centre_x, ys + centre_y, a[2] / 2, a[3] / 2

    # The stretch of each edge that lies within a's width.
    heights, rise, run = (
        np.clip(ys, -half_width, half_width),
        np.diff(ys, axis=0),
        np.diff(xs, axis=0),
    )
    climb = np.diff(heights, axis=0)
    rise[climb == 0] = 1
    ends = [xs[:-1] + run * ((y - ys[:-1]) / rise) for y in (heights[:-1], heights[1:])]
    shared = (climb * _mean_clamped(np.minimum(*ends), np.maximum(*ends), half_length)).sum(0)
    whole = a[2] * a[3]
    return np.where(shared > _NOISE * whole, np.minimum(shared, whole), 0)


def _mean_clamped(low: np.ndarray, high: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The mean of `clip(x, -limit, limit)` for x from `low` to `high`."""
    first, last = np.clip(low, -limit, limit), np.clip(high, -limit, limit)
    below = np.minimum(high, -limit) - np.minimum(low, -limit)
    above = np.maximum(high, limit) - np.maximum(low, limit)
    span = below + (last - first) + above
    integral = (above - below) * limit + (last - first) * (first + last) / 2
    return np.divide(integral, span, out=first, where=span > 0)


def turned(x: np.ndarray, y: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Anticlockwise about the origin."""
    cos, sin = np.cos(angle), np.sin(angle)
    return x * cos - y * sin, x * sin + y * cos
