"""Pooling and resampling in one pass. A task writes a block of target rows, each of them once."""

from typing import Any

import numpy as np

from ..._geometry.row_maps import RowMap
from .jobs import Job, array_argument, claim_task, compiled, finish_task, int_argument
from .reduce_vectors import reduce_vectors
from .threads import Threads
from .vectors import DTYPES, prefetch

_ELEMENTS_PER_TASK = 1 << 17
# Source rows are fetched this many entries ahead. Long runs and long rows are left to the hardware.
_AHEAD = 12
_MAX_FETCHED_ENTRIES = 32
_MAX_FETCHED_BYTES = 512


def reduce_rows(
    threads: Threads, precision: str, op: str, rows: RowMap, out: np.ndarray, *operands: np.ndarray
) -> None:
    feats, (count, channels) = operands[0], out.shape
    source_side, target_side = operands[1:] or (feats, feats)
    if rows.weights is not None:
        compute, weights = DTYPES[precision][1], rows.weights
        op, source_side = (
            "weighted",
            rows.cache.get_or_build(compute, lambda: weights.astype(compute)),
        )
    tasks = min(count, 1 + (count + len(rows.sources)) * channels // _ELEMENTS_PER_TASK)
    Job(
        compiled(_reduce_rows_kernel, precision, op),
        tasks,
        min(threads.size(), tasks),
        *(feats, source_side, target_side, rows.starts, rows.sources, out, tasks, channels),
    ).run(threads)


def _reduce_rows_kernel(precision: str, op: str) -> Any:
    stored, compute = DTYPES[precision]
    side = compute if op == "weighted" else stored
    line, fetched = (size // np.dtype(stored).itemsize for size in (64, _MAX_FETCHED_BYTES))

    def kernel(job: Any) -> None:
        feats, source_side = array_argument(job, 0, stored), array_argument(job, 1, side)
        target_side, starts = array_argument(job, 2, stored), array_argument(job, 3, np.int64)
        sources, out = array_argument(job, 4, np.int32), array_argument(job, 5, stored)
        tasks, channels = int_argument(job, 6), int_argument(job, 7)
        count, at = len(starts) - 1, np.uint64
        task = claim_task(job)
        while task >= 0:
            for row in range(count * task // tasks, count * (task + 1) // tasks):
                first, end = starts[at(row)], starts[at(row + 1)]
                last = min(min(end, first + _MAX_FETCHED_ENTRIES) + _AHEAD, len(sources))
                for entry in range(first + _AHEAD, last):
                    for element in range(0, min(channels, fetched), line):
                        prefetch(feats, sources[at(entry)] * channels + element)
                reduce_vectors(
                    op, first, end, channels,
                    feats, sources, source_side, sources,
                    target_side, row * channels, out, row * channels,
                )  # fmt: skip
            task = finish_task(job)

    return kernel
