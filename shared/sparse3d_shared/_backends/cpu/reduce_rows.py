"""Pooling and resampling in one pass. A task writes a block of target rows, each of them once."""

from typing import Any, NamedTuple

import numpy as np

from ..._geometry.row_maps import RowMap
from .arguments import ComputeArray, Int32Array, Int64Array, StoredArray
from .jobs import Job, claim_task, compiled, finish_task, unpack
from .reduce_vectors import reduce_vectors
from .threads import Threads
from .vectors import DTYPES, prefetch

_ELEMENTS_PER_TASK = 1 << 17
# Source rows are fetched this many entries ahead. Long runs and long rows are left to the hardware.
_AHEAD = 12
_MAX_FETCHED_ENTRIES = 32
_MAX_FETCHED_BYTES = 512


class _Arguments(NamedTuple):
    feats: StoredArray
    source_side: ComputeArray  # Weights. Other reductions read it as stored.
    target_side: StoredArray
    starts: Int64Array
    sources: Int32Array
    out: StoredArray
    tasks: int
    channels: int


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
    arguments = _Arguments(
        feats=feats,
        source_side=source_side,
        target_side=target_side,
        starts=rows.starts,
        sources=rows.sources,
        out=out,
        tasks=tasks,
        channels=channels,
    )
    kernel = compiled(_reduce_rows_kernel, precision, op)
    Job(kernel, tasks, min(threads.size(), tasks), arguments).run(threads)


def _reduce_rows_kernel(precision: str, op: str) -> Any:
    stored, compute = DTYPES[precision]
    side = compute if op == "weighted" else stored
    line, fetched = (size // np.dtype(stored).itemsize for size in (64, _MAX_FETCHED_BYTES))

    def kernel(job: Any) -> None:
        args = unpack(job, _Arguments, (stored, side), 0)
        feats, starts, sources, channels = args.feats, args.starts, args.sources, args.channels
        count, tasks, at = len(starts) - 1, args.tasks, np.uint64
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
                    feats, sources, args.source_side, sources,
                    args.target_side, row * channels, args.out, row * channels,
                )  # fmt: skip
            task = finish_task(job)

    return kernel
