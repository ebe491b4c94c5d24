"""A neighbour table rearranged for the products: tiles of like rows, and pairs by tap."""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sparse3d_shared._geometry.neighbours import NeighbourTable

from .launch import ceil_div, kernel, launch

_SCAN_ROWS = 128
# Each tap's pairs are padded to a multiple of this, so kernels read them aligned and unmasked.
PAIR_RUN = tl.constexpr(128)
# A sort key has 27 bits for the taps and 5 for a segment of rows.
_TAP_BITS, _MOST_SEGMENTS = 27, 32
# Sorting scatters rows that share neighbours. Within a segment those still meet in the L2 cache.
_SEGMENT_ROWS = 1 << 17


class Tiles(NamedTuple):
    """Target rows in tiles, each with only the taps that some row of it has."""

    rows: torch.Tensor  # (T, R): the target of each place, or -1.
    counts: torch.Tensor  # (T,): how many slots each tile fills.
    taps: torch.Tensor  # (T, K): the tap of each slot.
    sources: torch.Tensor  # (T, K, R): the source of each slot and place, or -1.


class Pairs(NamedTuple):
    """The table's present entries, by tap and then by target, with -1 as padding."""

    targets: torch.Tensor
    sources: torch.Tensor
    starts: torch.Tensor  # Tap k has pairs `starts[k * pitch]` up to `starts[(k + 1) * pitch]`.
    pitch: int
    runs: tuple[int, ...]  # Each tap's pairs, in runs of PAIR_RUN.


def entries_of(table: NeighbourTable, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(table.entries, device=device).contiguous()


def tiles_of(table: NeighbourTable, tile_rows: int, device: torch.device) -> Tiles:
    key = (Tiles, tile_rows)
    return table.cache.get_or_build(key, lambda: _tiles(entries_of(table, device), tile_rows))


def pairs_of(table: NeighbourTable, device: torch.device) -> Pairs:
    return table.cache.get_or_build(Pairs, lambda: _pairs(entries_of(table, device)))


def _tiles(entries: torch.Tensor, tile_rows: int) -> Tiles:
    count, taps = entries.shape
    segment = count if count <= 2 * _SEGMENT_ROWS else _SEGMENT_ROWS
    segment = max(segment, ceil_div(count, _MOST_SEGMENTS))
    keys = entries.new_empty(count)
    arguments = entries, keys, count, taps, ceil_div(taps, _TAP_BITS), segment
    launch(_likeness, ceil_div(count, _SCAN_ROWS), *arguments, ROWS=_SCAN_ROWS)
    order = keys.sort(stable=True).indices
    total = ceil_div(count, tile_rows)
    shapes = (total, tile_rows), (total,), (total, taps), (total, taps, tile_rows)
    tiles = Tiles(*(entries.new_empty(shape) for shape in shapes))
    launch(_pack, total, entries, order, *tiles, count, taps, ROWS=tile_rows)
    return tiles


def _pairs(entries: torch.Tensor) -> Pairs:
    count, taps = entries.shape
    blocks = ceil_div(count, _SCAN_ROWS)
    starts = entries.new_zeros(1 + taps * (blocks + 1), dtype=torch.int64)
    launch(_count_pairs, blocks, entries, starts, count, taps, ROWS=_SCAN_ROWS)
    by_tap = starts[1:].view(taps, blocks + 1)
    by_tap[:, -1] = -by_tap.sum(1) % PAIR_RUN.value
    starts = starts.cumsum(0)
    # The one wait for the device. Room for every entry would take two to seven times the memory.
    bounds = starts[:: blocks + 1].tolist()
    targets, sources = entries.new_full((2, bounds[-1]), -1)
    launch(_list_pairs, blocks, entries, starts, targets, sources, count, taps, ROWS=_SCAN_ROWS)
    runs = tuple((end - start) // PAIR_RUN.value for start, end in itertools.pairwise(bounds))
    return Pairs(targets, sources, starts, blocks + 1, runs)


@triton.jit
def _read(
    entries: tl.tensor, rows: tl.tensor, live: tl.tensor, tap: tl.tensor, taps: tl.tensor
) -> tl.tensor:
    """The (taps, rows) entries, with -1 beyond the table."""
    inside = live[None, :] & (tap < taps)[:, None]
    return tl.load(entries + rows[None, :] * taps + tap[:, None], inside, -1)


@kernel
def _likeness(
    entries: tl.tensor,
    keys: tl.tensor,
    count: tl.int32,
    taps: tl.int32,
    taps_per_bit: tl.int32,
    segment: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    """Keys that sort rows with like taps together."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live, lane = rows < count, tl.arange(0, 32)
    present = tl.zeros((32, ROWS), tl.int32)
    for member in range(taps_per_bit):
        present |= (_read(entries, rows, live, lane * taps_per_bit + member, taps) >= 0).to(
            tl.int32
        )
    # Rows agree best on the high bits. Those go to a 3x3x3 kernel's rarest taps, its corners.
    reach = (lane // 9 != 1).to(tl.int32) + (lane // 3 % 3 != 1) + (lane % 3 != 1)
    rarity = tl.where(lane < 27, tl.where(taps == 27, reach, 0) * 32 + 31 - lane, 128 + lane)
    bit = tl.sum((rarity[None, :] < rarity[:, None]).to(tl.int32), 1)
    key = tl.sum(present << bit[:, None], 0)
    for doubling in tl.static_range(5):  # Its rank as a Gray code, so the next differs by a tap.
        key ^= key >> (1 << doubling)
    tl.store(keys + rows, key + (rows.to(tl.int32) // segment - 16) * (1 << 27), live)


@kernel
def _pack(
    entries: tl.tensor,
    order: tl.tensor,
    tile_rows: tl.tensor,
    tile_counts: tl.tensor,
    tile_taps: tl.tensor,
    tile_sources: tl.tensor,
    count: tl.int32,
    taps: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    tile, place = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)
    rows = tl.load(order + tile * ROWS + place, tile * ROWS + place < count, -1)
    tl.store(tile_rows + tile * ROWS + place, rows.to(tl.int32))
    filled = 0
    for first in range(0, taps, 32):
        tap = first + tl.arange(0, 32)
        sources = _read(entries, rows, rows >= 0, tap, taps)
        used = (tl.max(sources, 1) >= 0).to(tl.int32)
        slot = tile * taps + filled + tl.cumsum(used, 0) - used
        tl.store(tile_taps + slot, tap, used != 0)
        tl.store(tile_sources + slot[:, None] * ROWS + place[None, :], sources, used[:, None] != 0)
        filled += tl.sum(used, 0)
    tl.store(tile_counts + tile, filled)


@kernel
def _count_pairs(
    entries: tl.tensor, counts: tl.tensor, count: tl.int32, taps: tl.int32, ROWS: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64)
    rows = block * ROWS + tl.arange(0, ROWS)
    for first in range(0, taps, 32):
        tap = first + tl.arange(0, 32)
        present = (_read(entries, rows, rows < count, tap, taps) >= 0).to(tl.int32)
        out = counts + 1 + tap.to(tl.int64) * (tl.num_programs(0) + 1) + block
        tl.store(out, tl.sum(present, 1).to(tl.int64), tap < taps)


@kernel
def _list_pairs(
    entries: tl.tensor,
    starts: tl.tensor,
    pair_targets: tl.tensor,
    pair_sources: tl.tensor,
    count: tl.int32,
    taps: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    rows = block * ROWS + tl.arange(0, ROWS)
    for first in range(0, taps, 8):
        tap = first + tl.arange(0, 8)
        sources = _read(entries, rows, rows < count, tap, taps)
        present = sources >= 0
        start = tl.load(starts + tap.to(tl.int64) * (tl.num_programs(0) + 1) + block, tap < taps, 0)
        pair = start[:, None] + (tl.cumsum(present.to(tl.int32), 1) - 1)
        tl.store(pair_targets + pair, rows.to(tl.int32)[None, :], present)
        tl.store(pair_sources + pair, sources, present)
