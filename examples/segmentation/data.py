"""Classified LAS and LAZ tiles as NumPy batches, for both frameworks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import laspy
import numpy as np

import sparse3d_shared

# The LAS classification codes of each class. Predictions are written with the last.
CLASSES = {"ground": [2], "vegetation": [3, 4, 5], "building": [6]}
FEATURES = 6
IGNORED = -1


@dataclass(frozen=True)
class Tile:
    name: str
    points: np.ndarray  # (P, 3) metres from the tile's centre and lowest ground.
    echoes: np.ndarray  # (P, 3) intensity and return attributes.
    labels: np.ndarray  # (P,) class numbers, or IGNORED.


@dataclass(frozen=True)
class Voxels:
    feats: np.ndarray  # (N, FEATURES)
    coords: np.ndarray  # (N, 4)
    class_counts: np.ndarray  # (N, classes) labelled points in each voxel.
    voxel_of_point: np.ndarray


def read_scan(path: Path) -> Any:
    try:
        with laspy.open(path) as reader:
            promised, scan = reader.header.point_count, reader.read()
    except Exception as error:  # laspy and its decompressor raise many kinds.
        raise SystemExit(f"Cannot read {path} as LAS or LAZ: {error}") from error
    if len(scan.points) != promised:
        raise SystemExit(f"{path} is cut short: {len(scan.points)} of {promised} points are there.")
    if promised == 0:
        raise SystemExit(f"{path} holds no points.")
    return scan


def as_tile(name: str, scan: Any) -> Tile:
    points = np.asarray(scan.xyz)
    points = points - [*points[:, :2].mean(0), np.percentile(points[:, 2], 1)]
    intensity, returns = np.asarray(scan.intensity), np.maximum(scan.number_of_returns, 1)
    # Scanners use different intensity scales.
    brightness = np.minimum(intensity / max(np.median(intensity), 1), 3) - 1
    echoes = np.column_stack([brightness, returns > 1, np.asarray(scan.return_number) < returns])
    labels = np.full(len(points), IGNORED)
    for label, codes in enumerate(CLASSES.values()):
        labels[np.isin(scan.classification, codes)] = label
    return Tile(name, points, echoes, labels)


def read_folder(folder: Path, hold_out: list[str] | None) -> tuple[list[Tile], list[Tile]]:
    """The training tiles, and those whose names contain a `hold_out` (default: the last)."""
    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in (".las", ".laz"))
    if len(paths) < 2:
        raise SystemExit(f"{folder} must hold two LAS or LAZ tiles or more; it has {len(paths)}.")
    held = set() if hold_out else {paths[-1]}
    for part in hold_out or []:
        if not (matches := [path for path in paths if part in path.name]):
            raise SystemExit(f"No tile in {folder} has {part!r} in its name.")
        held.update(matches)
    if len(held) == len(paths):
        raise SystemExit(f"Every tile in {folder} is held out, which leaves none to train on.")
    tiles = {path: as_tile(path.name, read_scan(path)) for path in paths}
    for path, tile in tiles.items():
        if (tile.labels == IGNORED).all():
            raise SystemExit(f"{path} has no point classified as any of {CLASSES}.")
    return [tiles[p] for p in paths if p not in held], [tiles[p] for p in paths if p in held]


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
    points = np.concatenate([np.empty((0, 3)), *(tile.points for tile in tiles)])
    echoes = np.concatenate([np.empty((0, 3)), *(tile.echoes for tile in tiles)])
    labels = np.concatenate([np.empty(0), *(tile.labels for tile in tiles)])
    batch = np.repeat(np.arange(len(tiles)), np.array([len(tile.points) for tile in tiles], int))
    height, is_class = points[:, 2], labels[:, None] == np.arange(len(CLASSES))
    columns = [np.ones(len(points)), height / 10, height / voxel_size % 1 - 0.5, echoes, is_class]
    sums, coords, voxel_of_point = sparse3d_shared.voxelize(
        points, np.column_stack(columns).astype(np.float32), voxel_size, batch=batch, reduce="sum"
    )
    feats = sums[:, :FEATURES] / sums[:, :1]
    return Voxels(feats, coords, sums[:, FEATURES:], voxel_of_point)


def class_ious(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Intersection over union, on the labelled points, of each class that occurs."""
    ious = {}
    for label, name in enumerate(CLASSES):
        ours, truth = (predicted == label) & (labels != IGNORED), labels == label
        if union := (ours | truth).sum():
            ious[name] = float((ours & truth).sum() / union)
    return ious


def describe_ious(ious: dict[str, float]) -> str:
    by_class = ", ".join(f"{name} {iou:.3f}" for name, iou in ious.items())
    return f"IoU: {by_class}; mean {np.mean(list(ious.values())):.3f}"
