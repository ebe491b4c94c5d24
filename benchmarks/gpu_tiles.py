"""Time candidate tiles on this GPU, and write the fastest into the `triton` backend's table."""

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from sparse3d._arrays.plan_ops import DevicePlanOps
from sparse3d._triton import tile_table
from sparse3d._triton.cards import Card, card_of
from sparse3d._triton.tiles import WIDTHS, Tile, choose_tile
from sparse3d_shared._backends.choice import BackendBroken
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.neighbours import NeighbourTable, search_sorted
from sparse3d_shared._geometry.sites import SiteSet

from .gpu_timing import device_seconds
from .workloads import sphere_shell

TABLE = Path(tile_table.__file__)
CROWDS = {"gather": (1,), "weight": (1, 2, 3, 4, 6, 8, 16, 32)}
# Two shells for each width: one that barely fills a large card, and one that overflows its cache.
RESOLUTIONS = {16: (160, 640), 32: (160, 640), 64: (160, 640), 128: (128, 400), 256: (96, 256)}
LEAST_GAIN = 1.02  # Anything smaller is noise, and the table's tile stays.


class Shape(NamedTuple):
    product: str
    precision: str
    width: int


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    precisions = ["half", "tf32", "float32"]
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--output", type=Path, default=TABLE)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    card, device = card_of(torch.device(options.device)), options.device
    usable = [each for each in options.precisions if each != "tf32" or card.has_tf32]
    shapes = [Shape(*each) for each in itertools.product(CROWDS, usable, WIDTHS)]
    working = _those_that_work([(s, tile) for s in shapes for tile in _candidates(card, s)], device)

    table: dict[Any, Any] = dict(tile_table.TILES)
    table |= {(card.architecture, *shape[:2]): {} for shape in shapes}
    for shape in shapes:
        current = choose_tile(card, *shape, shape.width)
        trials = {current} | {
            tile._replace(crowd=crowd)
            for (each, tile), crowd in itertools.product(working, CROWDS[shape.product])
            if each == shape
        }
        seconds = {tile: _seconds(device, shape, tile) for tile in trials}
        best = min(seconds, key=seconds.__getitem__)
        gain = seconds[current] / seconds[best]
        print(*shape, best, f"{seconds[best] * 1e6:.0f} µs, {gain:.2f}x the table's", flush=True)
        best = best if gain >= LEAST_GAIN else current
        if shape[:2] == ("gather", "half") and best.depth == shape.width:
            best = best._replace(depth=64)  # Only this layer's narrow input held it down.
        table[card.architecture, shape.product, shape.precision][shape.width] = tuple(best)
    measured = tile_table.MEASURED | {card.architecture: torch.cuda.get_device_name(device)}
    options.output.write_text(table_source(table, measured))


def _candidates(card: Card, shape: Shape) -> set[Tile]:
    width, is_half = shape.width, shape.precision == "half"
    widest = min(width, 256 if is_half else 128)
    columns = {widest, min(widest, 128 if is_half else 64)}
    depths = {32, 64} if is_half else {16, 32}
    if shape.product == "gather":
        # Layers share a map's tiles only if they agree on the rows, so those stay as they are.
        rows = {choose_tile(card, *shape, width).rows}
        blocks, depths = itertools.product(rows, columns), {min(d, width) for d in depths}
    else:
        blocks = zip([min(each, 128) for each in columns], columns, strict=True)  # type: ignore[assignment]
        depths = {2 * each for each in depths} if width <= 64 else depths
    # Loading through an index takes two stages per buffer.
    stages = ((5, 7) if is_half else (3, 5)) if card.is_nvidia else (1, 2)
    return {
        Tile(*block, depth, warps, stage, 1)
        for block, depth, stage in itertools.product(blocks, depths, stages)
        for warps in ((2, 4) if block[0] * block[1] <= 64 * 64 else (4, 8))
        if block[0] * block[1] <= 32 * warps * (128 if is_half else 64)  # The sums' registers.
    }


def _those_that_work(trials: list[tuple[Shape, Tile]], device: str) -> list[tuple[Shape, Tile]]:
    """Compiles on every core, and leaves the kernels in Triton's cache."""
    workers = min(16, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return list(itertools.compress(trials, pool.map(functools.partial(_works, device), trials)))


def _works(device: str, trial: tuple[Shape, Tile]) -> bool:
    try:
        _timed(lambda run: run(), device, 2, *trial)
    except BackendBroken:  # Most often, it needs more shared memory than the card has.
        return False
    return True


def _seconds(device: str, shape: Shape, tile: Tile) -> float:
    return statistics.geometric_mean(
        _timed(device_seconds, device, each, shape, tile) for each in RESOLUTIONS[shape.width]
    )


def _timed(
    timer: Callable[[Callable[[], Any]], Any],
    device: str,
    resolution: int,
    shape: Shape,
    tile: Tile,
) -> Any:
    from sparse3d._triton import products  # The table can be written without Triton.

    torch.set_float32_matmul_precision("high" if shape.precision == "tf32" else "highest")
    table = _table(device, resolution)
    feats, grad, weight = _operands(device, table.target_count, shape.precision, shape.width)

    def run() -> None:
        if shape.product == "gather":  # One tile serves both of the weight's layouts.
            products.gather_multiply(feats, weight, None, table, False)
            products.gather_multiply(grad, weight.swapaxes(1, 3), None, table, True)
        else:
            products.weight_gradient(grad, feats, table, 1)

    with mock.patch.object(products, "choose_tile", lambda *_: tile):
        return timer(run)


@functools.cache
def _table(device: str, resolution: int) -> NeighbourTable:
    ops = DevicePlanOps(torch.empty(0, device=device).device)
    sites = SiteSet(ops, ops.adopt(sphere_shell(resolution)))
    return sites.submanifold_map(KernelGeometry.submanifold(3), search_sorted).table


@functools.lru_cache(maxsize=2)
def _operands(device: str, rows: int, precision: str, width: int) -> tuple[torch.Tensor, ...]:
    dtype = torch.float16 if precision == "half" else torch.float32
    shapes = (rows, width), (rows, width), (1, width, 27, width)
    return tuple(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)


def table_source(table: dict[Any, Any], measured: dict[str, str]) -> str:
    lines = [f'"""{tile_table.__doc__}"""', ""]
    cards = "".join(f"    {key!r}: {name!r},\n" for key, name in sorted(measured.items()))
    lines += ["MEASURED: dict[str, str] = {" + (cards and f"\n{cards}") + "}", ""]
    lines += ["TILES: dict[tuple[str, str, str], dict[int, tuple[int, ...]]] = {"]
    for key, by_width in sorted(table.items()):
        lines += [f"    {key}: {{", *(f"        {w}: {t}," for w, t in by_width.items()), "    },"]
    return lines[0] + "\n".join(["", *lines[1:], "}", ""]).replace("'", '"')


if __name__ == "__main__":
    main()
