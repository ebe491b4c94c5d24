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
from safetensors import safe_open

from examples.segmentation import data
from examples.segmentation.survey import HEIGHTS
from examples.segmentation.units import UNITS

WEIGHT_DECAY = 0.01
MAX_VOXELS = 1_250_000  # In one call of the model, when it classifies.
# What a run that does not store an option was trained with.
_UNSTORED = {"heights": json.dumps("lowest")}
# From a tile's voxels to each voxel's class.
Classifier = Callable[[data.Voxels], np.ndarray]


def parse_options(description: str | None, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tiles", type=Path, help="a folder of classified LAS or LAZ tiles")
    parser.add_argument("out", type=Path, help="the run's folder; a run found there is resumed")
    parser.add_argument("--hold-out", nargs="+", help="parts of tile names; default: the last tile")
    parser.add_argument("--steps", type=positive(int), default=300)
    parser.add_argument("--batch-size", type=positive(int), default=2, help="tiles, over all ranks")
    parser.add_argument("--voxel-size", type=positive(float), default=0.5, help="metres")
    parser.add_argument("--widths", type=positive(int), nargs="+", default=[16, 32, 48, 64])
    parser.add_argument("--learning-rate", type=positive(float), default=0.01)
    parser.add_argument("--save-every", type=positive(int), default=25, help="steps")
    parser.add_argument("--unit", choices=UNITS, help="of x, y and z; default: each header's")
    parser.add_argument(
        "--heights",
        choices=HEIGHTS,
        help="measure them from the ground below (default), or from the tile's lowest ground",
    )
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    model = options.out / "model.safetensors"
    if options.heights is None and model.exists() and any(options.out.glob("progress-*")):
        with resuming(model):
            options.heights = stored_options(model)["heights"]
    options.heights = options.heights or "terrain"
    return options


def read_tiles(options: argparse.Namespace) -> tuple[list[data.Tile], list[data.Tile]]:
    return data.read_folder(options.tiles, options.hold_out, options.heights, options.unit)


def positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not kind(text) > 0:
            raise ValueError(text)
        return kind(text)

    return positive_number


def model_metadata(options: argparse.Namespace) -> dict[str, str]:
    """What a predictor needs to rebuild the model, and what a resumed run must repeat."""
    keys = "widths", "voxel_size", "hold_out", "heights"
    return {key: json.dumps(getattr(options, key)) for key in keys}


def stored_options(model: Path) -> dict[str, Any]:
    """The widths and heights that a model was trained with."""
    with safe_open(model, "numpy") as file:
        stored = _UNSTORED | file.metadata()
    return {key: json.loads(stored[key]) for key in ("widths", "heights")}


@contextmanager
def resuming(progress: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each framework's loader raises many kinds.
        raise SystemExit(
            f"Cannot resume from {progress}: {error!r}. Delete it to start again."
        ) from error


def check_resumable(stored: dict[str, str], options: argparse.Namespace) -> None:
    stored = _UNSTORED | stored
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
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """A draft that becomes `path` once whole, so an interruption leaves the old file."""
    draft = path.with_name(f".draft-{os.getpid()}-{path.name}{suffix}")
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
