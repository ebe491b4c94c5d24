"""Time candidate tiles on this GPU, and write the fastest into the `triton` backend's table."""

import argparse
import functools
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d._backends.triton import tile_table
from sparse3d._backends.triton.cards import card_of
from sparse3d._backends.triton.tiles import WIDTHS, Tile, choose_tile
from sparse3d_shared._backends.choice import BackendBroken
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import search_sorted
from sparse3d_shared._geometry.sites import SiteSet

from .gpu import timed
from .workloads import sphere_shell

TABLE = Path(tile_table.__file__)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    precisions = ["half", "tf32", "float32"]
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=["half"])
    parser.add_argument("--resolution", type=int, default=192, help="of the sphere shell timed")
    parser.add_argument("--output", type=Path, default=TABLE)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    card, device = card_of(torch.device(options.device)), options.device
    usable = [each for each in options.precisions if each != "tf32" or card.has_tf32]
    shapes = list(itertools.product(("gather", "weight"), usable, WIDTHS))
    trials = [(*shape, tile) for shape in shapes for tile in _candidates(device, *shape)]
    working = _those_that_work(trials, device)

    tiles: dict[Any, Any] = dict(tile_table.TILES)
    tiles |= {(card.architecture, *shape[:2]): {} for shape in shapes}
    for product, precision, width in shapes:
        runs = {
            trial[3]: _product(device, options.resolution, *trial)
            for trial in working
            if trial[:3] == (product, precision, width)
        }
        seconds = {tile: timed({"": run}, device, 3)[""] for tile, run in runs.items()}
        best = min(seconds, key=seconds.__getitem__)
        before = seconds.get(choose_tile(card, product, precision, width, width), math.nan)
        print(product, precision, width, best, f"{before / seconds[best]:.2f}x the table's")
        if product == "gather" and precision == "half" and best.depth == width:
            best = best._replace(depth=64)  # Only this layer's narrow input held it down.
        tiles[card.architecture, product, precision][width] = tuple(best)
    name = "the interpreter" if device == "cpu" else torch.cuda.get_device_name(device)
    options.output.write_text(table_source(tiles, tile_table.MEASURED | {card.architecture: name}))


def _candidates(device: str, product: str, precision: str, width: int) -> set[Tile]:
    card = card_of(torch.device(device))
    blocks = sorted({width, min(width, 128), min(width, 64)})[-2:]
    # Layers share a map's tiles only if they agree on the rows, so those stay as they are.
    current = choose_tile(card, product, precision, width, width)
    rows = [current.rows] if product == "gather" else sorted({min(each, 128) for each in blocks})
    depths = [32, 64, 128] if precision == "half" else [16, 32]
    if product == "gather":
        depths = sorted({min(each, width, 64) for each in depths})
    # Loading through an index takes two stages per buffer.
    stages = [5, 7] if card.is_nvidia else [1, 2]
    tiles = {Tile(*each) for each in itertools.product(rows, blocks, depths, (4, 8), stages)}
    return {current} | {
        each for each in tiles if 1 <= each.rows * each.columns / each.warps / 32 <= 128
    }


def _those_that_work(trials: list[Any], device: str) -> list[Any]:
    """Compiles on every core, and leaves the kernels in Triton's cache."""
    workers = min(12, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return list(itertools.compress(trials, pool.map(functools.partial(_works, device), trials)))


def _works(device: str, trial: Any) -> bool:
    try:
        _product(device, 2, *trial)()
    except BackendBroken:  # Most often, it needs more shared memory than the card has.
        return False
    return True


def _product(
    device: str, resolution: int, product: str, precision: str, width: int, tile: Tile
) -> Callable[[], Any]:
    from sparse3d._backends.triton import products  # The table can be written without Triton.

    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    table, feats, weight = _operands(device, resolution, precision, width)

    def run() -> None:
        with mock.patch.object(products, "choose_tile", lambda *shape: tile):
            if product == "gather":  # One tile serves both of the weight's layouts.
                products.gather_multiply(feats, weight, None, table, False)
                products.gather_multiply(feats, weight.swapaxes(1, 3), None, table, True)
            else:
                products.weight_gradient(feats, feats, table, 1)

    return run


@functools.lru_cache(maxsize=1)
def _operands(device: str, resolution: int, precision: str, width: int) -> tuple[Any, ...]:
    ops = DevicePlanOps(torch.empty(0, device=device).device)
    # Narrow layers get more rows, or the host's time would hide the card's.
    sites = SiteSet(ops, ops.adopt(sphere_shell(resolution * (2 if width < 128 else 1))))
    table = sites.submanifold_map(KernelGeometry.submanifold(3), search_sorted).table
    dtype = torch.float16 if precision == "half" else torch.float32
    shapes = (len(sites), width), (1, width, 27, width)
    return table, *(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)


def table_source(tiles: dict[Any, Any], measured: dict[str, str]) -> str:
    lines = [f'"""{tile_table.__doc__}"""', ""]
    cards = "".join(f"    {key!r}: {name!r},\n" for key, name in sorted(measured.items()))
    lines += ["MEASURED: dict[str, str] = {" + (cards and f"\n{cards}") + "}", ""]
    lines += ["TILES: dict[tuple[str, str, str], dict[int, tuple[int, int, int, int, int]]] = {"]
    for key, by_width in sorted(tiles.items()):
        lines += [f"    {key}: {{", *(f"        {w}: {t}," for w, t in by_width.items()), "    },"]
    return lines[0] + "\n".join(["", *lines[1:], "}", ""]).replace("'", '"')


if __name__ == "__main__":
    main()
