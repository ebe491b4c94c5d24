"""Voxelize a scan and run one small U-Net, with the same weights, in PyTorch and in MLX."""

import argparse
import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sparse3d
from examples.scans import generate_scene, read_points

WIDTHS = (16, 32, 64)


def voxel_counts(x: sparse3d.SparseTensor) -> list[int]:
    """How many voxels each level of the U-Net has."""
    levels = [sparse3d.SparseDownsample(2**level)(x) for level in range(len(WIDTHS))]
    return [len(level.feats) for level in levels]


def report(name: str, backend: str, net: Any, x: Any, to_numpy: Callable[[Any], Any]) -> np.ndarray:
    times = []
    for _ in range(2):
        x.clear_spatial_cache()
        start = time.perf_counter()
        out = to_numpy(net(x).feats)
        times.append(time.perf_counter() - start)
    print(
        f"{name:8} backend {backend}, {times[1] * 1e3:.0f} ms with maps "
        f"(first pass, loading kernels: {times[0]:.1f} s)"
    )
    return out


def run_torch(points: np.ndarray, feats: np.ndarray, size: float) -> tuple[np.ndarray, Any]:
    torch.manual_seed(0)
    net = sparse3d.SparseUNet(2, 3, WIDTHS).eval()
    x, _ = sparse3d.voxelize(points, feats, size)
    print("Voxels by level:", " > ".join(f"{count:,}" for count in voxel_counts(x)))
    with torch.no_grad():
        out = report("PyTorch", sparse3d.backend_name(x), net, x, torch.Tensor.numpy)
    return out, {key: value.numpy() for key, value in net.state_dict().items()}


def run_mlx(points: np.ndarray, feats: np.ndarray, size: float, weights: Any) -> np.ndarray:
    import mlx.core as mx

    import sparse3d_mlx

    net = sparse3d_mlx.MlxSparseUNet(2, 3, WIDTHS).eval()
    net.load_weights([(key, mx.array(value)) for key, value in weights.items()])
    x, _ = sparse3d_mlx.mlx_voxelize(points, feats, size)
    return report("MLX", sparse3d_mlx.mlx_backend_name(x), net, x, np.array)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scan",
        nargs="?",
        type=Path,
        help="LAS, LAZ, KITTI .bin, .npy, .pcd, text, PLY or OBJ; default: generated",
    )
    parser.add_argument("--voxel-size", type=float, help="default: 1/200 of the longest side")
    options = parser.parse_args()

    points = read_points(options.scan) if options.scan else generate_scene()[0]
    points = points - points.min(0)
    size = options.voxel_size or points.max() / 200 or 1.0
    feats = np.column_stack([np.ones(len(points)), points[:, 2] / (points[:, 2].max() or 1)])
    print(f"{options.scan or 'Generated scene'}: {len(points):,} points, voxel size {size:.3g}")

    expected, weights = run_torch(points, feats, size)
    if importlib.util.find_spec("mlx") is None:
        print("MLX is not installed, so there is nothing to compare.")
        return
    difference = abs(run_mlx(points, feats, size, weights) - expected).max()
    print(f"Largest difference: {difference:.2g} (outputs reach {abs(expected).max():.2g})")


if __name__ == "__main__":
    main()
