"""Cutting the weight gradient's pairs into pieces of about equal size, and adding up their sums.

A tap with one piece writes its result itself. Each piece of any other writes a float32 partial sum.
"""

import bisect
import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .launch import ceil_div, kernel, launch
from .schedules import PAIR_RUN, Pairs

# A piece must sum this many runs of pairs to repay writing and adding its partial sum.
_LEAST_RUNS = 4
# A piece's size over an even share: the most with one piece each, and the size with several.
_MOST_SHARES, _SMALL_SHARES = 1.2, 1 / 3
_CELLS = 256


class Cut(NamedTuple):
    runs: int  # The most runs of pairs in a piece.
    turns: int  # The most pieces of a tap.
    partials: int


@functools.lru_cache(maxsize=256)
def cut_into(runs_by_tap: tuple[int, ...], pieces: int) -> Cut:
    """The finest cut with at most so many pieces, or a much finer one if that is uneven."""

    def fits(size: int) -> bool:
        return sum([-(-runs // size) for runs in runs_by_tap]) <= pieces

    longest = max(*runs_by_tap, _LEAST_RUNS)
    share = sum(runs_by_tap) / max(pieces, 1)
    size = bisect.bisect_left(range(longest), True, _LEAST_RUNS, key=fits)
    if size > math.ceil(_MOST_SHARES * share) or not fits(size):
        size = max(_LEAST_RUNS, min(size, math.ceil(_SMALL_SHARES * share)))
    partials = sum([-(-runs // size) for runs in runs_by_tap if runs > size])
    return Cut(size, ceil_div(longest, size), partials)


def add_partials(partials: torch.Tensor, out: torch.Tensor, pairs: Pairs, cut: Cut) -> None:
    """Complete the (G, OUT, K, IN) `out` from (P, G * OUT, IN) partial sums, in a fixed order."""
    if cut.partials:
        (_, lines, ins), taps = partials.shape, len(pairs.runs)
        programs = taps * ceil_div(lines * ins, _CELLS)
        arguments = partials, out, pairs.starts, pairs.pitch, cut.runs, taps, lines * ins, ins
        launch(_add_partials, programs, *arguments, CELLS=_CELLS)


@triton.jit
def _runs_before(starts: tl.tensor, pitch: tl.tensor, tap: tl.tensor) -> tl.tensor:
    return tl.load(starts + tap.to(tl.int64) * pitch) // PAIR_RUN


@triton.jit
def _pieces_of(starts: tl.tensor, pitch: tl.tensor, size: tl.tensor, tap: tl.tensor) -> tl.tensor:
    runs = (_runs_before(starts, pitch, tap + 1) - _runs_before(starts, pitch, tap)).to(tl.int32)
    return tl.maximum((runs + size - 1) // size, 1)


@triton.jit
def _first_partial(
    starts: tl.tensor, pitch: tl.tensor, size: tl.tensor, tap: tl.tensor
) -> tl.tensor:
    counts = tl.zeros((32,), tl.int32)
    for first in range(0, tap, 32):
        earlier = first + tl.arange(0, 32)
        pieces = _pieces_of(starts, pitch, size, tl.minimum(earlier, tap))
        counts += tl.where((earlier < tap) & (pieces > 1), pieces, 0)
    return tl.sum(counts, 0).to(tl.int64)


@triton.jit
def piece_at(
    starts: tl.tensor,
    pitch: tl.tensor,
    size: tl.tensor,
    tap: tl.tensor,
    turn: tl.tensor,
    turns: tl.tensor,
) -> tl.tensor:
    """Whether a tap has a piece at this turn; its first pair, their number, its partial sum or -1.

    Every tap spreads its pieces over all turns, so one turn reads about the same rows, from cache.
    """
    pieces = _pieces_of(starts, pitch, size, tap).to(tl.int64)
    piece = pieces * turn // turns
    first = _runs_before(starts, pitch, tap)
    runs = _runs_before(starts, pitch, tap + 1) - first
    skipped = runs * piece // pieces
    count = (runs * (piece + 1) // pieces - skipped).to(tl.int32)
    partial = tl.where(pieces > 1, _first_partial(starts, pitch, size, tap) + piece, -1)
    exists = pieces * (turn + 1) // turns > piece
    return exists, (first + skipped) * PAIR_RUN, count * PAIR_RUN, partial


@kernel
def _add_partials(
    partials: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    pitch: tl.int32,
    size: tl.int32,
    taps: tl.int32,
    count: tl.int32,
    ins: tl.int32,
    CELLS: tl.constexpr,
) -> None:
    tap = tl.program_id(0) % taps
    pieces = _pieces_of(starts, pitch, size, tap)
    if pieces > 1:
        cells = tl.program_id(0) // taps * CELLS + tl.arange(0, CELLS)
        first, sums = _first_partial(starts, pitch, size, tap), tl.zeros((8, CELLS), tl.float32)
        for done in range(0, pieces, 8):
            piece = done + tl.arange(0, 8)[:, None]
            inside = (piece < pieces) & (cells < count)[None, :]
            sums += tl.load(partials + (first + piece) * count + cells[None, :], inside, 0.0)
        places = ((cells // ins).to(tl.int64) * taps + tap) * ins + cells % ins
        tl.store(out + places, tl.sum(sums, 0).to(out.dtype.element_ty), cells < count)
