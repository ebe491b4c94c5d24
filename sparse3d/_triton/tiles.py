"""Tile shapes, looked up by architecture, precision and channels. The voxel count plays no part."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .cards import Card
from .tile_table import TILES

WIDTHS = (16, 32, 64, 128, 256)
# One value for all widths, since layers share a map's tiles only if they agree on the rows.
HALF_ROWS = "gather/half/rows"


class Tile(NamedTuple):
    """A program's block of the result, how much it sums per step, and how it is run."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    crowd: int  # A sum is split until there are up to this many programs for each processor.


def choose_tile(
    card: Card,
    product: str,
    precision: str,
    ins: int,
    outs: int,
    tuned: Mapping[str, Any] | None = None,
) -> Tile:
    """The tile of "gather" or "weight" in "half", "tf32" or "float32", for one group's channels."""
    width, tuned = _fitted(outs if product == "gather" else max(ins, outs), WIDTHS[-1]), tuned or {}
    name = setting_name(product, precision, width)
    tile = Tile(*tuned.get(name, listed_tile(card, product, precision, width)))
    if (product, precision) == ("gather", "half"):
        tile = tile._replace(rows=tuned.get(HALF_ROWS, tile.rows))
    return clipped(tile, product, ins, outs)


def setting_name(product: str, precision: str, width: int) -> str:
    return f"{product}/{precision}/{width}"


def listed_tile(card: Card, product: str, precision: str, width: int) -> Tile:
    by_vendor = TILES["nvidia" if card.is_nvidia else "amd", product, precision]
    by_width = TILES.get((card.architecture, product, precision), by_vendor)
    return Tile(*by_width[max(each for each in by_width if each <= width)])


def clipped(tile: Tile, product: str, ins: int, outs: int) -> Tile:
    """`tile`, cut down where it would mostly hold padding."""
    if product == "gather":
        depth = _fitted(ins, tile.depth, slack=1.15)
        columns = _fitted(outs, tile.columns)
        # Rows that are not whole vectors take more addresses than four warps have registers for.
        warps = 8 if columns >= 128 and (ins % 8 or outs % 8) else tile.warps
        return tile._replace(columns=columns, depth=depth, warps=warps)
    rows, columns = _fitted(outs, tile.rows), _fitted(ins, tile.columns)
    warps = tile.warps if rows * columns >= 128 * 128 else min(tile.warps, 4)
    return tile._replace(rows=rows, columns=columns, warps=warps)


def _fitted(channels: int, limit: int, slack: float = 1.34) -> int:
    """The widest block up to `limit` that pads `channels` little more than blocks of 32 do."""

    def padded(width: int) -> int:
        return -(-channels // width) * width

    allowed = slack * padded(16 if channels <= 16 else 32)
    return max(width for width in WIDTHS if width <= limit and padded(width) <= allowed)
