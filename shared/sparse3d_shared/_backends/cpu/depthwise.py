"""Both products for one channel a group, with the channels along the vector lanes."""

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
from .memory import aligned_empty
from .pairs import SOURCE_MASK, TAPS_AT_ONCE, collect_pairs, list_bounds, pair_scratch
from .reduce_vectors import reduce_vectors
from .threads import Threads
from .vectors import DTYPES

_ROWS_PER_TASK = 512
# Rows whose features stay in cache while each tap of the weight gradient reads them.
_STRETCH = 128
_ROWS_PER_RANGE = 2048
_MAX_RANGES = 128
_MAX_COPY_BYTES = 32 << 20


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
    (rows, channels), taps, compute = out.shape, table.taps, DTYPES[precision][1]
    # A row for each tap, and the bias as the last.
    packed = aligned_empty((taps + 1) * channels, compute).reshape(taps + 1, channels)
    packed[:taps] = weight[:, 0, :: -1 if mirrored else 1, 0].T
    packed[taps] = 0 if bias is None else bias
    tasks = -(-rows // _ROWS_PER_TASK)
    workers = min(threads.count_for(rows, taps, weight.size), tasks)
    lists = Scratch(2 * taps, np.int32)
    kernel = compiled(_depthwise_kernel, precision)
    Job(kernel, tasks, workers, feats, packed, table.entries, out, lists, taps, channels).run(
        threads
    )


def _depthwise_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        feats, packed = array_argument(job, 0, stored), array_argument(job, 1, compute)
        table, out = array_argument(job, 2, np.int32), array_argument(job, 3, stored)
        sources = scratch_argument(job, 4, np.int32, worker)
        taps, channels = int_argument(job, 5), int_argument(job, 6)
        present_taps, row_count, at = sources[taps:], len(table) // taps, np.uint64
        task = claim_task(job)
        while task >= 0:
            for row in range(task * _ROWS_PER_TASK, min((task + 1) * _ROWS_PER_TASK, row_count)):
                count = at(0)
                for tap in range(taps):
                    source = table[at(row * taps + tap)]
                    sources[count], present_taps[count] = source, tap
                    count += at(source >= 0)
                reduce_vectors(
                    "product", 0, count, channels,
                    feats, sources, packed, present_taps,
                    packed, taps * channels, out, row * channels,
                )  # fmt: skip
            task = finish_task(job)

    return kernel


def weight_gradient(
    threads: Threads,
    precision: str,
    target_feats: np.ndarray,
    source_feats: np.ndarray,
    table: NeighbourTable,
    out: np.ndarray,
) -> None:
    (rows, channels), taps = target_feats.shape, table.taps
    # The ranges fix the order of the sums, so they must not depend on the thread count.
    ranges = max(1, min(rows // _ROWS_PER_RANGE, _MAX_RANGES, _MAX_COPY_BYTES // out.nbytes))
    workers = min(threads.count_for(rows, taps, out.size), ranges)
    copies = np.zeros((ranges, taps, channels), out.dtype)
    Job(
        compiled(_depthwise_gradient_kernel, precision),
        ranges,
        workers,
        *(target_feats, source_feats, table.entries, copies),
        Scratch(2 * _STRETCH, np.int64),
        *(rows, ranges, taps, channels),
        pair_scratch(_STRETCH),
    ).run(threads)
    with np.errstate(all="ignore"):
        out[:, 0, :, 0] = copies.sum(0, np.float64).T


def _depthwise_gradient_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        target_feats, source_feats = array_argument(job, 0, stored), array_argument(job, 1, stored)
        table, copies = array_argument(job, 2, np.int32), array_argument(job, 3, compute)
        sources = scratch_argument(job, 4, np.int64, worker)
        row_count, ranges = int_argument(job, 5), int_argument(job, 6)
        taps, channels, targets = int_argument(job, 7), int_argument(job, 8), sources[_STRETCH:]
        lists, at = scratch_argument(job, 9, np.int64, worker), np.uint64
        task = claim_task(job)
        while task >= 0:
            end = row_count * (task + 1) // ranges
            for first in range(row_count * task // ranges, end, _STRETCH):
                rows, stretch = min(_STRETCH, end - first), target_feats[first * channels :]
                for tap in range(taps):
                    if tap % TAPS_AT_ONCE == 0:
                        end_tap = min(tap + TAPS_AT_ONCE, taps)
                        collect_pairs(table, taps, tap, end_tap, first, rows, 1, lists)
                    first_pair, end_pair = list_bounds(lists, tap % TAPS_AT_ONCE)
                    pairs = end_pair - first_pair
                    for number in range(pairs):
                        pair = lists[at(first_pair + number)]
                        sources[number], targets[number] = pair & SOURCE_MASK, pair >> 32
                    copy = (task * taps + tap) * channels
                    reduce_vectors(
                        "product", 0, pairs, channels,
                        source_feats, sources, stretch, targets,
                        copies, copy, copies, copy,
                    )  # fmt: skip
            task = finish_task(job)

    return kernel
