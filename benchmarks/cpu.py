"""One 3x3x3 float32 layer on the CPU, beside spconv, MLX and plain PyTorch."""

import importlib.util
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import sparse3d
from benchmarks.baselines import HAS_SPCONV, Spconv
from benchmarks.layer import Layer
from benchmarks.measure import check, describe_machine, print_header, print_row, print_summary, race
from benchmarks.workloads import load_workloads, workload_parser
from sparse3d._backends import backend_for
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry

HAS_MLX = importlib.util.find_spec("mlx") is not None
COLUMNS = {
    "ours": "Forward",
    "spconv": "spconv",
    "mlx": "MLX",
    "ours fresh": "With its map",
    "spconv fresh": "spconv with its map",
    "step": "Forward and backward",
    "plain step": "Plain PyTorch",
}
SUMMARIES = {
    "forward": "Forward, over spconv",
    "map": "Map, over spconv",
    "with map": "Forward with its map, over spconv: up to 128 channels",
    "training": "Forward and backward, over plain PyTorch",
    "mlx": "MLX time over PyTorch time",
}
Ratios = dict[str, list[float]]


def measure_map(name: str, coords: np.ndarray, rounds: int, ratios: Ratios) -> None:
    feats, indices = torch.zeros(len(coords), 1), torch.from_numpy(coords)
    geometry, search = KernelGeometry.submanifold(3), backend_for(feats).search
    rivals: dict[str, Callable[[], Any]] = {
        "ours": lambda: sparse3d.SparseTensor(feats, indices)._sites.submanifold_map(
            geometry, search
        )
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


def measure_layer(name: str, layer: Layer, rounds: int, ratios: Ratios) -> None:
    feats, weight, channels = layer.feats, layer.weight, layer.channels
    expected = layer.checked_step(name)
    rivals = {"ours": layer.forward, "ours fresh": layer.forward_with_map}
    if HAS_SPCONV:
        peer = Spconv(layer.coords.numpy())
        rivals["spconv"] = peer.forward(feats, weight, cached=True)
        rivals["spconv fresh"] = peer.forward(feats, weight, cached=False)
    if HAS_MLX:
        rivals["mlx"] = mlx_forward(layer.coords.numpy(), feats, weight)
        check(f"MLX's output on {name} at {channels} channels", rivals["mlx"](), expected[0])
    times = race(rivals, 2 * rounds)
    times |= race({"step": layer.step, "plain step": layer.plain_step}, rounds)

    ratios["training"].append(times["plain step"] / times["step"])
    if HAS_MLX:
        ratios["mlx"].append(times["mlx"] / times["ours"])
    if HAS_SPCONV:
        ratios["forward"].append(times["spconv"] / times["ours"])
        if channels <= 128:
            ratios["with map"].append(times["spconv fresh"] / times["ours fresh"])
    ms = [times[rival] * 1e3 if rival in times else None for rival in COLUMNS]
    print_row(name, channels, *ms)


def main() -> None:
    parser = workload_parser(__doc__, rounds=3)
    parser.add_argument("--channels", nargs="+", type=int, default=[16, 32, 64, 128, 256])
    options = parser.parse_args()
    workloads = load_workloads(options.folder, options.only)
    ratios: Ratios = defaultdict(list)
    torch.manual_seed(0)

    print(describe_machine("torch", "numba", "mlx", "spconv"))
    print(f"{torch.get_num_threads()} threads, backend {backend_for(torch.zeros(0)).name}; in ms")
    print_header("Sites", "Voxels", "Map", "spconv map")
    for name, coords in workloads.items():
        measure_map(name, coords, options.rounds, ratios)
    print_header("Sites", "Channels", *COLUMNS.values())
    for name, coords in workloads.items():
        for channels in options.channels:
            measure_layer(name, Layer(coords, channels), options.rounds, ratios)
    print_header("Measure", "Geometric mean", "Least", "Greatest")
    for key, measure in SUMMARIES.items():
        print_summary(measure, ratios[key])


if __name__ == "__main__":
    main()
