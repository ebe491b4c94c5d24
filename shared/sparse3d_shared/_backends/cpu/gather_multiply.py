"""The forward product. A task sums all taps of a block of output rows in a cached accumulator."""

from typing import Any

import numpy as np

from ..._geometry.neighbours import NeighbourTable
from .jobs import (
    Job,
    Scratch,
    array_argument,
    claim_task,
    claim_worker,
    compiled,
    finish_task,
    int_argument,
    scratch_argument,
)
from .packing import pack_weight, padded
from .pairs import SOURCE_MASK, TAPS_AT_ONCE, collect_pairs, list_bounds, pair_scratch
from .threads import Threads
from .tiles import multiply_rows, prefetch_sources
from .vectors import DTYPES, TILE_ROWS, copy_row, tile_columns

# Weights are used in blocks of this many input and output channels, which stay in the L2 cache.
_DEPTH_BLOCK = 256
_COLUMN_BLOCK = 128
_ROW_BLOCK = 512
_IN_ORDER = np.arange(TILE_ROWS, dtype=np.int64)  # The sources of rows that were copied together.


def gather_multiply(
    threads: Threads,
    precision: str,
    feats: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    table: NeighbourTable,
    mirrored: bool,
    out: np.ndarray,
) -> None:
    groups, group_out, taps, group_in = weight.shape
    rows, compute = table.target_count, DTYPES[precision][1]
    thread_count = threads.count_for(rows, taps, weight.size)
    packed = pack_weight(threads, thread_count, weight, mirrored)
    start = np.zeros((groups, padded(group_out, compute)), compute)
    if bias is not None:
        start[:, :group_out] = bias.reshape(groups, group_out)

    # Equal blocks, the same number for each thread.
    tasks = -(-rows // (_ROW_BLOCK * thread_count)) * thread_count
    block = -(-rows // tasks)
    tasks = -(-rows // block)
    workers = min(thread_count, tasks)
    Job(
        compiled(_gather_multiply_kernel, precision),
        tasks,
        workers,
        feats,
        packed,
        start,
        table.entries,
        out,
        Scratch(block * start.size, compute),
        Scratch(TILE_ROWS * _DEPTH_BLOCK, compute),
        pair_scratch(block),
        *(rows, block, groups, group_out, taps, group_in),
    ).run(threads)


def _gather_multiply_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    is_half, width = stored is not compute, tile_columns(compute)
    # Half-precision rows are widened for each block of columns, so their blocks are wide, not deep.
    levels, columns = (_COLUMN_BLOCK, _DEPTH_BLOCK) if is_half else (_DEPTH_BLOCK, _COLUMN_BLOCK)

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        feats, packed = array_argument(job, 0, stored), array_argument(job, 1, compute)
        start, table = array_argument(job, 2, compute), array_argument(job, 3, np.int32)
        out, sums = array_argument(job, 4, stored), scratch_argument(job, 5, compute, worker)
        widened = scratch_argument(job, 6, compute, worker)
        lists = scratch_argument(job, 7, np.int64, worker)
        row_count, block = int_argument(job, 8), int_argument(job, 9)
        groups, group_out = int_argument(job, 10), int_argument(job, 11)
        taps, group_in = int_argument(job, 12), int_argument(job, 13)

        in_pitch, sum_pitch = groups * group_in, len(start)
        padded_out = sum_pitch // groups

        task = claim_task(job)
        while task >= 0:
            first = task * block
            rows = min(block, row_count - first)
            for row in range(rows):
                copy_row(sum_pitch, start, 0, sums, row * sum_pitch, width)

            for tap in range(taps):
                if tap % TAPS_AT_ONCE == 0:
                    end_tap = min(tap + TAPS_AT_ONCE, taps)
                    collect_pairs(table, taps, tap, end_tap, first, rows, 1, lists)
                first_pair, end = list_bounds(lists, tap % TAPS_AT_ONCE)
                for group in range(groups):
                    for level in range(0, group_in, levels):
                        depth = min(levels, group_in - level)
                        shift = group * group_in + level
                        for column in range(0, padded_out, columns):
                            panels = min(columns, padded_out - column) // width
                            weights = ((tap * groups + group) * padded_out + column) * group_in
                            for pair in range(first_pair, end, TILE_ROWS):
                                tile = min(TILE_ROWS, end - pair)
                                if pair + tile < end:
                                    ahead = pair + tile
                                    prefetch_sources(depth, feats, lists, ahead, in_pitch, shift)
                                if is_half:
                                    for row in range(tile):
                                        source = lists[np.uint64(pair + row)] & SOURCE_MASK
                                        copy_row(
                                            depth, feats, source * in_pitch + shift,
                                            widened, row * _DEPTH_BLOCK, width,
                                        )  # fmt: skip
                                    left = widened, _IN_ORDER, 0, _DEPTH_BLOCK, 0
                                else:
                                    left = feats, lists, pair, in_pitch, shift
                                multiply_rows(
                                    tile, panels, depth, *left,
                                    packed, weights + level * width, group_in * width,
                                    sums, lists, pair, sum_pitch, group * padded_out + column,
                                )  # fmt: skip

            for row in range(rows):
                for group in range(groups):
                    source = row * sum_pitch + group * padded_out
                    target = ((first + row) * groups + group) * group_out
                    copy_row(group_out, sums, source, out, target, width)
            task = finish_task(job)

    return kernel
