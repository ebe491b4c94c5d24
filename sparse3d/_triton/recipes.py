"""All that a launch owes to the layer and the card, and not to the voxels. Each is made once."""

import math
from typing import Any, NamedTuple

from .launch import ceil_div
from .tile_tuning import TileTuning
from .tiles import Tile, choose_tile

# A split must sum this much to repay writing and adding its float32 copy of the result.
_STEPS_PER_SPLIT = 32
_NARROW_CROWD = 16
# Steps shallower than this should cost more than the copy that joins two sources.
_LEAST_SEAM_DEPTH = 32


class Recipe(NamedTuple):
    layout: str  # What the kernel reads: "plain", "swapped", "tf32" or "narrow".
    constants: dict[str, Any]
    width: int  # The output channels of all groups.
    rows: int
    blocks: int  # Programs for each tile of rows, or for each piece of a tap's pairs.
    crowd: int  # A sum is split until the card has up to this many programs.
    most_splits: int = 1
    has_seam: bool = False  # Whether it reads two sources where they lie.


def gather_recipe(
    tuning: TileTuning, precision: str, shape: tuple[int, ...], is_contiguous: bool, seam: int
) -> Recipe:
    """For a weight of this shape. `seam` is the width of the first of two sources, or 0."""
    groups, outs, taps, ins = shape
    if _is_narrow(groups, ins, outs):
        return _narrow_recipe(tuning, shape, 1)
    # Half-precision tensor cores read either layout, so neither direction copies the weight.
    # TF32 ones want input channels adjacent, and plain float32 arithmetic output channels.
    swapped = precision == "float32" or (precision == "half" and not is_contiguous)
    tile = choose_tile(tuning.card, "gather", precision, ins, outs, tuning.values)
    # No step may straddle the seam. TF32 copies its features anyway, to round them.
    depth = math.gcd(tile.depth, seam)
    may_have_seam = 0 < seam < ins and groups == 1 and precision != "tf32"
    may_have_seam &= tuning.card.is_nvidia  # Older AMD compilers cannot choose between pointers.
    has_seam = may_have_seam and depth >= min(tile.depth, _LEAST_SEAM_DEPTH)
    tile = tile._replace(depth=depth) if has_seam else tile
    return Recipe(
        "tf32" if precision == "tf32" else "swapped" if swapped else "plain",
        _constants(shape, tile, precision) | {"SWAPPED": swapped, "SEAM": seam * has_seam},
        groups * outs,
        tile.rows,
        groups * ceil_div(outs, tile.columns),
        tile.crowd * tuning.card.processors,
        taps * ceil_div(ins, tile.depth) // _STEPS_PER_SPLIT,
        has_seam,
    )


def weight_recipe(tuning: TileTuning, precision: str, shape: tuple[int, ...]) -> Recipe:
    groups, outs, _, ins = shape
    if _is_narrow(groups, ins, outs):
        return _narrow_recipe(tuning, shape, ins)
    tile = choose_tile(tuning.card, "weight", precision, ins, outs, tuning.values)
    return Recipe(
        "tf32" if precision == "tf32" else "plain",
        _constants(shape, tile, precision),
        groups * outs,
        tile.rows,
        groups * ceil_div(outs, tile.rows) * ceil_div(ins, tile.columns),
        tile.crowd * tuning.card.processors,
    )


def _is_narrow(groups: int, ins: int, outs: int) -> bool:
    return groups > 1 and (min(ins, outs) == 1 or ins * outs <= 16)


def _narrow_recipe(tuning: TileTuning, shape: tuple[int, ...], programs_per_block: int) -> Recipe:
    width = shape[0] * shape[1]
    columns = min(128, max(16, 1 << (width - 1).bit_length()))
    rows, blocks = 2048 // columns, programs_per_block * ceil_div(width, columns)
    constants = _channels(shape) | {"ROWS": rows, "COLUMNS": columns}
    return Recipe("narrow", constants, width, rows, blocks, _NARROW_CROWD * tuning.card.processors)


def _channels(shape: tuple[int, ...]) -> dict[str, Any]:
    return {"GROUPS": shape[0], "IN": shape[3], "OUT": shape[1]}


def _constants(shape: tuple[int, ...], tile: Tile, precision: str) -> dict[str, Any]:
    return _channels(shape) | {
        "PRECISION": precision,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
