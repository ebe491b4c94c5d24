"""Points for the examples: read from a file, or generated."""

import re
from pathlib import Path

import numpy as np

_MESH_SAMPLES = 200_000
_AXES = {"easting": "x", "northing": "y", "elevation": "z", "height": "z"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)


def read_points(path: Path) -> np.ndarray:
    """The (N, 3) float64 positions in a scan, a point cloud, or a mesh's surface."""
    try:
        points = _READERS.get(path.suffix.lower(), _read_mesh)(path).astype(np.float64)
    except Exception as error:  # Each reader has errors of its own.
        raise SystemExit(f"Cannot read {path}: {error}") from error
    points = points[np.isfinite(points).all(1)]
    if len(points) == 0:
        raise SystemExit(f"{path} holds no points.")
    return points


def _read_scan(path: Path) -> np.ndarray:
    import laspy

    return np.asarray(laspy.read(path).xyz)


def _read_sweep(path: Path) -> np.ndarray:
    """Rows of float32: four values in KITTI's files, and five in nuScenes's."""
    columns = 5 if path.name.lower().endswith(".pcd.bin") else 4
    if path.stat().st_size % (4 * columns):
        raise ValueError(f"it must hold whole rows of {columns} float32 values, x, y and z first.")
    return np.fromfile(path, "<f4").reshape(-1, columns)[:, :3]


def _read_array(path: Path) -> np.ndarray:
    array = np.load(path)
    if array.dtype.names:
        return np.column_stack([array[axis].ravel() for axis in "xyz"])
    if array.ndim != 2 or array.shape[1] < 3 or array.shape[0] <= 4 < array.shape[1] // 4:
        raise ValueError(f"it must have a row of x, y, z, ... for each point, got {array.shape}.")
    return array[:, :3]


def _read_pcd(path: Path) -> np.ndarray:
    import pypcd4

    cloud = pypcd4.PointCloud.from_path(path)
    if len(points := cloud.numpy(("x", "y", "z"))) != cloud.metadata.points:
        raise ValueError(f"it holds {len(points)} of {cloud.metadata.points} points.")
    return points


def _read_text(path: Path) -> np.ndarray:
    """The columns that a header names x, y and z, or else the first three."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = [line for line in text.splitlines() if line.strip(" \t,;")]
    start = next((number for number, line in enumerate(lines) if _is_row(line)), None)
    if start is None:
        raise ValueError("it must be UTF-8 text with a line of x, y, z, ... for each point.")
    rows = lines[start:]
    if path.suffix.lower() == ".pts":  # Each of its scans starts with a count of the points.
        rows = [row for row in rows[:-1] if not row.strip().isdigit()] + rows[-1:]
    first = rows[0].partition("#")[0]
    delimiter = _delimiter_of(first, ";,")
    # A comment or a count may come between the header and the rows.
    named = (_named_columns(line, len(first.split(delimiter))) for line in reversed(lines[:start]))
    columns = next(filter(None, named), [0, 1, 2])
    return np.loadtxt(rows, delimiter=delimiter, usecols=columns, quotechar='"', ndmin=2)


def _delimiter_of(line: str, choices: str) -> str | None:
    return next((choice for choice in choices if choice in line), None)


def _named_columns(header: str, count: int) -> list[int] | None:
    """Where this line puts x, y and z among `count` columns, if it names them."""
    header = re.sub(r"\(.*?\)|\[.*?\]", "", header.lower().lstrip("#/ "))
    for delimiter in (_delimiter_of(header, ";,\t"), None):
        names = [name.strip('" \t') for name in header.split(delimiter)]
        axes = [_AXES.get(name, name) for name in names]
        if not set("xyz") <= set(axes):
            continue
        # A column that is called z comes before one that is called height.
        columns = [(names if axis in names else axes).index(axis) for axis in "xyz"]
        if delimiter or len(names) == count or max(columns) == 2:
            return columns
        if len(names) - min(columns) == count:  # As in "columns: x y z intensity".
            return [column - min(columns) for column in columns]
        raise ValueError(f"its header {header!r} must have one name for each column.")
    return None


def _is_row(line: str) -> bool:
    """Whether it is mostly numbers, or starts with three. A damaged row is still no header."""
    fields = re.findall(r'[^\s,;"]+', line.partition("#")[0])
    is_number = [bool(_NUMBER.fullmatch(field)) for field in fields]
    return len(fields) >= 3 and (all(is_number[:3]) or 2 * sum(is_number) > len(fields))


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


_READERS = {
    **dict.fromkeys((".las", ".laz"), _read_scan),
    **dict.fromkeys((".txt", ".xyz", ".csv", ".pts", ".asc"), _read_text),
    ".bin": _read_sweep,
    ".npy": _read_array,
    ".pcd": _read_pcd,
}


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
