"""The forward product. A task sums all taps of a block of output rows in a cached accumulator."""

from typing import Any

import numpy as np

from .._neighbours import NeighbourTable
from .jobs import (
    Job,
    aligned_empty,
    array_argument,
    claim_task,
    claim_worker,
    compiled,
    finish_task,
    int_argument,
    scratch_argument,
    worker_scratch,
)
from .pairs import collect_pairs
from .teams import Team
from .vectors import DTYPES, TILE_ROWS, copy_row, multiply_tiles, prefetch, tile_columns

# Weights are used in blocks of this many input and output channels, which stay in the L2 cache.
_DEPTH_BLOCK = 256
_COLUMN_BLOCK = 128
_ROW_BLOCK = 512


def gather_multiply(
    team: Team,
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
    width = tile_columns(compute)
    padded_out = -(-group_out // width) * width
    threads = team.threads_for(rows, taps, weight.size)
    packed = _pack_weight(team, threads, weight[:, :, ::-1] if mirrored else weight, padded_out)
    start = np.zeros((groups, padded_out), compute)
    if bias is not None:
        start[:, :group_out] = bias.reshape(groups, group_out)

    # Equal blocks, the same number for each thread.
    tasks = -(-rows // (_ROW_BLOCK * threads)) * threads
    block = -(-rows // tasks)
    tasks = -(-rows // block)
    workers = min(threads, tasks)
    Job(
        compiled(_gather_multiply_kernel, precision),
        tasks,
        workers,
        feats,
        packed,
        start,
        table.entries,
        out,
        worker_scratch(workers, block * start.size, compute),
        worker_scratch(workers, TILE_ROWS * _DEPTH_BLOCK, compute),
        worker_scratch(workers, 2 * block + TILE_ROWS, np.int64),
        *(rows, block, groups, group_out, taps, group_in),
    ).run(team)


def _gather_multiply_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    is_half, width = stored is not compute, tile_columns(compute)
    line = 64 // np.dtype(stored).itemsize

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        feats, packed = array_argument(job, 0, stored), array_argument(job, 1, compute)
        start, table = array_argument(job, 2, compute), array_argument(job, 3, np.int32)
        out, sums = array_argument(job, 4, stored), scratch_argument(job, 5, compute, worker)
        widened = scratch_argument(job, 6, compute, worker)
        offsets = scratch_argument(job, 7, np.int64, worker)
        row_count, block = int_argument(job, 8), int_argument(job, 9)
        groups, group_out = int_argument(job, 10), int_argument(job, 11)
        taps, group_in = int_argument(job, 12), int_argument(job, 13)

        sources, targets, widened_rows = offsets[:block], offsets[block:], offsets[2 * block :]
        for row in range(TILE_ROWS):
            widened_rows[row] = row * _DEPTH_BLOCK
        in_pitch, sum_pitch = groups * group_in, len(start)
        padded_out = sum_pitch // groups

        task = claim_task(job)
        while task >= 0:
            first = task * block
            rows = min(block, row_count - first)
            for row in range(rows):
                copy_row(sum_pitch, start, 0, sums, row * sum_pitch, width)

            for tap in range(taps):
                pairs = collect_pairs(
                    table, taps, tap, first, rows, sources, in_pitch, targets, sum_pitch
                )
                for group in range(groups):
                    for level in range(0, group_in, _DEPTH_BLOCK):
                        depth = min(_DEPTH_BLOCK, group_in - level)
                        in_shift = group * group_in + level
                        for column in range(0, padded_out, _COLUMN_BLOCK):
                            panels = min(_COLUMN_BLOCK, padded_out - column) // width
                            weights = ((tap * groups + group) * padded_out + column) * group_in
                            weights += level * width
                            out_shift = group * padded_out + column
                            for pair in range(0, pairs, TILE_ROWS):
                                tile = min(TILE_ROWS, pairs - pair)
                                for ahead in range(pair + tile, min(pair + 2 * tile, pairs)):
                                    for element in range(in_shift, in_shift + depth, line):
                                        prefetch(feats, sources[ahead] + element)
                                if is_half:
                                    for row in range(tile):
                                        source = sources[pair + row] + in_shift
                                        target = row * _DEPTH_BLOCK
                                        copy_row(depth, feats, source, widened, target, width)
                                    left, left_rows, shift = widened, widened_rows, 0
                                else:
                                    left, left_rows, shift = feats, sources[pair:], in_shift
                                multiply_tiles(
                                    tile, panels, depth,
                                    left, left_rows, shift, 1,
                                    packed, weights, group_in * width,
                                    sums, targets[pair:], out_shift,
                                )  # fmt: skip

            for row in range(rows):
                for group in range(groups):
                    source = row * sum_pitch + group * padded_out
                    target = ((first + row) * groups + group) * group_out
                    copy_row(group_out, sums, source, out, target, width)
            task = finish_task(job)

    return kernel


def _pack_weight(team: Team, threads: int, weight: np.ndarray, padded_out: int) -> np.ndarray:
    """The weights as (tap, group, panel, input channel, column), in the order a tile reads them.

    Never cached: training code edits weights in ways that no version counter sees.
    """
    groups, _, taps, group_in = weight.shape
    packed = aligned_empty(taps * groups * padded_out * group_in, weight.dtype)
    # The memory under the view, from its lowest address, which a reversed axis moves.
    steps = [stride // weight.itemsize for stride in weight.strides]
    spans = [step * (size - 1) for step, size in zip(steps, weight.shape, strict=True)]
    lowest = weight[tuple(slice(None, None, -1 if step < 0 else 1) for step in steps)]
    memory = np.lib.stride_tricks.as_strided(
        lowest, (sum(map(abs, spans)) + 1,), (weight.itemsize,)
    )
    origin = -sum(span for span in spans if span < 0)
    workers = min(threads, 1 + packed.size // (1 << 16))
    kernel = compiled(_pack_weight_kernel, weight.dtype.name)
    Job(kernel, taps * groups, workers, memory, packed, origin, *weight.shape, *steps).run(team)
    return packed


def _pack_weight_kernel(precision: str) -> Any:
    compute = DTYPES[precision][1]
    width = tile_columns(compute)

    def kernel(job: Any) -> None:
        weight, packed = array_argument(job, 0, compute), array_argument(job, 1, compute)
        origin, groups, group_out = int_argument(job, 2), int_argument(job, 3), int_argument(job, 4)
        group_in, group_step = int_argument(job, 6), int_argument(job, 7)
        out_step, tap_step = int_argument(job, 8), int_argument(job, 9)
        in_step = int_argument(job, 10)
        panels = -(-group_out // width)
        task = claim_task(job)
        while task >= 0:
            matrix = origin + task // groups * tap_step + task % groups * group_step
            for panel in range(panels):
                columns = min(width, group_out - panel * width)
                for level in range(group_in):
                    source = matrix + panel * width * out_step + level * in_step
                    target = ((task * panels + panel) * group_in + level) * width
                    for column in range(width):
                        value = weight[np.uint64(source + min(column, columns - 1) * out_step)]
                        packed[np.uint64(target + column)] = value if column < columns else 0
            task = finish_task(job)

    return kernel
