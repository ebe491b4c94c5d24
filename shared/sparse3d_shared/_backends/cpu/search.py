"""Neighbour search by merging sorted keys."""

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
    sizes: Int64Array
    strides: Int64Array
    run: int
    samples: int


def search(
    threads: Threads, sources: SiteIndex, targets: SiteIndex, geometry: KernelGeometry
) -> np.ndarray:
    entries = np.empty((len(targets.keys), geometry.taps), np.int32)
    tasks = -(-len(entries) // _ROWS_PER_TASK)
    workers = min(threads.size(), tasks)
    run, axes = geometry.run, len(geometry.kernel)
    starts = np.array(geometry.positions()[::run], np.int64) * geometry.dilation - geometry.padding
    arguments = _Arguments(
        keys=np.concatenate([sources.keys, np.full(run + 2, MAX_KEYS)]),
        source_order=_SORTED if sources.order is None else sources.order,
        coords=np.ascontiguousarray(targets.coords, np.int32),
        target_order=_SORTED if targets.order is None else targets.order,
        entries=entries,
        starts=starts - sources.box.lows[1:],
        cursors=Scratch(len(starts), np.int64),
        ranks=Scratch(geometry.taps + 1, np.int32),
        sizes=np.array(sources.box.sizes[1:], np.int64),
        strides=np.array(geometry.stride, np.int64),
        run=run,
        samples=sources.box.sizes[0],
    )
    Job(compiled(_search_kernel, f"{axes}d"), tasks, workers, arguments).run(threads)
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


@numba.njit(inline="always")
def _four(values: np.ndarray, first: int, last: int) -> tuple[int, int, int, int]:
    """A value for each axis, the last repeated. A tuple stays in registers, unlike an array."""
    return (
        values[np.uint64(first)],
        values[np.uint64(first + min(1, last))],
        values[np.uint64(first + min(2, last))],
        values[np.uint64(first + last)],
    )


def _search_kernel(variant: str) -> Any:
    axes = int(variant.removesuffix("d"))  # A constant, so the loops over axes are unrolled.
    width, last = axes + 1, axes - 1

    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        args = unpack(job, _Arguments, (), worker)
        keys, coords, entries, starts = args.keys, args.coords, args.entries, args.starts
        source_order, target_order = args.source_order, args.target_order
        cursors, ranks, run = args.cursors, args.ranks, args.run
        samples, runs, at = args.samples, len(starts) // axes, np.uint64
        sizes, strides = _four(args.sizes, 0, last), _four(args.strides, 0, last)
        line_size = sizes[last]
        taps = runs * run

        task = claim_task(job)
        while task >= 0:
            cursors[:] = 0
            first = task * _ROWS_PER_TASK
            for position in range(first, min(first + _ROWS_PER_TASK, len(coords) // width)):
                row = np.int64(target_order[position]) if len(target_order) else position
                if position + _AHEAD < len(target_order):
                    ahead = target_order[position + _AHEAD]
                    prefetch(coords, width * ahead)
                    for tap in range(0, taps + 16, 16):
                        prefetch(entries, ahead * taps + tap)
                sample = np.int64(coords[at(width * row)])
                a, b, c, d = _four(coords, width * row + 1, last)
                cells = a * strides[0], b * strides[1], c * strides[2], d * strides[3]
                ranks[:taps] = -1
                for number in range(runs if sample < samples else 0):
                    # Unsigned, since the line of a cell outside the box may wrap around.
                    lines_before = at(sample)
                    is_outside: Any = False
                    for axis in range(last):
                        cell = at(cells[axis] + starts[at(axes * number + axis)])
                        is_outside |= cell >= at(sizes[axis])
                        lines_before = lines_before * at(sizes[axis]) + cell
                    if is_outside:
                        continue
                    z = cells[last] + starts[at(axes * number + last)]
                    line = np.int64(lines_before) * line_size
                    low, end = line + min(max(z, 0), line_size), line + min(z + run, line_size)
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
