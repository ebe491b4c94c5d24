"""Resampling and pooling beside a plain copy, and depthwise beside full convolution, on the CPU."""

from typing import Any

import numpy as np
import torch

import sparse3d
from benchmarks.measure import check, describe_machine, print_header, print_row, print_summary, race
from benchmarks.workloads import load_workloads, workload_parser
from sparse3d import SparseTensor


def cases(x: SparseTensor) -> dict[str, tuple[torch.nn.Module, SparseTensor]]:
    """Each layer with its input."""
    down, to_channel = sparse3d.SparseDownsample(2), sparse3d.SparseSpatial2Channel(2)
    return {
        "Downsample, mean": (down, x),
        "Downsample, max": (sparse3d.SparseDownsample(2, "max"), x),
        "Upsample": (sparse3d.SparseUpsample(2), down(x)),
        "Spatial to channel": (to_channel, x),
        "Channel to spatial": (sparse3d.SparseChannel2Spatial(2), to_channel(x)),
        "Max pool, kernel 2": (sparse3d.SparseMaxPool3d(2), x),
        "Average pool, kernel 2": (sparse3d.SparseAvgPool3d(2), x),
        "Max pool, kernel 3, stride 2": (sparse3d.SparseMaxPool3d(3, 2, 1), x),
        "Average pool, kernel 3, stride 2": (sparse3d.SparseAvgPool3d(3, 2, 1), x),
        "Global max": (sparse3d.SparseGlobalMaxPool(), x),
        "Global mean": (sparse3d.SparseGlobalAvgPool(), x),
    }


def checked_feats(name: str, layer: torch.nn.Module, x: SparseTensor) -> torch.Tensor:
    """The layer's features, once plain operations have given the same. This caches its plan."""
    results: list[Any] = [layer(x)]
    with sparse3d.use_backend("portable"):
        results.append(layer(x))
    actual, expected = (getattr(result, "feats", result) for result in results)
    check(name, actual, expected)
    return actual


def time_over_copy(sites: str, name: str, layer: Any, x: SparseTensor, rounds: int) -> float:
    larger = max(x.feats, checked_feats(name, layer, x), key=torch.numel)
    # A fresh copy mostly waits for page faults, so one into memory in use is timed too.
    used = larger.clone()
    rivals = {"layer": lambda: layer(x), "copy": larger.clone, "warm": lambda: used.copy_(larger)}
    times = race(rivals, rounds)
    ratio = times["layer"] / times["copy"]
    print_row(sites, name, *(seconds * 1e3 for seconds in times.values()), ratio)
    return ratio


def depthwise_speedup(sites: str, x: SparseTensor, rounds: int) -> float:
    channels = x.shape[1]
    full, depthwise = (
        sparse3d.SparseConv3d(channels, channels, 3, groups=g) for g in (1, channels)
    )
    checked_feats("depthwise convolution", depthwise, x)
    times = race({"depthwise": lambda: depthwise(x), "full": lambda: full(x)}, rounds)
    ratio = times["full"] / times["depthwise"]
    print_row(sites, times["depthwise"] * 1e3, times["full"] * 1e3, ratio)
    return ratio


def random_tensor(coords: np.ndarray, channels: int) -> SparseTensor:
    return SparseTensor(torch.randn(len(coords), channels), torch.from_numpy(coords))


@torch.no_grad()
def main() -> None:
    parser = workload_parser(__doc__, rounds=9)
    parser.add_argument("--channels", type=int, default=64)
    options = parser.parse_args()
    torch.manual_seed(0)
    workloads = load_workloads(options.folder, options.only).items()
    inputs = {name: random_tensor(coords, options.channels) for name, coords in workloads}

    print(describe_machine("torch", "numba"))
    print(f"{torch.get_num_threads()} threads, {options.channels} float32 channels; in ms")
    print_header("Sites", "Layer", "Time", "Copy", "Copy into used memory", "Over the copy")
    ratios = [
        time_over_copy(sites, name, *case, options.rounds)
        for sites, x in inputs.items()
        for name, case in cases(x).items()
    ]
    print_header("Sites", "Depthwise 3x3x3", "Full 3x3x3", "Speed-up")
    speedups = [depthwise_speedup(sites, x, options.rounds) for sites, x in inputs.items()]
    print_header("Measure", "Geometric mean", "Least", "Greatest")
    print_summary("Resampling or pooling time over a copy's", ratios)
    print_summary("Depthwise, over full convolution", speedups)


if __name__ == "__main__":
    main()
