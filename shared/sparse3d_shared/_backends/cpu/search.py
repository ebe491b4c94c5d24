"""Neighbour search by merging sorted keys."""

import itertools
from typing import Any, NamedTuple

import numba
import numpy as np

from ..._core.checks import MAX_KEYS
from ..._geometry.kernel_geometry import KernelGeometry
from ..._geometry.keys import SiteIndex
from .arguments import Int32Array, Int32Scratch, Int64Array, Int64Scratch, Scratch
from .jobs import Job, claim_task, claim_worker, compiled, finish_task, unpack
from .threads import Threads
from .vectors import prefetch

_ROWS_PER_TASK = 1024
_AHEAD = 8
_SORTED = np.empty(0, np.int32)


class _Arguments(NamedTuple):
    keys: Int64Array  # They end in sentinels, so that no read past a match needs a check.
    source_order: Int32Array
    coords: Int32Array
    target_order: Int32Array
    entries: Int32Array
    starts: Int64Array
    # Targets come in key order, so each run's place among the keys only moves forward.
    cursors: Int64Scratch
    ranks: Int32Scratch
    run: int
    samples: int
    size_x: int
    size_y: int
    size_z: int
    stride_x: int
    stride_y: int
    stride_z: int


def search(
    threads: Threads, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry
) -> np.ndarray:
    entries = np.empty((len(targets.keys), geometry.taps), np.int32)
    tasks = -(-len(entries) // _ROWS_PER_TASK)
    workers = min(threads.size(), tasks)
    # Undilated z taps are consecutive keys, so one search serves such a run of taps.
    run = geometry.kernel[2] if geometry.dilation[2] == 1 else 1
    taps = itertools.product(*map(range, geometry.kernel))
    starts = np.array(list(taps)[::run], np.int64) * geometry.dilation - geometry.padding
    samples, size_x, size_y, size_z = sources.box.sizes
    stride_x, stride_y, stride_z = geometry.stride
    arguments = _Arguments(
        keys=np.concatenate([sources.keys, np.full(run + 2, MAX_KEYS)]),
        source_order=_SORTED if sources.order is None else sources.order,
        coords=np.ascontiguousarray(targets.coords, np.int32),
        target_order=_SORTED if targets.order is None else targets.order,
        entries=entries,
        starts=starts - sources.box.lows[1:],
        cursors=Scratch(len(starts), np.int64),
        ranks=Scratch(geometry.taps + 1, np.int32),
        run=run,
        samples=samples,
        size_x=size_x,
        size_y=size_y,
        size_z=size_z,
        stride_x=stride_x,
        stride_y=stride_y,
        stride_z=stride_z,
    )
    Job(compiled(_search_kernel), tasks, workers, arguments).run(threads)
    return entries


@numba.njit
def _leap(keys: np.ndarray, rank: int, key: int) -> int:
    """The first rank whose key is not below `key`, given that the one at `rank` is."""
    leap, last = 1, len(keys) - 1
    while keys[np.uint64(min(rank + leap, last))] < key:
        rank += leap
        leap *= 2
    end = min(rank + leap, last)
    while end - rank > 1:
        middle = (rank + end) >> 1
        below = keys[np.uint64(middle)] < key
        rank, end = (middle, end) if below else (rank, middle)
    return end


def _search_kernel() -> Any:
    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (), worker)
        keys, coords, entries, starts = args.keys, args.coords, args.entries, args.starts
        source_order, target_order = args.source_order, args.target_order
        cursors, ranks, run = args.cursors, args.ranks, args.run
        samples, size_x, size_y, size_z = args.samples, args.size_x, args.size_y, args.size_z
        runs, at = len(starts) // 3, np.uint64
        taps = runs * run

        task = claim_task(job)
        while task >= 0:
            cursors[:] = 0
            first = task * _ROWS_PER_TASK
            for position in range(first, min(first + _ROWS_PER_TASK, len(coords) // 4)):
                row = np.int64(target_order[position]) if len(target_order) else position
                if position + _AHEAD < len(target_order):
                    ahead = target_order[position + _AHEAD]
                    prefetch(coords, 4 * ahead)
                    for tap in range(0, taps + 16, 16):
                        prefetch(entries, ahead * taps + tap)
                sample, cell_x = np.int64(coords[4 * row]), coords[4 * row + 1] * args.stride_x
                cell_y = coords[4 * row + 2] * args.stride_y
                cell_z = coords[4 * row + 3] * args.stride_z
                ranks[:taps] = -1
                for number in range(runs if sample < samples else 0):
                    x, y = cell_x + starts[at(3 * number)], cell_y + starts[at(3 * number + 1)]
                    if at(x) >= at(size_x) or at(y) >= at(size_y):
                        continue
                    z = cell_z + starts[at(3 * number + 2)]
                    line = ((sample * size_x + x) * size_y + y) * size_z
                    low, end = line + min(max(z, 0), size_z), line + min(z + run, size_z)
                    # Most moves are short, and without a branch they cost no misprediction.
                    rank = cursors[at(number)]
                    rank += (keys[at(rank)] < low) + (keys[at(rank + 1)] < low)
                    if keys[at(rank)] < low:
                        rank = _leap(keys, rank, low)
                    cursors[at(number)] = rank
                    shift = number * run - line - z
                    for match in range(rank, rank + run):
                        key = keys[at(match)]
                        ranks[at(key + shift if key < end else taps)] = match
                if len(source_order):
                    for tap in range(taps):
                        found = ranks[tap]
                        source = source_order[at(max(found, 0))] | (found >> 31)
                        entries[at(row * taps + tap)] = source
                else:
                    for tap in range(taps):
                        entries[at(row * taps + tap)] = ranks[tap]
            task = finish_task(job)

    return kernel
