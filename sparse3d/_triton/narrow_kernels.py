"""The two products for depthwise and other narrow groups, where a matrix tile would hold zeros.

A lane is one output channel, of any group. IN and OUT are the channels of one group.
"""

import triton
import triton.language as tl

from .epilogue import finished
from .launch import kernel
from .pieces import piece_at


@triton.jit
def _read_by(
    columns: tl.tensor, member: tl.tensor, IN: tl.constexpr, OUT: tl.constexpr
) -> tl.tensor:
    """Which input channel is that member of each output channel's group."""
    # Spelled out for depthwise layers, so that the compiler sees whole vectors to load.
    return columns if IN * OUT == 1 else columns // OUT * IN + member


@kernel
def gather_multiply(
    feats: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    target_count: tl.int32,
    taps: tl.int32,
    mirrored: tl.int32,
    GROUPS: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """`weight` is contiguous as (K, IN, G, OUT)."""
    WIDTH: tl.constexpr = GROUPS * OUT
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, has_column = rows < target_count, columns < WIDTH
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for slot in range(taps):
        tap = tl.where(mirrored != 0, taps - 1 - slot, slot).to(tl.int64)
        sources = tl.load(entries + rows * taps + slot, live, -1).to(tl.int64)
        present = (sources >= 0)[:, None] & has_column[None, :]
        for member in range(IN):
            cells = sources[:, None] * (GROUPS * IN) + _read_by(columns, member, IN, OUT)[None, :]
            factors = tl.load(weight + (tap * IN + member) * WIDTH + columns, has_column, 0.0)
            values = tl.load(feats + cells, present, 0.0)
            sums += values.to(tl.float32) * factors.to(tl.float32)[None, :]
    if bias is not None:
        sums += tl.load(bias + columns, has_column, 0.0).to(tl.float32)[None, :]
    inside = live[:, None] & has_column[None, :]
    offsets = rows[:, None] * WIDTH + columns[None, :]
    sums = finished(sums, residual, offsets, inside, SLOPE, ACTIVATION)
    tl.store(out + rows[:, None] * WIDTH + columns[None, :], sums.to(out.dtype.element_ty), inside)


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = GROUPS * OUT
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0)
    columns = program % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    member = program // ACROSS % IN
    tap, turn = program // (ACROSS * IN) % taps, program // (ACROSS * IN) // taps
    has_column, read = columns < WIDTH, _read_by(columns, member, IN, OUT)

    exists, first, count, partial = piece_at(starts, pitch, piece_runs, tap, turn, turns)
    if not exists:
        return
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, count, ROWS):
        pair = done + tl.arange(0, ROWS)
        targets = tl.load(pair_targets + first + pair).to(tl.int64)
        sources = tl.load(pair_sources + first + pair).to(tl.int64)
        inside = (targets >= 0)[:, None] & has_column[None, :]
        left = tl.load(target_feats + targets[:, None] * WIDTH + columns[None, :], inside, 0.0)
        right = tl.load(
            source_feats + sources[:, None] * (GROUPS * IN) + read[None, :], inside, 0.0
        )
        sums += left.to(tl.float32) * right.to(tl.float32)
    total = tl.sum(sums, 0)
    if partial < 0:
        cells = (columns.to(tl.int64) * taps + tap) * IN + member
        tl.store(out + cells, total.to(out.dtype.element_ty), has_column)
    else:
        tl.store(partials + (partial * WIDTH + columns) * IN + member, total, has_column)
