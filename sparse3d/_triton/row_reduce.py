"""Pooling, resampling and every other reduction over a `RowMap`, in one pass."""

import torch
import triton.language as tl

from sparse3d_shared._geometry.row_maps import RowMap

from .launch import ceil_div, kernel, launch

# A lane reads its target's entries one after another, which for longer lists idles the card.
MOST_ENTRIES = 256
_BLOCK_ELEMENTS = 1024


def reduce_rows(op: str, rows: RowMap, feats: torch.Tensor, *sides: torch.Tensor) -> torch.Tensor:
    count, channels = rows.target_count, feats.shape[1]
    out = feats.new_empty((count, channels))
    source_side, target_side = [side.contiguous() for side in sides] or (None, None)
    plan = [
        None if each is None else torch.as_tensor(each, device=feats.device).contiguous()
        for each in (rows.starts, rows.sources, rows.weights)
    ]
    columns = min(256, 1 << (channels - 1).bit_length())
    block_rows = min(128, _BLOCK_ELEMENTS // columns)
    launch(
        _reduce_rows,
        ceil_div(count, block_rows) * ceil_div(channels, columns),
        *(feats.contiguous(), source_side, target_side, out, *plan, count),
        IS_MAX=op == "max",
        CHANNELS=channels,
        ROWS=block_rows,
        COLUMNS=columns,
    )
    return out


@kernel
def _reduce_rows(
    feats: tl.tensor,
    source_side: tl.tensor,
    target_side: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    count: tl.int32,
    IS_MAX: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    first = tl.load(starts + rows, rows < count, 0)
    lengths = (tl.load(starts + rows + 1, rows < count, 0) - first).to(tl.int32)
    targets, inside = rows * CHANNELS + columns, (rows < count) & (columns < CHANNELS)
    if target_side is not None:
        ours = tl.load(target_side + targets, inside, 0.0)
    nothing: tl.constexpr = float("-inf") if IS_MAX else 0.0
    result = tl.full((ROWS, COLUMNS), nothing, tl.float32)
    for done in range(0, tl.max(lengths), 2):
        for ahead in tl.static_range(2):  # Two rows are in flight at once.
            entry, exists = first + done + ahead, done + ahead < lengths
            cells = tl.load(sources + entry, exists, 0).to(tl.int64) * CHANNELS + columns
            values = tl.load(feats + cells, exists & inside, nothing).to(tl.float32)
            if weights is not None:
                values *= tl.load(weights + entry, exists, 0.0).to(tl.float32)
            if target_side is not None:
                theirs = tl.load(source_side + cells, exists & inside, 0.0)
                values = tl.where(theirs == ours, values, 0.0)
            if IS_MAX:
                result = tl.where((values > result) | (values != values), values, result)
            else:
                result += values
    result = tl.where(lengths > 0, result, 0.0)
    tl.store(out + targets, result.to(out.dtype.element_ty), inside)
