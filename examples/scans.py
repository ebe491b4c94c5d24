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


def generate_points(seed: int = 0) -> np.ndarray:
    """A 50 m square of rolling ground with flat roofs and round trees, as seen from the air."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 50, (60_000, 2))
    z = np.sin(xy[:, 0] / 8) + np.cos(xy[:, 1] / 11)
    for centre in rng.uniform(5, 45, (4, 2)):
        z[(abs(xy - centre) < rng.uniform(3, 6, 2)).all(1)] = rng.uniform(6, 12)
    trees = [rng.normal((*centre, 6), 1.2, (1000, 3)) for centre in rng.uniform(3, 47, (12, 2))]
    return np.concatenate([np.column_stack([xy, z]), *trees])
