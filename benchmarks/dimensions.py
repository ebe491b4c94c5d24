"""Neighbour search in 4D beside 3D, for each table entry. The bar for their ratio is 1.5.

    python -m benchmarks.dimensions [folder]

The 4D sites are a workload in several frames, moving one voxel along x in each. The 3D sites are
the same frames as samples of a batch, so both have the same rows.
"""

import functools

import numpy as np

from sparse3d_shared._backends.host_search import search_on_host
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import search_sorted
from sparse3d_shared._geometry.sites import SiteSet

from .measure import describe_machine, print_header, print_row, race
from .workloads import load_workloads, workload_parser

SEARCHES = {"cpu": search_on_host, "portable": search_sorted}
BAR = 1.5


def moving(coords: np.ndarray, frames: int) -> dict[int, np.ndarray]:
    """Sorted (batch, x, y, z) and (batch, x, y, z, t) rows, by their number of axes."""
    times = np.repeat(np.arange(frames, dtype=np.int32), len(coords))
    rows = np.tile(coords, (frames, 1))
    rows[:, 1] += times
    spacetime = np.column_stack([rows, times])
    rows[:, 0] = rows[:, 0] * frames + times
    return {3: np.unique(rows, axis=0), 4: np.unique(spacetime, axis=0)}


def main() -> None:
    parser = workload_parser(__doc__.splitlines()[0], rounds=7)
    parser.add_argument("--frames", type=int, default=4)
    args = parser.parse_args()
    print(describe_machine("numpy", "numba"))
    print_header("Sites", "Search", "Kernel 3", "Rows", "3D, ns/entry", "4D, ns/entry", "4D / 3D")
    ratios = []
    for name, coords in load_workloads(args.folder, args.only).items():
        indexes = {n: SiteSet(HOST, rows).index for n, rows in moving(coords, args.frames).items()}
        rows = len(indexes[3].keys)
        for shape in ("box", "cross"):
            cases = {
                f"{n}D": (index, index, KernelGeometry.submanifold((3,) * n, 1, shape == "cross"))
                for n, index in indexes.items()
            }
            for axes, case in cases.items():
                if not np.array_equal(search_on_host(*case), search_sorted(*case)):
                    raise SystemExit(f"Wrong result: the searches differ on {name} in {axes}.")
            for backend, search in SEARCHES.items():
                rivals = {axes: functools.partial(search, *case) for axes, case in cases.items()}
                seconds = race(rivals, args.rounds)
                each = [1e9 * seconds[axes] / (rows * case[2].taps) for axes, case in cases.items()]
                ratios.append(each[1] / each[0])
                print_row(name, backend, shape, rows, *each, ratios[-1])
    print(f"\nThe largest ratio is {max(ratios):.2f}; the bar is {BAR}.")


if __name__ == "__main__":
    main()
