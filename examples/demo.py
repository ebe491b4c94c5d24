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
from examples.scans import generate_points, read_points

# Attribute, layer and arguments. Both frameworks build it, so parameters have the same paths.
LAYERS: list[tuple[str, str, tuple[int, ...]]] = [
    ("stem", "SparseConv3d", (2, 16, 3)),
    ("down1", "SparseConv3d", (16, 32, 2, 2)),
    ("conv1", "SparseConv3d", (32, 32, 3)),
    ("down2", "SparseConv3d", (32, 64, 2, 2)),
    ("conv2", "SparseConv3d", (64, 64, 3)),
    ("up2", "SparseInverseConv3d", (64, 32, 2, 2)),
    ("up1", "SparseInverseConv3d", (32, 16, 2, 2)),
    ("head", "SparseConv3d", (16, 3, 3)),
    ("relu", "SparseReLU", ()),
]


def unet(net: Any, x: Any) -> tuple[Any, list[int]]:
    """The output features, and the voxel count of each level."""
    fine = net.relu(net.stem(x))
    middle = net.relu(net.conv1(net.down1(fine)))
    coarse = net.relu(net.conv2(net.down2(middle)))
    out = net.head(fine + net.up1(middle + net.up2(coarse)))
    return out.feats, [level.feats.shape[0] for level in (fine, middle, coarse)]


def report(name: str, backend: str, net: Any, x: Any, to_numpy: Callable[[Any], Any]) -> np.ndarray:
    times = []
    for _ in range(2):
        x.clear_spatial_cache()
        start = time.perf_counter()
        feats, counts = unet(net, x)
        out = to_numpy(feats)
        times.append(time.perf_counter() - start)
    print(
        f"{name:8} backend {backend}, voxels {' > '.join(f'{count:,}' for count in counts)}, "
        f"{times[1] * 1e3:.0f} ms with maps (first pass, loading kernels: {times[0]:.1f} s)"
    )
    return out


def run_torch(points: np.ndarray, feats: np.ndarray, size: float) -> tuple[np.ndarray, Any]:
    torch.manual_seed(0)
    net = torch.nn.Module()
    for name, layer, arguments in LAYERS:
        setattr(net, name, getattr(sparse3d, layer)(*arguments))
    x, _ = sparse3d.voxelize(points, feats, size)
    with torch.no_grad():
        out = report("PyTorch", sparse3d.backend_name(x), net, x, torch.Tensor.numpy)
    return out, {key: value.numpy() for key, value in net.state_dict().items()}


def run_mlx(points: np.ndarray, feats: np.ndarray, size: float, weights: Any) -> np.ndarray:
    import mlx.core as mx
    from mlx import nn

    import sparse3d_mlx

    net = nn.Module()
    for name, layer, arguments in LAYERS:
        setattr(net, name, getattr(sparse3d_mlx, f"Mlx{layer}")(*arguments))
    net.load_weights([(key, mx.array(value)) for key, value in weights.items()])
    x, _ = sparse3d_mlx.mlx_voxelize(points, feats, size)
    return report("MLX", sparse3d_mlx.mlx_backend_name(x), net, x, np.array)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="LAS, LAZ, PLY, OBJ; default: generated")
    parser.add_argument("--voxel-size", type=float, help="default: 1/200 of the longest side")
    options = parser.parse_args()

    points = read_points(options.scan) if options.scan else generate_points()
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
