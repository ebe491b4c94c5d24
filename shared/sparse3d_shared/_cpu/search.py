"""Neighbour search by merging sorted keys."""

from typing import Any

import numba
import numpy as np

from .._keys import SiteIndex
from .._window import Window
from .jobs import (
    Job,
    array_argument,
    claim_task,
    claim_worker,
    compiled,
    finish_task,
    scratch_argument,
    worker_scratch,
)
from .teams import Team

_ROWS_PER_TASK = 1024
_SORTED = np.empty(0, np.int32)


def search(team: Team, sources: SiteIndex, targets: SiteIndex, window: Window) -> np.ndarray:
    entries = np.empty((len(targets.keys), window.taps), np.int32)
    tasks = -(-len(entries) // _ROWS_PER_TASK)
    workers = min(team.size(), tasks)
    axes = [window.kernel, window.stride, window.padding, window.dilation]
    Job(
        compiled(_search_kernel),
        tasks,
        workers,
        sources.keys,
        _SORTED if sources.order is None else sources.order,
        np.ascontiguousarray(targets.coords),
        _SORTED if targets.order is None else targets.order,
        entries,
        np.array(
            [*sources.box.lows, *sources.box.sizes, *(n for axis in axes for n in axis)], "i8"
        ),
        worker_scratch(workers, window.kernel[0] * window.kernel[1], np.int64),
    ).run(team)
    return entries


@numba.njit(forceinline=True)
def _advance(keys: np.ndarray, rank: int, key: int) -> int:
    """The first rank from `rank` on whose key is not below `key`."""
    count = len(keys)
    # Most moves are this short, and without a branch they cost no misprediction.
    for _ in range(2):
        rank += (rank < count) & (keys[np.uint64(min(rank, count - 1))] < key)
    if rank < count and keys[np.uint64(rank)] < key:
        leap = 1
        while rank + leap < count and keys[np.uint64(rank + leap)] < key:
            rank += leap
            leap *= 2
        end = min(rank + leap, count)
        while end - rank > 1:
            middle = (rank + end) >> 1
            if keys[np.uint64(middle)] < key:
                rank = middle
            else:
                end = middle
        return end
    return rank


def _search_kernel() -> Any:
    def kernel(job: Any) -> None:
        worker = claim_worker(job)
        if worker < 0:
            return
        keys, source_order = array_argument(job, 0, np.int64), array_argument(job, 1, np.int32)
        coords, target_order = array_argument(job, 2, np.int32), array_argument(job, 3, np.int32)
        entries, settings = array_argument(job, 4, np.int32), array_argument(job, 5, np.int64)
        # Targets come in key order, so the place of each (x, y) offset's line only moves forward.
        cursors = scratch_argument(job, 6, np.int64, worker)
        low_x, low_y, low_z = settings[1], settings[2], settings[3]
        samples, size_x, size_y, size_z = settings[4], settings[5], settings[6], settings[7]
        kernel_x, kernel_y, kernel_z = settings[8], settings[9], settings[10]
        stride_x, stride_y, stride_z = settings[11], settings[12], settings[13]
        shift_x, shift_y, shift_z = low_x + settings[14], low_y + settings[15], low_z + settings[16]
        step_x, step_y, step_z = settings[17], settings[18], settings[19]
        taps, last = kernel_x * kernel_y * kernel_z, len(keys) - 1

        task = claim_task(job)
        while task >= 0:
            cursors[:] = 0
            first = task * _ROWS_PER_TASK
            for position in range(first, min(first + _ROWS_PER_TASK, len(coords) // 4)):
                row = np.int64(target_order[position]) if len(target_order) else position
                sample = np.int64(coords[4 * row])
                first_x = coords[4 * row + 1] * stride_x - shift_x
                first_y = coords[4 * row + 2] * stride_y - shift_y
                first_z = coords[4 * row + 3] * stride_z - shift_z
                for tap_x in range(kernel_x):
                    x = first_x + tap_x * step_x
                    for tap_y in range(kernel_y):
                        y, line = first_y + tap_y * step_y, tap_x * kernel_y + tap_y
                        entry = row * taps + line * kernel_z
                        if not (0 <= x < size_x and 0 <= y < size_y and sample < samples):
                            entries[entry : entry + kernel_z] = -1
                            continue
                        line_key = ((sample * size_x + x) * size_y + y) * size_z
                        rank = cursors[np.uint64(line)]
                        rank = _advance(keys, rank, line_key + min(max(first_z, 0), size_z))
                        cursors[np.uint64(line)] = rank
                        for tap_z in range(kernel_z):
                            z = first_z + tap_z * step_z
                            if step_z > 1:
                                rank = _advance(keys, rank, line_key + z)
                            at = np.uint64(min(rank, last))
                            found = (keys[at] == line_key + z) & (z >= 0) & (z < size_z)
                            source = source_order[at] if len(source_order) else np.int32(at)
                            entries[np.uint64(entry + tap_z)] = source | (np.int32(found) - 1)
                            rank += found
            task = finish_task(job)

    return kernel
