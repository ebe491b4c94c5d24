"""A U-Net over a large scene, in tiles and in one whole pass."""

import math
from typing import Any

import numpy as np
import torch

import sparse3d
from benchmarks.measure import check, describe_machine, peak_growth, print_header, print_row, race
from benchmarks.workloads import load_workloads, workload_parser


def side_by_side(coords: np.ndarray, voxels: int) -> np.ndarray:
    """One sample of about so many voxels: copies that touch, in a square across x and y."""
    count = max(1, round(voxels / len(coords)))
    sizes = np.ptp(coords, axis=0) + 1
    across = max(1, round(math.sqrt(count * sizes[2] / sizes[1])))
    places = [(0, *divmod(n, across)[::-1], 0) for n in range(count)]
    return np.concatenate([coords + place * sizes for place in places]).astype(np.int32)


def measure(name: str, coords: np.ndarray, options: Any) -> None:
    model = sparse3d.SparseUNet(6, 3, options.widths).eval()
    feats, sites = torch.randn(len(coords), 6), torch.from_numpy(coords)
    results, sizes = {}, []

    def counted(piece: sparse3d.SparseTensor) -> sparse3d.SparseTensor:
        sizes.append(len(piece.feats))
        return model(piece)

    def whole() -> None:
        results["whole"] = model(sparse3d.SparseTensor(feats, sites)).feats

    def tiled() -> None:
        x = sparse3d.SparseTensor(feats, sites)
        results["tiled"] = sparse3d.apply_in_tiles(counted, x, options.max_voxels).feats

    growths = [growth and growth / 1e9 for growth in map(peak_growth, (tiled, whole))]
    check("The tiled pass", results["tiled"], results["whole"])
    calls = len(sizes), max(sizes), sum(sizes) / len(coords)
    times = race({"whole": whole, "tiled": tiled}, options.rounds)
    ratio = times["tiled"] / times["whole"]
    print_row(name, len(coords), *calls, *times.values(), ratio, *growths[::-1])


def main() -> None:
    parser = workload_parser(__doc__, rounds=2)
    parser.add_argument("--voxels", type=int, default=5_800_000)
    parser.add_argument("--max-voxels", type=int, default=1_000_000)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 48, 64])
    options = parser.parse_args()
    torch.manual_seed(0)
    print(describe_machine("torch", "numba"))
    print(f"{torch.get_num_threads()} threads, widths {options.widths}, maps included")
    print_header(
        "Copies of",
        "Voxels",
        "Calls",
        "Largest",
        "Voxels run, over the scene's",
        "Whole, s",
        "Tiled, s",
        "Tiled over whole",
        "Whole, GB",
        "Tiled, GB",
    )
    with torch.no_grad():
        for name, coords in load_workloads(options.folder, options.only).items():
            measure(name, side_by_side(coords, options.voxels), options)


if __name__ == "__main__":
    main()
