"""The two products as implicit matrix multiplication: rows are gathered inside the loop.

IN and OUT are the channels of one group. Every offset into features is 64-bit.
"""

import triton
import triton.language as tl

from .epilogue import finished
from .launch import kernel
from .pieces import piece_at


@triton.jit
def _accumulate(
    sums: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "float32":
        # Adding whole products keeps rounding error far below that of one long chain of terms.
        # With a plus sign here the compiler would make that chain after all.
        sums -= tl.dot(left, right, input_precision="ieee") * -1.0
    elif PRECISION == "tf32":
        sums = tl.dot(left, right, sums, input_precision="tf32")
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def _within(channels: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Which channels exist. A constant where blocks fit exactly, which costs nothing."""
    return (channels < COUNT) | (COUNT % BLOCK == 0)


@kernel
def gather_multiply(
    feats: tl.tensor,
    later_feats: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tile_rows: tl.tensor,
    tile_counts: tl.tensor,
    tile_taps: tl.tensor,
    tile_sources: tl.tensor,
    target_count: tl.int32,
    taps: tl.int32,
    mirrored: tl.int32,
    splits: tl.int32,
    GROUPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    SWAPPED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SEAM: tl.constexpr,
    SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """`weight` is contiguous as (G, OUT, K, IN), or as (G, IN, K, OUT) if SWAPPED.

    Any `later_feats` has the input channels from SEAM on, which is a multiple of DEPTH.
    A split sum leaves the residual and the activation to whatever adds up its partial sums.
    """
    ACROSS: tl.constexpr = (OUT + COLUMNS - 1) // COLUMNS
    STEPS: tl.constexpr = (IN + DEPTH - 1) // DEPTH
    # Programs that gather the same rows are neighbours, so all but one find them in cache.
    program = tl.program_id(0)
    columns = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    group = program // ACROSS % GROUPS
    split = program // (ACROSS * GROUPS) % splits
    # Later tiles have more taps. Started first, they leave the short ones to fill the gaps.
    tile = ((target_count - 1) // ROWS - program // (ACROSS * GROUPS) // splits).to(tl.int64)
    place, depth = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    has_column = _within(columns, OUT, COLUMNS)

    pitch = taps.to(tl.int64)
    feats += group * IN
    weight += group * pitch * (IN * OUT)
    if SWAPPED:
        weight += depth[:, None] * pitch * OUT + columns[None, :]
    else:
        weight += depth[:, None] + columns[None, :] * pitch * IN
    tile_taps += tile * taps
    tile_sources += tile * taps * ROWS

    # One flat loop over slots and channels, since only an innermost loop is pipelined.
    steps = tl.load(tile_counts + tile) * STEPS
    share = (steps + splits - 1) // splits
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        slot, first = step // STEPS, step % STEPS * DEPTH
        tap = tl.load(tile_taps + slot)
        tap = tl.where(mirrored != 0, taps - 1 - tap, tap)
        sources = tl.load(tile_sources + slot * ROWS + place)
        has_depth = _within(first + depth, IN, DEPTH)
        if later_feats is None:
            starts = feats + sources.to(tl.int64)[:, None] * (GROUPS * IN)
            gathered = starts + (first + depth)[None, :]
        else:
            is_later = first >= SEAM
            width = tl.where(is_later, IN - SEAM, SEAM)
            origin = tl.where(is_later, later_feats + (first - SEAM), feats + first)
            gathered = origin + (sources.to(tl.int64)[:, None] * width + depth[None, :])
        left = tl.load(gathered, (sources >= 0)[:, None] & has_depth[None, :], 0.0)
        shift = (first * pitch + tap) * OUT if SWAPPED else tap.to(tl.int64) * IN + first
        right = tl.load(weight + shift, has_depth[:, None] & has_column[None, :], 0.0)
        sums = _accumulate(sums, left, right, PRECISION)

    columns += group * OUT
    rows = tl.load(tile_rows + tile * ROWS + place).to(tl.int64)
    inside = (rows >= 0)[:, None] & has_column[None, :]
    if bias is not None:
        shifts = tl.load(bias + columns, has_column, 0.0).to(tl.float32)
        sums += tl.where(split == 0, shifts, 0.0)[None, :]
    # Decided at run time, so that a change in the voxel count compiles nothing.
    if splits == 1:
        whole = out + rows[:, None] * (GROUPS * OUT) + columns[None, :]
        offsets = rows[:, None] * (GROUPS * OUT) + columns[None, :]
        results = finished(sums, residual, offsets, inside, SLOPE, ACTIVATION)
        tl.store(whole, results.to(out.dtype.element_ty), inside)
    else:
        rows += split.to(tl.int64) * target_count
        tl.store(partials + rows[:, None] * (GROUPS * OUT) + columns[None, :], sums, inside)


@kernel
def weight_gradient(
    target_feats: tl.tensor,
    source_feats: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    pair_targets: tl.tensor,
    pair_sources: tl.tensor,
    starts: tl.tensor,
    pitch: tl.int32,
    taps: tl.int32,
    piece_runs: tl.int32,
    turns: tl.int32,
    GROUPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program sums ROWS x COLUMNS of one tap's (OUT, IN) matrix, DEPTH pairs at a time."""
    ACROSS: tl.constexpr = (IN + COLUMNS - 1) // COLUMNS
    DOWN: tl.constexpr = (OUT + ROWS - 1) // ROWS
    program = tl.program_id(0)
    columns = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    rows = program // ACROSS % DOWN * ROWS + tl.arange(0, ROWS)
    group = program // (ACROSS * DOWN) % GROUPS
    tap = program // (ACROSS * DOWN * GROUPS) % taps
    turn = program // (ACROSS * DOWN * GROUPS) // taps
    has_row, has_column = _within(rows, OUT, ROWS), _within(columns, IN, COLUMNS)
    rows += group * OUT

    exists, first, count, partial = piece_at(starts, pitch, piece_runs, tap, turn, turns)
    if not exists:
        return
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, count, DEPTH):
        pair = done + tl.arange(0, DEPTH)
        targets = tl.load(pair_targets + first + pair).to(tl.int64)
        sources = tl.load(pair_sources + first + pair).to(tl.int64)
        # Addressed as its transpose: with `tl.trans` the load is not pipelined on most cards.
        lefts = target_feats + targets[None, :] * (GROUPS * OUT) + rows[:, None]
        rights = source_feats + sources[:, None] * (GROUPS * IN) + (group * IN + columns)[None, :]
        left = tl.load(lefts, (targets >= 0)[None, :] & has_row[:, None], 0.0)
        right = tl.load(rights, (sources >= 0)[:, None] & has_column[None, :], 0.0)
        sums = _accumulate(sums, left, right, PRECISION)

    inside = has_row[:, None] & has_column[None, :]
    if partial < 0:
        cells = (rows.to(tl.int64) * taps + tap)[:, None] * IN + columns[None, :]
        tl.store(out + cells, sums.to(out.dtype.element_ty), inside)
    else:
        cells = (partial * (GROUPS * OUT) + rows)[:, None] * IN + columns[None, :]
        tl.store(partials + cells, sums, inside)


@kernel
def round_to_tf32(values: tl.tensor, out: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    """Tensor cores cut off the low bits, which would shrink every product."""
    items = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + items, items < count, 0.0)
    bits = (value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    rounded = tl.where(value == value, bits.to(tl.float32, bitcast=True), float("nan"))
    tl.store(out + items, rounded, items < count)
