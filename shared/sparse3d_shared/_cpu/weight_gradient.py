"""The weight gradient. A task sums some taps over one range of rows, into that range's own copy."""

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
from .vectors import DTYPES, TILE_ROWS, copy_row, multiply_tiles, tile_columns

# Pairs are gathered this many at a time, and multiplied in blocks of this many input channels.
_PAIR_BLOCK = 192
_COLUMN_BLOCK = 256
# Rows whose part of the table stays in cache while each tap scans it.
_STRETCH = 1024
_ROWS_PER_RANGE = 4096
_MAX_RANGES = 32
_MAX_COPY_BYTES = 32 << 20


def weight_gradient(
    team: Team,
    precision: str,
    target_feats: np.ndarray,
    source_feats: np.ndarray,
    table: NeighbourTable,
    out: np.ndarray,
) -> None:
    groups, group_out, taps, group_in = out.shape
    rows, compute = table.target_count, DTYPES[precision][1]
    width = tile_columns(compute)
    padded_in = -(-group_in // width) * width
    # The ranges fix the order of the sums, so they must not depend on the thread count.
    ranges = max(1, min(rows // _ROWS_PER_RANGE, _MAX_RANGES, _MAX_COPY_BYTES // out.nbytes))
    threads = team.threads_for(rows, taps, out.size)
    tap_sets = min(taps, -(-8 * threads // ranges))
    workers = min(threads, ranges * tap_sets)

    shape = (ranges, groups, group_out, taps, padded_in)
    is_direct = ranges == 1 and padded_in == group_in
    copies = out if is_direct else aligned_empty(int(np.prod(shape)), compute).reshape(shape)
    # An odd number of cache lines, so that a column of gathered rows spreads over the cache's sets.
    left_pitch = (-(-group_out // 16) | 1) * 16
    right = worker_scratch(workers, _PAIR_BLOCK * min(padded_in, _COLUMN_BLOCK), compute)
    right[:] = 0  # Its padding is multiplied too, and stray denormals are slow.
    Job(
        compiled(_weight_gradient_kernel, precision),
        ranges * tap_sets,
        workers,
        target_feats,
        source_feats,
        table.entries,
        copies,
        worker_scratch(workers, _PAIR_BLOCK * left_pitch, compute),
        right,
        worker_scratch(workers, 2 * _STRETCH + 2 * TILE_ROWS, np.int64),
        *(rows, ranges, tap_sets, left_pitch, *out.shape),
    ).run(team)
    if not is_direct:
        with np.errstate(all="ignore"):
            np.sum(copies[..., :group_in], axis=0, out=out)


def _weight_gradient_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    width = tile_columns(compute)

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        target_feats, source_feats = array_argument(job, 0, stored), array_argument(job, 1, stored)
        table, copies = array_argument(job, 2, np.int32), array_argument(job, 3, compute)
        left = scratch_argument(job, 4, compute, worker)
        right = scratch_argument(job, 5, compute, worker)
        offsets = scratch_argument(job, 6, np.int64, worker)
        row_count, ranges = int_argument(job, 7), int_argument(job, 8)
        tap_sets, left_pitch = int_argument(job, 9), int_argument(job, 10)
        groups, group_out = int_argument(job, 11), int_argument(job, 12)
        taps, group_in = int_argument(job, 13), int_argument(job, 14)

        in_pitch, out_pitch = groups * group_in, groups * group_out
        padded_in = -(-group_in // width) * width
        copy_pitch = taps * padded_in
        sources, targets = offsets[:_STRETCH], offsets[_STRETCH:]
        left_rows, copy_rows = offsets[2 * _STRETCH :], offsets[2 * _STRETCH + TILE_ROWS :]
        for row in range(TILE_ROWS):
            left_rows[row], copy_rows[row] = row, row * copy_pitch

        task = claim_task(job)
        while task >= 0:
            part, tap_set = task // tap_sets, task % tap_sets
            first_tap, end_tap = taps * tap_set // tap_sets, taps * (tap_set + 1) // tap_sets
            copy = part * out_pitch * copy_pitch
            for row in range(out_pitch):
                base = copy + row * copy_pitch
                copies[base + first_tap * padded_in : base + end_tap * padded_in] = 0

            end = row_count * (part + 1) // ranges
            for first in range(row_count * part // ranges, end, _STRETCH):
                rows = min(_STRETCH, end - first)
                for tap in range(first_tap, end_tap):
                    pairs = collect_pairs(
                        table, taps, tap, first, rows, sources, in_pitch, targets, out_pitch
                    )
                    blocks = -(-pairs // _PAIR_BLOCK)
                    for step in range(blocks * groups):
                        block, group = step // groups, step % groups
                        first_pair = pairs * block // blocks
                        depth = pairs * (block + 1) // blocks - first_pair
                        shift = first * out_pitch + group * group_out
                        for pair in range(depth):
                            target = targets[np.uint64(first_pair + pair)] + shift
                            copy_row(
                                group_out, target_feats, target, left, pair * left_pitch, width
                            )
                        for column in range(0, group_in, _COLUMN_BLOCK):
                            columns = min(_COLUMN_BLOCK, group_in - column)
                            shift, panel = group * group_in + column, depth * width
                            for pair in range(depth):
                                source = sources[np.uint64(first_pair + pair)] + shift
                                copy_row(columns, source_feats, source, right, pair * width, panel)
                            base = copy + group * group_out * copy_pitch + tap * padded_in + column
                            for row in range(0, group_out, TILE_ROWS):
                                multiply_tiles(
                                    min(TILE_ROWS, group_out - row), -(-columns // width), depth,
                                    left, left_rows, row, left_pitch,
                                    right, 0, panel,
                                    copies, copy_rows, base + row * copy_pitch,
                                )  # fmt: skip
            task = finish_task(job)

    return kernel
