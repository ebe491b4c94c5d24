"""One 3x3x3 float32 layer on the CPU, beside spconv, plain PyTorch and dense matmul."""

import argparse
import importlib.util
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sparse3d
from benchmarks.baselines import PlainConvolution, Spconv
from benchmarks.measure import describe_machine, print_header, print_row, print_summary, race
from benchmarks.workloads import load_workloads
from sparse3d._backends import backend_for
from sparse3d_shared._window import Window

HAS_SPCONV, HAS_MLX = (importlib.util.find_spec(name) is not None for name in ("spconv", "mlx"))
DENSE_SIDE = 2048
TARGETS = {
    "forward": ("Forward, over spconv", "2 (mean), 1.3 (least)"),
    "map": ("Map, over spconv", "4"),
    "rate": ("Share of the dense matmul rate: surfaces, 64 channels and up", "0.85"),
    "training": ("Forward and backward, over plain PyTorch", "2.5"),
    "mlx": ("MLX time over PyTorch time", "at most 1.25"),
}
Ratios = dict[str, list[float]]


def check(name: str, actual: Any, expected: torch.Tensor) -> None:
    error = float(
        (torch.as_tensor(actual) - expected).abs().max() / expected.square().mean().sqrt()
    )
    if not error < 1e-4:
        raise SystemExit(f"Wrong result: {name} is off by {error:.2g} of its RMS.")


def measure_map(name: str, coords: np.ndarray, rounds: int, ratios: Ratios) -> None:
    feats, indices = torch.zeros(len(coords), 1), torch.from_numpy(coords)
    window, search = Window.submanifold(3), backend_for(feats).search
    rivals: dict[str, Callable[[], Any]] = {
        "ours": lambda: sparse3d.SparseTensor(feats, indices)._sites.submanifold_map(window, search)
    }
    if HAS_SPCONV:
        rivals["spconv"] = Spconv(coords).build_map
    ms = {rival: seconds * 1e3 for rival, seconds in race(rivals, 2 * rounds).items()}
    if HAS_SPCONV:
        ratios["map"].append(ms["spconv"] / ms["ours"])
    print_row(name, len(coords), ms["ours"], ms.get("spconv"))


def mlx_forward(coords: np.ndarray, feats: torch.Tensor, weight: torch.Tensor) -> Callable[[], Any]:
    import mlx.core as mx

    import sparse3d_mlx

    mx.set_default_device(mx.Device(mx.cpu))
    x = sparse3d_mlx.MlxSparseTensor(mx.array(feats.numpy()), mx.array(coords))
    kernel = mx.array(weight.numpy())
    return lambda: np.asarray(sparse3d_mlx.mlx_sparse_conv3d(x, kernel).feats)


def measure_layer(
    name: str, coords: np.ndarray, channels: int, rounds: int, ratios: Ratios
) -> None:
    feats, grad = torch.randn(2, len(coords), channels)
    weight, square = torch.randn(channels, 3, 3, 3, channels), torch.randn(DENSE_SIDE, DENSE_SIDE)
    x, plain = sparse3d.SparseTensor(feats, torch.from_numpy(coords)), PlainConvolution(coords)

    def ours(feats: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return sparse3d.sparse_conv3d(x.replace(feats), weight).feats

    def step(layer: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
        leaves = feats.detach().requires_grad_(), weight.detach().requires_grad_()
        out = layer(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, grad)]

    expected = step(plain.forward)
    parts = ("output", "input gradient", "weight gradient")
    for part, actual, wanted in zip(parts, step(ours), expected, strict=True):
        check(f"the {part} on {name} at {channels} channels", actual, wanted)
    rivals = {"ours": lambda: ours(feats, weight), "dense": lambda: square @ square}
    if HAS_SPCONV:
        rivals["spconv"] = Spconv(coords).cached_forward(feats, weight)
    if HAS_MLX:
        rivals["mlx"] = mlx_forward(coords, feats, weight)
        check(f"MLX's output on {name} at {channels} channels", rivals["mlx"](), expected[0])
    times = race(rivals, 2 * rounds)
    times |= race({"step": lambda: step(ours), "plain step": lambda: step(plain.forward)}, rounds)

    rate = 2 * plain.pair_count * channels**2 / times["ours"] / 1e9
    dense_rate = 2 * DENSE_SIDE**3 / times["dense"] / 1e9
    if channels >= 64 and plain.pair_count > 12 * len(coords):
        ratios["rate"].append(rate / dense_rate)
    ratios["training"].append(times["plain step"] / times["step"])
    for key, rival in (("forward", "spconv"), ("mlx", "mlx")):
        if rival in times:
            ratios[key].append(times[rival] / times["ours"])
    columns = ("ours", "spconv", "mlx", "step", "plain step")
    ms = [times[column] * 1e3 if column in times else None for column in columns]
    print_row(name, channels, *ms, rate, dense_rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=".npz files with (N, 4) `coords`")
    parser.add_argument("--only", nargs="+", help="the workloads to take from the folder")
    parser.add_argument("--channels", nargs="+", type=int, default=[16, 32, 64, 128, 256])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    workloads = load_workloads(options.folder, options.only)
    ratios: Ratios = defaultdict(list)
    torch.manual_seed(0)

    print(describe_machine("torch", "numba", "mlx", "spconv"))
    print(f"{torch.get_num_threads()} threads, backend {backend_for(torch.zeros(0)).name}; in ms")
    print_header("Sites", "Voxels", "Map", "spconv map")
    for name, coords in workloads.items():
        measure_map(name, coords, options.rounds, ratios)
    times = "Forward", "spconv", "MLX", "Forward and backward", "Plain PyTorch"
    print_header("Sites", "Channels", *times, "GFLOP/s", "Dense GFLOP/s")
    for name, coords in workloads.items():
        for channels in options.channels:
            measure_layer(name, coords, channels, options.rounds, ratios)
    print_header("Measure", "Target", "Geometric mean", "Least", "Greatest")
    for key, (measure, target) in TARGETS.items():
        print_summary(measure, target, ratios[key])


if __name__ == "__main__":
    main()
