"""A 3x3x3 layer with its map on ten times the voxels, and on awkward coordinates."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.layer import Layer
from benchmarks.measure import check, describe_machine, peak_growth, print_header, print_row, race
from benchmarks.workloads import load_workloads, shuffled, workload_parser

COPIES = 10


def copies(coords: np.ndarray, column: int) -> np.ndarray:
    """The sites repeated along a column of (batch, x, y, z), with a gap between the copies."""
    step = np.zeros(4, np.int32)
    step[column] = np.ptp(coords[:, column]) + (2 if column else 1)
    return np.concatenate([coords + n * step for n in range(COPIES)])


def awkward(scan: np.ndarray) -> dict[str, np.ndarray]:
    """Sites that defeat hashing or a dense grid, about as many as the scan has."""
    count, found = len(scan), {}
    for name, direction in {"x": (1, 0, 0), "z": (0, 0, 1), "a diagonal": (1, 1, 1)}.items():
        found[f"A line along {name}"] = np.arange(count)[:, None] * (0, *direction)
    side = round(count ** (1 / 3))
    for pitch in (2, 1024):
        found[f"A lattice of pitch {pitch}"] = np.argwhere(np.ones((1, side, side, side))) * pitch
    far = (np.arange(count) >= count // 2)[:, None] * (0, 10**6, 10**6, 10**6)
    found["Two clusters a million cells apart"] = scan + far
    return {name: coords.astype(np.int32) for name, coords in found.items()}


def nanoseconds_a_voxel(layers: dict[str, Layer], rounds: int) -> dict[str, float]:
    rivals: dict[str, Callable[[], Any]] = {}
    for name, layer in layers.items():
        check(name, layer.forward_with_map(), layer.plain_forward())
        del layer.pairs
        rivals[name] = layer.forward_with_map
    return {name: 1e9 * s / len(layers[name].feats) for name, s in race(rivals, rounds).items()}


def measure_growth(name: str, coords: np.ndarray, channels: int, rounds: int) -> None:
    print_header("Sites", "Voxels", "ns a voxel", "Over one copy", "Other bytes a voxel")
    cases = {
        name: coords,
        f"{COPIES} samples": copies(coords, 0),
        f"{COPIES} copies along z, unsorted": copies(coords, 3),
    }
    layers = {case: Layer(sites, channels) for case, sites in cases.items()}
    times = nanoseconds_a_voxel(layers, rounds)
    for case, layer in layers.items():
        growth, voxels = peak_growth(layer.forward_with_map), len(layer.feats)
        other_bytes = None if growth is None else (growth - layer.feats.nbytes) / voxels
        print_row(case, voxels, times[case], times[case] / times[name], other_bytes)


def measure_awkward(name: str, scan: np.ndarray, channels: int, rounds: int) -> None:
    print_header("Sites", "ns a voxel", "Over the scan", "Shuffled", "Over the shuffled scan")
    cases = {name: scan} | awkward(scan)
    given, mixed = (
        nanoseconds_a_voxel({k: Layer(order(v), channels) for k, v in cases.items()}, 3 * rounds)
        for order in (np.asarray, shuffled)
    )
    for case in cases:
        print_row(case, *(t for of in (given, mixed) for t in (of[case], of[case] / of[name])))


def main() -> None:
    parser = workload_parser(__doc__, rounds=3)
    parser.add_argument("--channels", type=int, default=32)
    options = parser.parse_args()
    workloads = sorted(
        load_workloads(options.folder, options.only).items(), key=lambda w: len(w[1])
    )
    torch.manual_seed(0)
    print(describe_machine("torch", "numba"))
    print(f"{torch.get_num_threads()} threads, {options.channels} float32 channels")
    measure_growth(*workloads[-1], options.channels, options.rounds)
    measure_awkward(*workloads[0], options.channels, options.rounds)


if __name__ == "__main__":
    main()
