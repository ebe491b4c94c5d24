"""Fewer triangles, through the optional package fast-simplification."""

import threading
import warnings

import numpy as np

from sparse3d_shared._ops.meshes.triangles import odd_edges

_one_at_a_time = threading.Lock()  # The package keeps its mesh in a global.
_ROUND = 3  # By what factor a round reduces the faces.
_FIN_DEPTH = 3  # How many rows of a fin's faces a round removes.


def simplified(
    points: np.ndarray, faces: np.ndarray, target: int, verbose: bool
) -> tuple[np.ndarray, np.ndarray]:
    try:
        import fast_simplification
    except ImportError as error:
        raise ImportError(
            f"Simplifying {len(faces):,} faces to {target:,} needs fast-simplification, from "
            "sparse3d's extra `simplify`. Install it with: pip install fast-simplification"
        ) from error
    # The simplifier's thresholds are absolute lengths, so scale the mesh to a unit cube.
    low, size = points.min(0), np.ptp(points, axis=0).max() or 1.0
    points = (points - low) / size
    while (before := len(faces)) > target:
        goal = max(target, before // _ROUND)
        faces = _without_fins(points, faces, goal)
        with _one_at_a_time:
            points, faces = fast_simplification.simplify(
                points, faces, target_count=min(goal, len(faces)), verbose=verbose
            )
        if len(faces) > max(target, 0.99 * before):
            warnings.warn(
                f"Simplifying stopped at {len(faces):,} faces, above the target of {target:,}: "
                "hardly any other edge can be collapsed.",
                stacklevel=3,
            )
            break
    return points * size + low, faces


def _without_fins(points: np.ndarray, faces: np.ndarray, goal: int) -> np.ndarray:
    """Drop small flaps on a surface, which a dual grid has where an edge is crossed twice.

    The simplifier cannot collapse them, and would take what they cost out of the rest of the shape.
    """
    sample = faces[:: 1 + len(faces) // 100_000]
    mean_area_at_goal = _areas(points, sample).mean() * len(faces) / goal
    for _ in range(_FIN_DEPTH):
        boundary, crowded = odd_edges(faces)
        is_crowded = np.bincount(crowded.ravel(), minlength=len(points)) > 0
        rows = np.flatnonzero(is_crowded[faces].any(1))
        corners = np.sort(faces[rows]).astype(np.int64)
        sides = corners[:, [[0, 1], [1, 2], [0, 2]]]
        is_fin = _has_side(sides, boundary) & _has_side(sides, crowded)
        is_fin &= _areas(points, corners) < mean_area_at_goal
        # A flap that has been folded flat is one face twice.
        is_repeat = np.ones(len(rows), bool)
        is_repeat[np.unique(corners, axis=0, return_index=True)[1]] = False
        if not 0 < len(dropped := rows[is_fin | is_repeat]) < len(faces):
            break
        faces = np.delete(faces, dropped, 0)
    return faces


def _has_side(sides: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.isin(sides @ [1 << 32, 1], edges @ [1 << 32, 1]).sum(1) > 0


def _areas(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    a, b, c = points[faces.T]
    return np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2
