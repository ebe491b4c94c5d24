"""The example's predictor on a small tile and a large one, made by repeating aerial scans."""

import argparse
import functools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np

from benchmarks.measure import describe_machine, print_header, print_row
from examples.segmentation import las


def write_copies(scans: list[Path], count: int, is_scattered: bool, path: Path) -> None:
    """Copies that touch, in a square. If scattered, each part of the file covers all of them."""
    first, *others = map(laspy.read, scans)
    header = first.header
    for other in others:
        other.change_scaling(header.scales, header.offsets)
    records = np.concatenate([scan.points.array for scan in (first, *others)])
    sizes = [int(np.ptp(records[axis])) + 1 for axis in "XY"]
    copies = math.ceil(count / len(records))
    across = max(1, round(math.sqrt(copies * sizes[1] / sizes[0])))
    if is_scattered:
        records = np.random.default_rng(0).permutation(records)
    with laspy.open(path, "w", header=header) as writer:
        for start in range(0, count, las.CHUNK):
            numbers = np.arange(start, min(start + las.CHUNK, count))
            if is_scattered:
                row, copy = np.divmod(numbers, copies)
                row = (row + 7919 * copy) % len(records)
            else:
                copy, row = np.divmod(numbers, len(records))
            chunk = records[row]
            chunk["X"] += copy % across * sizes[0]
            chunk["Y"] += copy // across * sizes[1]
            writer.write_points(laspy.PackedPointRecord(chunk, header.point_format))


def run_module(module: str, *arguments: object) -> tuple[str, float, float, float]:
    """Its output, its seconds by the clock and of the CPU, and its peak memory in bytes."""
    start, command = time.perf_counter(), [sys.executable, "-m", module, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{module} failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scans", type=Path, help="a folder of adjacent classified tiles, in metres")
    parser.add_argument("--model", type=Path, help="default: one trained for 20 steps")
    parser.add_argument("--points", type=int, nargs="+", default=[5_000_000, 50_000_000])
    parser.add_argument("--scattered", action="store_true", help="put the points in no order")
    parser.add_argument("--framework", choices=["torch", "mlx"], default="torch")
    parser.add_argument("--scratch", type=Path, help="a folder on a disk, with 3 GB free")
    options = parser.parse_args()
    scans = sorted(path for path in options.scans.glob("*") if path.suffix.lower() in las.SUFFIXES)
    if not scans:
        raise SystemExit(f"{options.scans} must hold LAS or LAZ tiles.")
    print(describe_machine(options.framework, "numba", "laspy", "lazrs"))
    with tempfile.TemporaryDirectory(dir=options.scratch) as name:
        folder, first = Path(name), None
        model, tile = options.model or folder / "model.safetensors", folder / "tile.laz"
        if options.model is None:
            run_module("examples.segmentation.train_torch", options.scans, folder, "--steps", 20)
        module, framework = "examples.segmentation.predict", f"--framework={options.framework}"
        predict = functools.partial(run_module, module, framework, model)
        predict(scans[0], folder / "out.laz")  # Compiles any kernel not yet cached.
        print_header(
            "Points", "Seconds", "Of CPU", "µs a point", "Over the first", "GB", "Mean IoU"
        )
        for count in options.points:
            write_copies(scans, count, options.scattered, tile)
            output, seconds, cpu, peak = predict(tile, folder / "out.laz")
            if las.read_header(folder / "out.laz").point_count != count:
                raise SystemExit("Wrong result: the copy has another number of points.")
            each = 1e6 * seconds / count
            first, iou = first or each, output.partition("mean ")[2][:5]
            print_row(count, seconds, cpu, each, each / first, peak / 1e9, iou)


if __name__ == "__main__":
    main()
