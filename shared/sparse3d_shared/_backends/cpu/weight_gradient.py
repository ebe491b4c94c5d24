"""The weight gradient. A task sums some taps over one range of rows, into that range's own copy.

A stretch of target rows is laid out in panels once, and every tap reads it through its list.
"""

from typing import Any, NamedTuple

import numba
import numpy as np

from ..._geometry.neighbours import NeighbourTable
from .arguments import (
    ComputeArray,
    ComputeScratch,
    Int32Array,
    Int64Array,
    Int64Scratch,
    Scratch,
    StoredArray,
)
from .jobs import Job, claim_task, claim_worker, compiled, finish_task, unpack
from .memory import aligned_empty, odd_multiple
from .packing import sum_packed
from .pairs import SOURCE_MASK, TAPS_AT_ONCE, collect_pairs, list_bounds, pair_scratch
from .panels import panel_edges
from .threads import Threads
from .tiles import add_outer_products, prefetch_sources
from .vectors import DTYPES, TILE_ROWS, copy_row

# Sources are gathered this many at a time, in blocks of this many channels.
_PAIR_BLOCK = 128
_CHANNEL_BLOCK = 264
_STRETCH = 1024
_ROWS_PER_RANGE = 2048
_MAX_RANGES = 32
_MAX_COPY_BYTES = 32 << 20


class _Arguments(NamedTuple):
    target_feats: StoredArray
    source_feats: StoredArray
    table: Int32Array
    copies: ComputeArray
    edges: Int64Array
    gathered: ComputeScratch
    stretch: ComputeScratch
    lists: Int64Scratch
    rows: int
    ranges: int
    tap_sets: int
    source_pitch: int
    panel_rows: int
    groups: int
    group_out: int
    taps: int
    group_in: int


def tiled_weight_gradient(
    threads: Threads,
    precision: str,
    target_feats: np.ndarray,
    source_feats: np.ndarray,
    table: NeighbourTable,
    out: np.ndarray,
) -> None:
    groups, group_out, taps, group_in = out.shape
    rows, compute = table.target_count, DTYPES[precision][1]
    # The ranges fix the order of the sums, so they must not depend on the thread count.
    ranges = max(1, min(rows // _ROWS_PER_RANGE, _MAX_RANGES, _MAX_COPY_BYTES // out.nbytes))
    thread_count = threads.count_for(rows, taps, out.size)
    tap_sets = min(taps, max(-(-taps // TAPS_AT_ONCE), -(-8 * thread_count // ranges)))
    workers = min(thread_count, ranges * tap_sets)

    edges = panel_edges(group_out, out.dtype)
    padded_out = int(edges[-1])
    copies = aligned_empty(ranges * taps * groups * padded_out * group_in, compute)
    # Narrow rows all fit in the cache, and need no padding.
    source_pitch = group_in if group_in <= 32 else odd_multiple(min(group_in, _CHANNEL_BLOCK), 16)
    panel_rows = odd_multiple(min(rows, _STRETCH), 1)
    arguments = _Arguments(
        target_feats=target_feats,
        source_feats=source_feats,
        table=table.entries,
        copies=copies,
        edges=edges,
        gathered=Scratch(_PAIR_BLOCK * source_pitch + TILE_ROWS, compute),
        stretch=Scratch(panel_rows * padded_out, compute),
        lists=pair_scratch(panel_rows),
        rows=rows,
        ranges=ranges,
        tap_sets=tap_sets,
        source_pitch=source_pitch,
        panel_rows=panel_rows,
        groups=groups,
        group_out=group_out,
        taps=taps,
        group_in=group_in,
    )
    kernel = compiled(_weight_gradient_kernel, precision)
    Job(kernel, ranges * tap_sets, workers, arguments).run(threads)
    sum_packed(threads, copies, out)


def _weight_gradient_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (stored, compute), worker)
        target_feats, source_feats, copies = args.target_feats, args.source_feats, args.copies
        gathered, stretch, lists = args.gathered, args.stretch, args.lists
        groups, group_out, taps, group_in = args.groups, args.group_out, args.taps, args.group_in
        tap_sets, pitch, panel_rows = args.tap_sets, args.source_pitch, args.panel_rows
        edges, panels = args.edges, len(args.edges) - 1
        matrix_size = edges[panels] * group_in
        # Padding is multiplied too, and stray denormals are slow.
        gathered[:] = 0
        if edges[panels] > group_out:
            stretch[edges[panels - 1] * panel_rows :] = 0

        task = claim_task(job)
        while task >= 0:
            part, tap_set = task // tap_sets, task % tap_sets
            first_tap, end_tap = taps * tap_set // tap_sets, taps * (tap_set + 1) // tap_sets
            tap_size = groups * matrix_size
            copies[(part * taps + first_tap) * tap_size : (part * taps + end_tap) * tap_size] = 0

            end = args.rows * (part + 1) // args.ranges
            for first in range(args.rows * part // args.ranges, end, _STRETCH):
                rows = min(_STRETCH, end - first)
                collect_pairs(args.table, taps, first_tap, end_tap, first, rows, 1, lists)
                for group in range(groups):
                    for row in range(rows):
                        target = ((first + row) * groups + group) * group_out
                        for panel in range(panels):
                            column, width = edges[panel], edges[panel + 1] - edges[panel]
                            copy_row(
                                min(width, group_out - column), target_feats, target + column,
                                stretch, column * panel_rows + row * width,
                            )  # fmt: skip
                    for tap in range(first_tap, end_tap):
                        matrix = (part * taps + tap) * tap_size + group * matrix_size
                        first_pair, end_pair = list_bounds(lists, tap - first_tap)
                        pairs = end_pair - first_pair
                        blocks = -(-pairs // _PAIR_BLOCK)
                        for level in range(0, group_in, _CHANNEL_BLOCK):
                            channels = min(_CHANNEL_BLOCK, group_in - level)
                            for block in range(blocks):
                                pair = first_pair + pairs * block // blocks
                                depth = first_pair + pairs * (block + 1) // blocks - pair
                                _gather_sources(
                                    source_feats, groups * group_in, group * group_in + level,
                                    lists, pair, depth, channels, gathered, pitch,
                                )  # fmt: skip
                                for panel in range(panels):
                                    column, width = edges[panel], edges[panel + 1] - edges[panel]
                                    add_outer_products(
                                        channels, width, depth, gathered, pitch,
                                        stretch, column * panel_rows, lists, pair,
                                        copies, matrix + column * group_in + level * width,
                                    )  # fmt: skip
            task = finish_task(job)

    return kernel


@numba.njit(forceinline=True)
def _gather_sources(
    feats: np.ndarray,
    feats_pitch: int,
    shift: int,
    lists: np.ndarray,
    first_pair: int,
    pairs: int,
    channels: int,
    gathered: np.ndarray,
    pitch: int,
) -> None:
    """Copy some channels of each pair's source into a row of `gathered`."""
    for first in range(0, pairs, TILE_ROWS):
        if first + 2 * TILE_ROWS < pairs:
            ahead = first_pair + first + 2 * TILE_ROWS
            prefetch_sources(channels, feats, lists, ahead, feats_pitch, shift)
        for row in range(first, min(first + TILE_ROWS, pairs)):
            source = lists[np.uint64(first_pair + row)] & SOURCE_MASK
            copy_row(channels, feats, source * feats_pitch + shift, gathered, row * pitch)
