"""The forward product. A task sums all taps of a block of output rows in a cached accumulator."""

from typing import Any, NamedTuple

import numpy as np

from ..._geometry.neighbours import NeighbourTable
from .arguments import ComputeArray, ComputeScratch, Int32Array, Int64Scratch, Scratch, StoredArray
from .jobs import Job, claim_task, claim_worker, compiled, finish_task, unpack
from .packing import pack_weight, padded
from .pairs import SOURCE_MASK, next_tap_list, pair_scratch
from .threads import Threads
from .tiles import multiply_rows, prefetch_sources
from .vectors import DTYPES, TILE_ROWS, copy_row, tile_columns

# Weights are used in blocks of this many input and output channels, which stay in the L2 cache.
_DEPTH_BLOCK = 256
_COLUMN_BLOCK = 128
_ROW_BLOCK = 512
_IN_ORDER = np.arange(TILE_ROWS, dtype=np.int64)  # The sources of rows that were copied together.


class _Arguments(NamedTuple):
    feats: StoredArray
    packed: ComputeArray
    start: ComputeArray  # The bias, padded as a row of `sums` is.
    table: Int32Array
    out: StoredArray
    sums: ComputeScratch
    widened: ComputeScratch
    lists: Int64Scratch
    rows: int
    block: int
    groups: int
    group_out: int
    taps: int
    group_in: int


def tiled_gather_multiply(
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
    arguments = _Arguments(
        feats=feats,
        packed=packed,
        start=start,
        table=table.entries,
        out=out,
        sums=Scratch(block * start.size, compute),
        widened=Scratch(TILE_ROWS * _DEPTH_BLOCK, compute),
        lists=pair_scratch(block),
        rows=rows,
        block=block,
        groups=groups,
        group_out=group_out,
        taps=taps,
        group_in=group_in,
    )
    Job(compiled(_gather_multiply_kernel, precision), tasks, workers, arguments).run(threads)


def _gather_multiply_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    is_half, width = stored is not compute, tile_columns(compute)
    # Half-precision rows are widened for each block of columns, so their blocks are wide, not deep.
    levels, columns = (_COLUMN_BLOCK, _DEPTH_BLOCK) if is_half else (_DEPTH_BLOCK, _COLUMN_BLOCK)

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (stored, compute), worker)
        feats, sums, widened, lists = args.feats, args.sums, args.widened, args.lists
        groups, group_out, group_in = args.groups, args.group_out, args.group_in
        in_pitch, sum_pitch = groups * group_in, len(args.start)
        padded_out = sum_pitch // groups

        task = claim_task(job)
        while task >= 0:
            first = task * args.block
            rows = min(args.block, args.rows - first)
            for row in range(rows):
                copy_row(sum_pitch, args.start, 0, sums, row * sum_pitch, width)

            for tap in range(args.taps):
                first_pair, end = next_tap_list(args.table, args.taps, tap, first, rows, lists)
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
                                    args.packed, weights + level * width, group_in * width,
                                    sums, lists, pair, sum_pitch, group * padded_out + column,
                                )  # fmt: skip

            for row in range(rows):
                for group in range(groups):
                    source = row * sum_pitch + group * padded_out
                    target = ((first + row) * groups + group) * group_out
                    copy_row(group_out, sums, source, args.out, target, width)
            task = finish_task(job)

    return kernel
