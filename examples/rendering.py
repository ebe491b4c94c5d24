"""Grey pictures of triangles, through a depth buffer in NumPy, so that no display is needed."""

from collections.abc import Sequence

import numpy as np

PIXELS = 800
_CHUNK = 1 << 20  # Candidate pixels at a time.
_SHADES = 256
# Rows: the picture's right, its down, and the way to the viewer. Columns: right, up and front.
_VIEW = np.array([[0.8, 0, -0.6], [0.168, -0.96, 0.224], [0.576, 0.28, 0.768]])
_LIGHT = np.array([-0.28, -0.64, 0.71])


def cube_sides(coords: np.ndarray) -> np.ndarray:
    """The (6N, 3, 3) corners of triangles on the three high sides of voxels, which are seen."""
    top = np.array([[[1, 0, 0], [1, 1, 0], [1, 1, 1]], [[1, 0, 0], [1, 1, 1], [1, 0, 1]]], np.int8)
    sides = np.concatenate([np.roll(top, axis, 2) for axis in range(3)])
    return (coords.astype(np.float32)[:, None, None] + sides).reshape(-1, 3, 3)


def render(scenes: Sequence[np.ndarray], up: int) -> list[np.ndarray]:
    """An image of each (F, 3, 3) array of corners, all through one camera that sees the first."""
    view = np.roll(_VIEW, up - 1, 1).T
    seen = scenes[0].reshape(-1, 3) @ view
    centre = (seen.min(0) + seen.max(0)) / 2
    zoom = 0.92 * PIXELS / (np.ptp(seen[:, :2], axis=0).max() or 1)
    images = []
    for corners in scenes:
        nearest = np.full(PIXELS * PIXELS, np.iinfo(np.int64).min + _SHADES - 1)
        for start in range(0, len(corners), _CHUNK // 8):
            some = corners[start : start + _CHUNK // 8]
            _paint(nearest, (some @ view - centre) * zoom + PIXELS / 2)
        images.append((nearest % _SHADES).reshape(PIXELS, PIXELS) / (_SHADES - 1))
    return images


def _paint(nearest: np.ndarray, corners: np.ndarray) -> None:
    """Keep each pixel's greatest depth, with its shade in the low digits."""
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    corners, normals = corners[normals[:, 2] != 0], normals[normals[:, 2] != 0]
    # Lit from the viewer's side, whichever way a triangle is wound.
    light = normals @ _LIGHT * np.sign(normals[:, 2]) / np.linalg.norm(normals, axis=1)
    shades = (_SHADES * (0.2 + 0.7 * light.clip(0))).astype(np.int64)
    low = np.ceil(corners[..., :2].min(1)).clip(0, PIXELS).astype(np.int64)
    spans = np.floor(corners[..., :2].max(1) + 1).clip(0, PIXELS).astype(np.int64) - low
    counts = spans.prod(1)
    ends = counts.cumsum()
    for start in range(0, int(counts.sum()), _CHUNK):
        candidates = np.arange(start, min(start + _CHUNK, ends[-1]))
        face = np.searchsorted(ends, candidates, "right")
        pixel = low[face] + np.stack(np.divmod(ends[face] - 1 - candidates, spans[face, 1]), 1)
        x, y = (corners[face, :, :2] - pixel[:, None]).T
        weights = (x[[1, 2, 0]] * y[[2, 0, 1]] - x[[2, 0, 1]] * y[[1, 2, 0]]) / normals[face, 2]
        inside = (weights >= -1e-6).all(0)
        depths = (weights.T[inside] * corners[face[inside], :, 2]).sum(1)
        values = (depths * 1024).astype(np.int64) * _SHADES + shades[face[inside]]
        np.maximum.at(nearest, pixel[inside] @ [1, PIXELS], values)
