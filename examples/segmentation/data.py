"""Classified LAS and LAZ tiles as NumPy batches, for both frameworks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import laspy
import numpy as np

import sparse3d_shared
from examples.segmentation import las
from examples.segmentation.survey import Survey

# The LAS classification codes of each class. Predictions are written with the last.
CLASSES = {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}
FEATURES = 6
IGNORED = -1


@dataclass(frozen=True)
class Tile:
    name: str
    points: np.ndarray  # (P, 3) metres from the tile's centre, and above its ground.
    echoes: np.ndarray  # (P, 3) intensity and return attributes.
    labels: np.ndarray  # (P,) class numbers, or IGNORED.


@dataclass(frozen=True)
class Voxels:
    feats: np.ndarray  # (N, FEATURES)
    coords: np.ndarray  # (N, 4)
    class_counts: np.ndarray  # (N, classes) labelled points in each voxel.
    voxel_of_point: np.ndarray

    @classmethod
    def from_sums(
        cls, sums: np.ndarray, coords: np.ndarray, voxel_of_point: np.ndarray
    ) -> "Voxels":
        return cls(sums[:, :FEATURES] / sums[:, :1], coords, sums[:, FEATURES:], voxel_of_point)


def read_scan(path: Path) -> Any:
    header = las.read_header(path)
    (points,) = las.read_chunks(path, header.point_count)
    return laspy.LasData(header, points)


def labels_of(points: Any) -> np.ndarray:
    labels = np.full(len(points), IGNORED)
    for label, codes in enumerate(CLASSES.values()):
        labels[np.isin(points.classification, codes)] = label
    return labels


def surveyed(name: str, points: Any, survey: Survey) -> Tile:
    """Some or all of a scan's points, as a tile."""
    return Tile(name, survey.points(points), survey.echoes(points), labels_of(points))


def as_tile(name: str, scan: Any, heights: str = "terrain", unit: str | None = None) -> Tile:
    return surveyed(name, scan.points, Survey(name, scan.header, [scan.points], heights, unit))


def read_folder(
    folder: Path, hold_out: list[str] | None, heights: str = "terrain", unit: str | None = None
) -> tuple[list[Tile], list[Tile]]:
    """The training tiles, and those whose names contain a `hold_out` (default: the last)."""
    tiles = []
    for path in sorted(path for path in folder.glob("*") if path.suffix.lower() in las.SUFFIXES):
        scan = read_scan(path) if las.count_points(path) else None
        if scan is None or (labels_of(scan.points) == IGNORED).all():
            las.warn(f"Skipping {path}, which has no point classified as any of {CLASSES}.")
        else:
            tiles.append(as_tile(path.name, scan, heights, unit))
    if len(tiles) < 2:
        raise SystemExit(
            f"{folder} must hold two classified LAS or LAZ tiles or more; it has {len(tiles)}."
        )
    held = set() if hold_out else {tiles[-1].name}
    for part in hold_out or []:
        if not (matches := [tile.name for tile in tiles if part in tile.name]):
            raise SystemExit(f"No classified tile in {folder} has {part!r} in its name.")
        held.update(matches)
    if len(held) == len(tiles):
        raise SystemExit(f"Every tile in {folder} is held out, which leaves none to train on.")
    return [t for t in tiles if t.name not in held], [t for t in tiles if t.name in held]


def augmented_batch(tiles: list[Tile], size: int, step: int) -> list[Tile]:
    """Turned, mirrored and scaled tiles. They depend on the step alone, so a run can resume."""
    rng, batch = np.random.default_rng(step), []
    for number in range(step * size, (step + 1) * size):
        epoch, position = divmod(number, len(tiles))
        tile = tiles[np.random.default_rng(epoch).permutation(len(tiles))[position]]
        angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
        cos, sin = np.cos(angle), np.sin(angle)
        turn = np.array([[cos, sin, 0], [-sin * mirror, cos * mirror, 0], [0, 0, 1]])
        points = tile.points @ turn * rng.uniform(0.85, 1.15, 3) + rng.uniform(-0.4, 0.4, 3)
        batch.append(Tile(tile.name, points, tile.echoes, tile.labels))
    return batch


def voxelize(tiles: list[Tile], voxel_size: float) -> Voxels:
    """One sample for each tile. An empty list gives an empty batch."""
    return Voxels.from_sums(*voxel_sums(tiles, voxel_size))


def voxel_sums(tiles: list[Tile], voxel_size: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each voxel's sums of features and of one-hot classes, the coords, and each point's voxel."""
    points = np.concatenate([np.empty((0, 3)), *(tile.points for tile in tiles)])
    echoes = np.concatenate([np.empty((0, 3)), *(tile.echoes for tile in tiles)])
    labels = np.concatenate([np.empty(0), *(tile.labels for tile in tiles)])
    batch = np.repeat(np.arange(len(tiles)), np.array([len(tile.points) for tile in tiles], int))
    height, is_class = points[:, 2], labels[:, None] == np.arange(len(CLASSES))
    columns = [np.ones(len(points)), height / 10, height / voxel_size % 1 - 0.5, echoes, is_class]
    return sparse3d_shared.voxelize(
        points, np.column_stack(columns).astype(np.float32), voxel_size, batch=batch, reduce="sum"
    )


def confusion(predicted: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many labelled points have each true class, by row, and each predicted one."""
    pairs = (labels * len(CLASSES) + predicted)[labels != IGNORED]
    return np.bincount(pairs, minlength=len(CLASSES) ** 2).reshape(len(CLASSES), -1)


def ious_of(counts: np.ndarray) -> dict[str, float]:
    """Intersection over union of each class that occurs in a confusion matrix."""
    unions = counts.sum(0) + counts.sum(1) - counts.diagonal()
    return {name: float(counts[n, n] / unions[n]) for n, name in enumerate(CLASSES) if unions[n]}


def class_ious(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return ious_of(confusion(predicted, labels))


def describe_ious(ious: dict[str, float]) -> str:
    by_class = ", ".join(f"{name} {iou:.3f}" for name, iou in ious.items())
    return f"IoU: {by_class}; mean {np.mean(list(ious.values())):.3f}"
