"""Both products for one channel a group, with the channels along the vector lanes."""

from typing import Any, NamedTuple

import numpy as np

from ..._geometry.neighbours import NeighbourTable
from .arguments import ComputeArray, Int32Array, Int32Scratch, Int64Scratch, Scratch, StoredArray
from .jobs import Job, claim_task, claim_worker, compiled, finish_task, unpack
from .memory import aligned_empty
from .pairs import SOURCE_MASK, next_tap_list, pair_scratch
from .reduce_vectors import reduce_vectors
from .threads import Threads
from .vectors import DTYPES

_ROWS_PER_TASK = 512
# Rows whose features stay in cache while each tap of the weight gradient reads them.
_STRETCH = 128
_ROWS_PER_RANGE = 2048
_MAX_RANGES = 128
_MAX_COPY_BYTES = 32 << 20


class _Arguments(NamedTuple):
    feats: StoredArray
    packed: ComputeArray
    table: Int32Array
    out: StoredArray
    present: Int32Scratch  # A row's sources, then their taps.
    taps: int
    channels: int


def depthwise_gather_multiply(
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
    arguments = _Arguments(
        feats=feats,
        packed=packed,
        table=table.entries,
        out=out,
        present=Scratch(2 * taps, np.int32),
        taps=taps,
        channels=channels,
    )
    Job(compiled(_depthwise_kernel, precision), tasks, workers, arguments).run(threads)


def _depthwise_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (stored, compute), worker)
        table, sources, taps, channels = args.table, args.present, args.taps, args.channels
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
                    args.feats, sources, args.packed, present_taps,
                    args.packed, taps * channels, args.out, row * channels,
                )  # fmt: skip
            task = finish_task(job)

    return kernel


class _GradientArguments(NamedTuple):
    target_feats: StoredArray
    source_feats: StoredArray
    table: Int32Array
    copies: ComputeArray
    paired: Int64Scratch  # A tap's sources, then its targets.
    lists: Int64Scratch
    rows: int
    ranges: int
    taps: int
    channels: int


def depthwise_weight_gradient(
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
    arguments = _GradientArguments(
        target_feats=target_feats,
        source_feats=source_feats,
        table=table.entries,
        copies=copies,
        paired=Scratch(2 * _STRETCH, np.int64),
        lists=pair_scratch(_STRETCH),
        rows=rows,
        ranges=ranges,
        taps=taps,
        channels=channels,
    )
    Job(compiled(_depthwise_gradient_kernel, precision), ranges, workers, arguments).run(threads)
    with np.errstate(all="ignore"):
        out[:, 0, :, 0] = copies.sum(0, np.float64).T


def _depthwise_gradient_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _GradientArguments, (stored, compute), worker)
        copies, lists, taps, channels = args.copies, args.lists, args.taps, args.channels
        sources, targets, at = args.paired, args.paired[_STRETCH:], np.uint64
        task = claim_task(job)
        while task >= 0:
            end = args.rows * (task + 1) // args.ranges
            for first in range(args.rows * task // args.ranges, end, _STRETCH):
                rows, stretch = min(_STRETCH, end - first), args.target_feats[first * channels :]
                for tap in range(taps):
                    first_pair, end_pair = next_tap_list(args.table, taps, tap, first, rows, lists)
                    pairs = end_pair - first_pair
                    for number in range(pairs):
                        pair = lists[at(first_pair + number)]
                        sources[number], targets[number] = pair & SOURCE_MASK, pair >> 32
                    copy = (task * taps + tap) * channels
                    reduce_vectors(
                        "product", 0, pairs, channels,
                        args.source_feats, sources, stretch, targets,
                        copies, copy, copies, copy,
                    )  # fmt: skip
            task = finish_task(job)

    return kernel
