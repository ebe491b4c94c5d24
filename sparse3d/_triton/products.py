"""Launching the two products: precision, weight layout, tile, and how far to split the sum."""

import functools
from typing import Any

import torch

from sparse3d_shared._geometry.neighbours import NeighbourTable

from . import matrix_kernels, narrow_kernels
from .cards import Card, card_of
from .launch import ceil_div, launch
from .pieces import add_partials, cut_into
from .schedules import entries_of, pairs_of, tiles_of
from .tiles import Tile, choose_tile

# A split must sum this much to repay writing and adding its float32 copy of the result.
_STEPS_PER_SPLIT = 32
_NARROW_CROWD = 16


def gather_multiply(
    feats: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    table: NeighbourTable,
    mirrored: bool,
) -> torch.Tensor:
    groups, outs, taps, ins = weight.shape
    count, card, feats = table.target_count, card_of(feats.device), feats.contiguous()
    out = feats.new_empty((count, groups * outs))
    if count == 0:
        return out
    bias = None if bias is None else bias.contiguous()
    channels = {"GROUPS": groups, "IN": ins, "OUT": outs}
    if _is_narrow(groups, ins, outs):
        rows, columns = _narrow_block(groups * outs)
        programs = ceil_div(count, rows) * ceil_div(groups * outs, columns)
        operands = feats, weight.permute(2, 3, 0, 1).contiguous(), bias, out
        arguments = *operands, entries_of(table, feats.device), count, taps, int(mirrored)
        kernel = narrow_kernels.gather_multiply
        launch(kernel, programs, *arguments, **channels, ROWS=rows, COLUMNS=columns)
        return out

    precision = _precision(card, feats.dtype)
    # Half-precision tensor cores read either layout, so neither direction copies the weight.
    # TF32 ones want input channels adjacent, and plain float32 arithmetic output channels.
    swapped = precision == "float32" or (precision == "half" and not weight.is_contiguous())
    weight = (weight.swapaxes(1, 3) if swapped else weight).contiguous()
    if precision == "tf32":
        feats, weight = _rounded_to_tf32(feats), _rounded_to_tf32(weight)
    tile = choose_tile(card, "gather", precision, ins, outs)
    programs = ceil_div(count, tile.rows) * groups * ceil_div(outs, tile.columns)
    most = taps * ceil_div(ins, tile.depth) // _STEPS_PER_SPLIT
    splits = max(1, min(tile.crowd * card.processors // programs, most))
    partials = _partials(splits if splits > 1 else 0, out.shape, out.device)
    launch(
        matrix_kernels.gather_multiply,
        programs * splits,
        *(feats, weight, bias, out, partials),
        *tiles_of(table, tile.rows, feats.device),
        *(count, taps, int(mirrored), splits),
        **channels,
        SWAPPED=swapped,
        **_constants(tile, precision),
    )
    return out if splits == 1 else out.copy_(partials.sum(0))


def weight_gradient(
    target_feats: torch.Tensor, source_feats: torch.Tensor, table: NeighbourTable, groups: int
) -> torch.Tensor:
    outs, ins, taps = target_feats.shape[1] // groups, source_feats.shape[1] // groups, table.taps
    out = source_feats.new_empty((groups, outs, taps, ins))
    if table.target_count == 0 or table.source_count == 0:
        return out.zero_()
    card, pairs = card_of(out.device), pairs_of(table, out.device)
    feats = [target_feats.contiguous(), source_feats.contiguous()]
    channels = {"GROUPS": groups, "IN": ins, "OUT": outs}
    if _is_narrow(groups, ins, outs):
        rows, columns = _narrow_block(groups * outs)
        kernel, constants = narrow_kernels.weight_gradient, {"ROWS": rows, "COLUMNS": columns}
        blocks, crowd = ins * ceil_div(groups * outs, columns), _NARROW_CROWD
    else:
        precision = _precision(card, out.dtype)
        if precision == "tf32":
            feats = [_rounded_to_tf32(each) for each in feats]
        tile = choose_tile(card, "weight", precision, ins, outs)
        kernel, constants = matrix_kernels.weight_gradient, _constants(tile, precision)
        blocks, crowd = groups * ceil_div(outs, tile.rows) * ceil_div(ins, tile.columns), tile.crowd
    cut = cut_into(pairs.runs, crowd * card.processors // blocks)
    partials = _partials(cut.partials, (groups * outs, ins), out.device)
    launch(
        kernel,
        cut.turns * taps * blocks,
        *(*feats, out, partials, pairs.targets, pairs.sources, pairs.starts, pairs.pitch),
        *(taps, cut.runs, cut.turns),
        **channels,
        **constants,
    )
    add_partials(partials, out, pairs, cut)
    return out


def _is_narrow(groups: int, ins: int, outs: int) -> bool:
    return groups > 1 and (min(ins, outs) == 1 or ins * outs <= 16)


def _narrow_block(width: int) -> tuple[int, int]:
    columns = min(128, max(16, 1 << (width - 1).bit_length()))
    return 2048 // columns, columns


def _precision(card: Card, dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    # From PyTorch 2.9 on, the older switch raises if the newer one has been set.
    matmul = torch.backends.cuda.matmul
    chosen = getattr(matmul, "fp32_precision", None)
    allowed = matmul.allow_tf32 if chosen is None else chosen == "tf32"
    return "tf32" if allowed and card.has_tf32 else "float32"


def _rounded_to_tf32(values: torch.Tensor) -> torch.Tensor:
    out, count = values.new_empty(values.shape), values.numel()
    launch(matrix_kernels.round_to_tf32, ceil_div(count, 1024), values, out, count, BLOCK=1024)
    return out


def _partials(count: int, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    if count == 0:
        return _no_partials(device)
    return torch.empty((count, *shape), dtype=torch.float32, device=device)


@functools.cache
def _no_partials(device: torch.device) -> torch.Tensor:
    """Even an empty allocation costs a small layer some percent of its time."""
    return torch.empty(0, dtype=torch.float32, device=device)


def _constants(tile: Tile, precision: str) -> dict[str, Any]:
    return {
        "PRECISION": precision,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
