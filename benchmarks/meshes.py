"""A mesh to voxels and back on the CPU: time and memory, and how they grow with the grid."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trimesh

import sparse3d
from benchmarks.measure import describe_machine, peak_growth, print_header, print_row, race

BOUNDS = -0.5, 0.5
WEIGHTS: dict[str, Any] = {"boundary_weight": 0.2, "regularization_weight": 0.01}  # TRELLIS.2's.
Steps = dict[str, Callable[[], Any]]


def unit_mesh(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Centred and scaled as TRELLIS.2 does."""
    mesh = trimesh.load(path, force="mesh", process=False)
    vertices = (mesh.vertices - mesh.bounds.mean(0)) * 0.99999 / mesh.extents.max()
    return np.array(vertices, np.float32), np.array(mesh.faces, np.int32)


def area(vertices: Any, faces: Any) -> float:
    return trimesh.Trimesh(np.asarray(vertices), np.asarray(faces), process=False).area


def torch_steps(mesh: tuple[np.ndarray, np.ndarray], size: int) -> tuple[Steps, int]:
    def to_voxels() -> Any:
        return sparse3d.mesh_to_voxels(*mesh, size, BOUNDS, **WEIGHTS)

    voxels = to_voxels()

    def to_mesh() -> Any:
        return sparse3d.fill_holes(*sparse3d.voxels_to_mesh(*voxels))

    return {"To voxels": to_voxels, "To a mesh, holes filled": to_mesh}, len(voxels[0])


def mlx_steps(mesh: tuple[np.ndarray, np.ndarray], size: int) -> tuple[Steps, int]:
    import mlx.core as mx

    import sparse3d_mlx

    def to_voxels() -> Any:
        return sparse3d_mlx.mlx_mesh_to_voxels(*mesh, size, BOUNDS, **WEIGHTS)

    voxels = to_voxels()

    def to_mesh() -> Any:
        result = sparse3d_mlx.mlx_fill_holes(*sparse3d_mlx.mlx_voxels_to_mesh(*voxels))
        mx.eval(result)
        mx.clear_cache()  # Its freed buffers would be used again unseen.
        return result

    return {"To voxels": to_voxels, "To a mesh, holes filled": to_mesh}, len(voxels[0])


def report(path: Path, options: argparse.Namespace) -> None:
    mesh, prepare = unit_mesh(path), mlx_steps if options.mlx else torch_steps
    grids = {size: prepare(mesh, size) for size in options.sizes}
    for size, (steps, _) in grids.items():
        if not 0.9 < (share := area(*steps["To a mesh, holes filled"]()) / area(*mesh)) < 1.1:
            raise SystemExit(f"Wrong result: {path.name} at {size} has {share:.2f} of its area.")
    for step in grids[options.sizes[0]][0]:
        times = race({str(size): steps[step] for size, (steps, _) in grids.items()}, options.rounds)
        first = None
        for size, (steps, voxels) in grids.items():
            seconds, peak = times[str(size)], peak_growth(steps[step])
            each = seconds / voxels * 1e9, peak and peak / voxels
            first = first or each
            growth = (
                own / base if own and base else None for own, base in zip(each, first, strict=True)
            )
            print_row(path.name, step, size, f"{voxels:,}", seconds, *each, *growth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", nargs="+", type=Path, help="mesh files")
    parser.add_argument("--sizes", nargs="+", type=int, default=[512, 1024])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mlx", action="store_true", help="in place of PyTorch")
    options = parser.parse_args()

    print(describe_machine("mlx" if options.mlx else "torch", "numba", "numpy"))
    print(f"{torch.get_num_threads()} threads; growth is for each voxel, over the first grid's")
    each = "ns a voxel", "Peak bytes a voxel", "Growth in time", "Growth in memory"
    print_header("Mesh", "Step", "Grid", "Voxels", "Seconds", *each)
    for path in options.meshes:
        report(path, options)


if __name__ == "__main__":
    main()
