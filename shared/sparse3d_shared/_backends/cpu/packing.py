"""Weights and their gradients in the tiles' order: (tap, group, panel, input channel, column)."""

from typing import Any

import numpy as np

from .jobs import (
    Job,
    array_argument,
    claim_task,
    compiled,
    finish_task,
    int_argument,
)
from .memory import aligned_empty
from .threads import Threads
from .vectors import DTYPES, tile_columns

_ELEMENTS_PER_THREAD = 1 << 16


def padded(channels: int, dtype: Any) -> int:
    """The output channels of a group, rounded up to whole panels."""
    width = tile_columns(dtype)
    return -(-channels // width) * width


def empty_packed(weight: np.ndarray, copies: int = 1) -> np.ndarray:
    groups, group_out, taps, group_in = weight.shape
    size = taps * groups * padded(group_out, weight.dtype) * group_in
    return aligned_empty(copies * size, weight.dtype)


def pack_weight(
    threads: Threads, thread_count: int, weight: np.ndarray, mirrored: bool
) -> np.ndarray:
    """Never cached: training code edits weights in ways that no version counter sees."""
    if min(weight.strides) < 0:
        weight = weight.copy()
    packed, steps = empty_packed(weight), [stride // weight.itemsize for stride in weight.strides]
    span = 1 + sum([step * (size - 1) for step, size in zip(steps, weight.shape, strict=True)])
    memory = weight
    if span != weight.size:  # The kernel indexes all the memory under the view.
        memory = np.lib.stride_tricks.as_strided(weight, (span,), (weight.itemsize,))
    origin = 0
    if mirrored:
        origin, steps[2] = steps[2] * (weight.shape[2] - 1), -steps[2]
    _run(_pack_kernel, threads, thread_count, memory, packed, weight.shape, origin, *steps)
    return packed


def sum_packed(threads: Threads, thread_count: int, copies: np.ndarray, out: np.ndarray) -> None:
    """Add packed gradients up, in order, into a contiguous weight. Overwrites the first copy."""
    _run(_sum_kernel, threads, thread_count, out, copies, out.shape)


def _run(
    build: Any,
    threads: Threads,
    thread_count: int,
    weight: np.ndarray,
    packed: np.ndarray,
    shape: tuple[int, ...],
    *arguments: int,
) -> None:
    """A task for each tap of each group."""
    workers = min(thread_count, 1 + packed.size // _ELEMENTS_PER_THREAD)
    kernel = compiled(build, "float32" if packed.itemsize == 4 else "float64")
    Job(kernel, shape[0] * shape[2], workers, weight, packed, *shape, *arguments).run(threads)


def _pack_kernel(precision: str) -> Any:
    compute = DTYPES[precision][1]
    width = tile_columns(compute)

    def kernel(job: Any) -> None:
        weight, packed = array_argument(job, 0, compute), array_argument(job, 1, compute)
        groups, group_out = int_argument(job, 2), int_argument(job, 3)
        group_in, origin = int_argument(job, 5), int_argument(job, 6)
        group_step, out_step = int_argument(job, 7), int_argument(job, 8)
        tap_step, in_step = int_argument(job, 9), int_argument(job, 10)
        panels, at = -(-group_out // width), np.uint64
        task = claim_task(job)
        while task >= 0:
            matrix = origin + task // groups * tap_step + task % groups * group_step
            for panel in range(panels):
                columns = min(width, group_out - panel * width)
                for level in range(group_in):
                    source = matrix + panel * width * out_step + level * in_step
                    target = ((task * panels + panel) * group_in + level) * width
                    if columns == width:  # A loop of constant length is unrolled.
                        for column in range(width):
                            packed[at(target + column)] = weight[at(source + column * out_step)]
                    else:
                        for column in range(width):
                            value = weight[at(source + min(column, columns - 1) * out_step)]
                            packed[at(target + column)] = value if column < columns else 0
            task = finish_task(job)

    return kernel


def _sum_kernel(precision: str) -> Any:
    compute = DTYPES[precision][1]
    width = tile_columns(compute)

    def kernel(job: Any) -> None:
        out, copies = array_argument(job, 0, compute), array_argument(job, 1, compute)
        groups, group_out = int_argument(job, 2), int_argument(job, 3)
        taps, group_in = int_argument(job, 4), int_argument(job, 5)
        panels, panel_size, at = -(-group_out // width), group_in * width, np.uint64
        copy_size = taps * groups * panels * panel_size
        task = claim_task(job)
        while task >= 0:
            tap, group = task // groups, task % groups
            for panel in range(panels):
                total = (task * panels + panel) * panel_size
                for copy in range(total + copy_size, len(copies), copy_size):
                    for element in range(panel_size):
                        copies[at(total + element)] += copies[at(copy + element)]
                for column in range(min(width, group_out - panel * width)):
                    row = ((group * group_out + panel * width + column) * taps + tap) * group_in
                    for level in range(group_in):
                        out[at(row + level)] = copies[at(total + level * width + column)]
            task = finish_task(job)

    return kernel
