"""Train briefly on generated scenes and draw the result, for those with no tiles at hand."""

import argparse
import tempfile
from pathlib import Path

import laspy
import numpy as np

from examples.scans import generate_scene
from examples.segmentation import predict, train_torch


def write_tile(path: Path, seed: int, side: float = 30) -> None:
    points, classes = generate_scene(seed, side)
    scan = laspy.create(point_format=6)
    scan.x, scan.y, scan.z = points.T
    scan.classification = classes
    rng = np.random.default_rng(seed)
    scan.intensity = rng.integers(500, 1500, len(points))
    # Pulses often pass through leaves, and seldom split elsewhere.
    scan.number_of_returns = 1 + (rng.random(len(points)) < np.where(classes == 5, 0.5, 0.1))
    scan.return_number = np.where(classes == 5, 1, scan.number_of_returns)
    scan.write(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, default=Path("build/demo/prediction.laz"))
    parser.add_argument("--steps", default="60")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for seed in range(7):
            write_tile(folder / f"scene{seed}.laz", seed)
        train_torch.main([name, name, "--steps", options.steps, "--widths", "16", "32", "48"])
        predict.main(
            [str(folder / "model.safetensors"), str(folder / "scene6.laz"), str(options.out)]
        )


if __name__ == "__main__":
    main()
