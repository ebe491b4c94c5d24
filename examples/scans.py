"""Points for the examples: read from a file, or generated."""

from pathlib import Path

import numpy as np

_MESH_SAMPLES = 200_000


def read_points(path: Path) -> np.ndarray:
    """The (N, 3) float64 positions in a LAS or LAZ scan, a point cloud, or a mesh's surface."""
    try:
        points = _read_scan(path) if path.suffix.lower() in (".las", ".laz") else _read_mesh(path)
    except Exception as error:  # Each reader has errors of its own.
        raise SystemExit(f"Cannot read {path}: {error}") from error
    points = points[np.isfinite(points).all(1)]
    if len(points) == 0:
        raise SystemExit(f"{path} holds no points.")
    return points


def _read_scan(path: Path) -> np.ndarray:
    import laspy

    return np.asarray(laspy.read(path).xyz)


def _read_mesh(path: Path) -> np.ndarray:
    import trimesh

    shape = trimesh.load(path)
    if isinstance(shape, trimesh.Scene):
        if shape.is_empty:
            return np.empty((0, 3))
        shape = shape.to_geometry()
    if len(getattr(shape, "faces", ())):
        return np.asarray(trimesh.sample.sample_surface(shape, _MESH_SAMPLES, seed=0)[0])
    return np.asarray(shape.vertices)


def generate_scene(seed: int = 0, side: float = 50) -> tuple[np.ndarray, np.ndarray]:
    """A square of rolling ground, roofs and trees as seen from the air, and its LAS classes."""
    rng, area = np.random.default_rng(seed), side * side
    xy = rng.uniform(0, side, (int(24 * area), 2))
    z, classes = np.sin(xy[:, 0] / 8) + np.cos(xy[:, 1] / 11), np.full(len(xy), 2)
    for centre in rng.uniform(0, side, (1 + int(area / 400), 2)):
        roof = (abs(xy - centre) < rng.uniform(3, 6, 2)).all(1)
        z[roof] = rng.uniform(6, 12) - rng.uniform(0, 0.6) * abs(xy[roof, 0] - centre[0])
        classes[roof] = 6
    centres = rng.uniform((0, 0, 5), (side, side, 10), (1 + int(area / 150), 3))
    trees = rng.normal(centres, 1.0, (800, *centres.shape)).reshape(-1, 3)
    points = np.concatenate([np.column_stack([xy, z]), trees])
    return points, np.concatenate([classes, np.full(len(trees), 5)])
