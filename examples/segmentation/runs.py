"""What both trainers share: options, the schedule, safe files and the final report."""

import argparse
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from examples.segmentation import data

WEIGHT_DECAY = 0.01
# From a tile's voxels to each voxel's class.
Classifier = Callable[[data.Voxels], np.ndarray]


def parse_options(description: str | None, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tiles", type=Path, help="a folder of classified LAS or LAZ tiles")
    parser.add_argument("out", type=Path, help="the run's folder; a run found there is resumed")
    parser.add_argument("--hold-out", nargs="+", help="parts of tile names; default: the last tile")
    parser.add_argument("--steps", type=_positive(int), default=300)
    parser.add_argument(
        "--batch-size", type=_positive(int), default=2, help="tiles, over all ranks"
    )
    parser.add_argument("--voxel-size", type=_positive(float), default=0.5, help="metres")
    parser.add_argument("--widths", type=_positive(int), nargs="+", default=[16, 32, 48, 64])
    parser.add_argument("--learning-rate", type=_positive(float), default=0.01)
    parser.add_argument("--save-every", type=_positive(int), default=25, help="steps")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def _positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def model_metadata(options: argparse.Namespace) -> dict[str, str]:
    """What a predictor needs to rebuild the model, and what a resumed run must repeat."""
    return {key: json.dumps(getattr(options, key)) for key in ("widths", "voxel_size", "hold_out")}


@contextmanager
def resuming(progress: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each framework's loader raises many kinds.
        raise SystemExit(
            f"Cannot resume from {progress}: {error!r}. Delete it to start again."
        ) from error


def check_resumable(stored: dict[str, str], options: argparse.Namespace) -> None:
    for key, value in model_metadata(options).items():
        if stored[key] != value:
            raise SystemExit(
                f"The run in {options.out} has {key} {stored[key]}, not {value}. "
                "Repeat its options, or choose another folder."
            )


def learning_rate(options: argparse.Namespace, step: int) -> float:
    """A short warm-up, then a cosine to zero."""
    warm_up = min(1, (step + 1) / (0.05 * options.steps))
    return options.learning_rate * warm_up * (1 + math.cos(math.pi * step / options.steps)) / 2


def is_saving_step(options: argparse.Namespace, done: int) -> bool:
    return done % options.save_every == 0 or done == options.steps


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` once whole, so an interruption leaves the old file."""
    draft = path.with_name(f".draft-{os.getpid()}-{path.name}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def classify_points(classify: Classifier, tile: data.Tile, voxel_size: float) -> np.ndarray:
    voxels = data.voxelize([tile], voxel_size)
    return classify(voxels)[voxels.voxel_of_point]


def report(classify: Classifier, tiles: list[data.Tile], voxel_size: float) -> None:
    predicted = np.concatenate([classify_points(classify, tile, voxel_size) for tile in tiles])
    ious = data.class_ious(predicted, np.concatenate([tile.labels for tile in tiles]))
    print(f"Held out: {', '.join(tile.name for tile in tiles)}\n{data.describe_ious(ious)}")
