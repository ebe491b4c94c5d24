"""Turning a block of a table into each tap's list of the pairs that exist.

A pair is an int64: the source row in its low half, and the target in its high half. One scratch
array holds the lists of up to `TAPS_AT_ONCE` taps, after as many words for where each one ends.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from .arguments import Scratch
from .memory import odd_multiple
from .vectors import TILE_ROWS, buffered, copy_row, lane_bits, prefetch

TAPS_AT_ONCE = 32
SOURCE_MASK = (1 << 32) - 1
# A list is followed by this many pairs that tiles may fetch, after those that fill its last tile.
LOOKAHEAD = 32
_SLACK = LOOKAHEAD + 2 * TILE_ROWS
_ROWS_AHEAD = 16


def pair_scratch(rows: int) -> Scratch:
    """Room for the lists of up to `rows` rows."""
    pitch = odd_multiple(rows + _SLACK, 8)
    return Scratch(TAPS_AT_ONCE * (1 + pitch), np.int64)


@numba.njit(forceinline=True)
def list_bounds(lists: np.ndarray, number: int) -> tuple[int, int]:
    """Where the list of the `number`th collected tap starts and ends."""
    return TAPS_AT_ONCE + number * (len(lists) // TAPS_AT_ONCE - 1), lists[number]


@numba.njit
def collect_pairs(
    table: np.ndarray,
    taps: int,
    first_tap: int,
    end_tap: int,
    first_row: int,
    rows: int,
    target_pitch: int,
    lists: np.ndarray,
    order: np.ndarray,
) -> None:
    """List the pairs of some taps. The target is `(row - first_row) * target_pitch`."""
    at = np.uint64  # Unsigned indices spare Numba's test for negative ones.
    for number in range(TAPS_AT_ONCE):
        lists[number] = list_bounds(lists, number)[0]
    wanted = (1 << (end_tap - first_tap)) - 1
    for row in range(rows):
        place, later = first_row + row, first_row + row + _ROWS_AHEAD
        if len(order):
            place, later = order[at(place)], order[at(min(later, len(order) - 1))]
        entry = place * taps + first_tap
        for line in range(0, TAPS_AT_ONCE + 1, 16):
            prefetch(table, later * taps + first_tap + line)
        if entry + TAPS_AT_ONCE <= len(table):
            present = _non_negative_bits(table, entry) & wanted
        else:
            present = 0
            for number in range(end_tap - first_tap):
                present |= (table[entry + number] >= 0) << number
        target = row * target_pitch << 32
        while present:
            number = trailing_zeros(present)
            present &= present - 1
            end = lists[at(number)]
            lists[at(end)] = target + table[at(entry + number)]
            lists[at(number)] = end + 1


@numba.njit(forceinline=True)
def seal_lists(lists: np.ndarray, count: int, spare_target: int) -> None:
    """Fill each list's last tile with pairs that go to a spare row, and put the next list after."""
    for number in range(count - 1, -1, -1):
        first, end = list_bounds(lists, number)
        if end > first:
            filler = (spare_target << 32) + (lists[np.uint64(end - 1)] & SOURCE_MASK)
            for place in range(TILE_ROWS):
                lists[np.uint64(end + place)] = filler
        whole = first + -(-(end - first) // TILE_ROWS) * TILE_ROWS
        following = list_bounds(lists, min(number + 1, count - 1))[0]
        copy_row(LOOKAHEAD, lists, following, lists, whole)


@numba.njit(forceinline=True)
def next_tap_list(
    table: np.ndarray, taps: int, tap: int, first_row: int, rows: int, lists: np.ndarray
) -> tuple[int, int]:
    """The bounds of a tap's list, for a caller that takes every tap in order."""
    if tap % TAPS_AT_ONCE == 0:
        collect_pairs(
            table, taps, tap, min(tap + TAPS_AT_ONCE, taps), first_row, rows, 1, lists, table[:0]
        )
    return list_bounds(lists, tap % TAPS_AT_ONCE)


@intrinsic
def _non_negative_bits(typing_context: Any, table: Any, entry: Any) -> Any:
    """A bit for each of `TAPS_AT_ONCE` entries, from one vector comparison."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, entry = buffered(context, builder, signature, values)
        entries = table.load(entry, TAPS_AT_ONCE)
        present = builder.icmp_signed(">=", entries, ir.Constant(entries.type, None))
        return lane_bits(builder, present)

    return types.int64(table, types.int64), generate
