"""Turning a block of a table into each tap's list of the pairs that exist.

A pair is an int64: the source row in its low half, and the target in its high half. One scratch
array holds the lists of up to `TAPS_AT_ONCE` taps, after as many words for where each one ends.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from .arguments import Scratch
from .memory import odd_multiple
from .vectors import (
    FEATURES,
    I64,
    TILE_ROWS,
    buffered,
    copy_row,
    interleaved,
    lane_bits,
    load_columns,
    prefetch,
    splat,
    void_signature,
)

TAPS_AT_ONCE = 32
SOURCE_MASK = (1 << 32) - 1
# A list is followed by this many pairs that tiles may fetch, after those that fill its last tile.
LOOKAHEAD = 32
_SLACK = LOOKAHEAD + 2 * TILE_ROWS
_ROWS_AHEAD = 16
# AVX-512 packs a vector's present entries together, so it takes a square of the table at once.
_COMPRESSES, _SQUARE = "avx512f" in FEATURES, 16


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
) -> None:
    """List the pairs of some taps. The target is `(row - first_row) * target_pitch`."""
    at = np.uint64  # Unsigned indices spare Numba's test for negative ones.
    for number in range(TAPS_AT_ONCE):
        lists[number] = list_bounds(lists, number)[0]
    wanted = (1 << (end_tap - first_tap)) - 1
    done = 0
    if _COMPRESSES:
        while done + _SQUARE <= rows:
            entry = (first_row + done) * taps + first_tap
            if entry + (_SQUARE - 1) * taps + TAPS_AT_ONCE > len(table):
                break
            for row in range(2 * _SQUARE, 3 * _SQUARE):
                prefetch(table, entry + row * taps)
                prefetch(table, entry + row * taps + 16)
            for number in range(0, end_tap - first_tap, _SQUARE):
                count, target = end_tap - first_tap - number, done * target_pitch
                _collect_square(
                    table, entry + number, taps, lists, number, count, target, target_pitch
                )
            done += _SQUARE
    for row in range(done, rows):
        entry = (first_row + row) * taps + first_tap
        for line in range(0, TAPS_AT_ONCE + 1, 16):
            prefetch(table, entry + _ROWS_AHEAD * taps + line)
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
        collect_pairs(table, taps, tap, min(tap + TAPS_AT_ONCE, taps), first_row, rows, 1, lists)
    return list_bounds(lists, tap % TAPS_AT_ONCE)


@intrinsic
def _collect_square(
    typing_context: Any,
    table: Any,
    entry: Any,
    taps: Any,
    lists: Any,
    first_list: Any,
    count: Any,
    target: Any,
    target_pitch: Any,
) -> Any:
    """Append the pairs of a square of the table to at most `count` lists, writing past them."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, entry, taps, lists, first_list, count, *layout = buffered(
            context, builder, signature, values
        )
        columns = load_columns(builder, table, entry, taps)
        words, flags = columns[0].type, ir.VectorType(ir.IntType(1), _SQUARE)
        first, pitch = (splat(builder, builder.trunc(n, words.element), _SQUARE) for n in layout)
        targets = builder.add(first, builder.mul(pitch, words(list(range(_SQUARE)))))
        compress = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(words, [words, words, flags]),
            "llvm.x86.avx512.mask.compress.v16i32",
        )
        for number, sources in enumerate(columns):
            with builder.if_then(builder.icmp_signed("<", I64(number), count)):
                present = builder.icmp_signed(">=", sources, words(None))
                halves = [builder.call(compress, [n, n, present]) for n in (sources, targets)]
                place = builder.add(first_list, I64(number))
                end = lists.item(place)
                for part, pairs in enumerate(interleaved(builder, *halves)):
                    pairs = builder.bitcast(pairs, ir.VectorType(I64, _SQUARE // 2))
                    lists.store(pairs, builder.add(end, I64(part * _SQUARE // 2)))
                added = builder.ctpop(lane_bits(builder, present))
                builder.store(builder.add(end, added), lists.pointer(place))
        return context.get_dummy_value()

    layout = table, entry, taps, lists, first_list, count, target, target_pitch
    return void_signature(*layout), generate


@intrinsic
def _non_negative_bits(typing_context: Any, table: Any, entry: Any) -> Any:
    """A bit for each of `TAPS_AT_ONCE` entries, from one vector comparison."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table, entry = buffered(context, builder, signature, values)
        entries = table.load(entry, TAPS_AT_ONCE)
        present = builder.icmp_signed(">=", entries, ir.Constant(entries.type, None))
        return lane_bits(builder, present)

    return types.int64(table, types.int64), generate
