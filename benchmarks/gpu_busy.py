"""A model of how busy the `triton` weight gradient keeps a card's processors. Needs no GPU.

A processor runs one program at a time, and takes the next in launch order. A program lasts as long
as its pairs, and only real pairs count as work. Adding the partial sums is left out.
"""

import heapq

import numpy as np

from examples.scans import generate_scene
from sparse3d._triton.cards import Card
from sparse3d._triton.pieces import cut_into
from sparse3d._triton.recipes import weight_recipe
from sparse3d._triton.schedules import PAIR_RUN
from sparse3d._triton.tile_tuning import TileTuning
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import search_sorted
from sparse3d_shared._geometry.sites import SiteSet

from .measure import print_header, print_row
from .workloads import load_workloads, sphere_shell, workload_parser

WIDTHS = (32, 64, 128, 256, 512)


def main(arguments: list[str] | None = None) -> None:
    parser = workload_parser(__doc__, rounds=1)
    parser.add_argument("--processors", type=int, default=132)
    options = parser.parse_args(arguments)
    inputs = generated_inputs()
    inputs |= load_workloads(options.folder, options.only) if options.folder else {}
    tuning = TileTuning(Card("sm_90", options.processors), "a model")
    print_header("Busy %, float16", "Voxels", *(f"{width} channels" for width in WIDTHS))
    for name, coords in inputs.items():
        pairs = pairs_by_tap(coords)
        print_row(name, len(coords), *(100 * busy_share(tuning, pairs, each) for each in WIDTHS))


def generated_inputs() -> dict[str, np.ndarray]:
    points, _ = generate_scene(side=60)
    cells = np.unique(((points - points.min(0)) // 0.25).astype(np.int32), axis=0)
    shells = {f"shell{resolution}": sphere_shell(resolution) for resolution in (64, 128, 256)}
    return shells | {"scene": np.pad(cells, ((0, 0), (1, 0)))}


def pairs_by_tap(coords: np.ndarray) -> list[int]:
    neighbours = SiteSet(HOST, coords).submanifold_map(KernelGeometry.submanifold(3), search_sorted)
    return (neighbours.table.entries >= 0).sum(0).tolist()


def busy_share(tuning: TileTuning, pairs: list[int], width: int) -> float:
    recipe = weight_recipe(tuning, "half", (1, width, len(pairs), width))
    runs_by_tap = tuple(-(-count // PAIR_RUN.value) for count in pairs)
    cut = cut_into(runs_by_tap, recipe.crowd // recipe.blocks)
    free_at = [0] * tuning.card.processors
    for turn in range(cut.turns):
        for runs in runs_by_tap:
            pieces = max(1, -(-runs // cut.runs))
            piece = pieces * turn // cut.turns
            if pieces * (turn + 1) // cut.turns > piece:  # As `piece_at` has it.
                size = runs * (piece + 1) // pieces - runs * piece // pieces
                for _ in range(recipe.blocks):
                    heapq.heapreplace(free_at, free_at[0] + size * PAIR_RUN.value)
    return sum(pairs) * recipe.blocks / (len(free_at) * max(free_at))


if __name__ == "__main__":
    main()
