"""Weights and their gradients in the tiles' order: (tap, group, panel, input channel, column)."""

from typing import Any, NamedTuple

import numpy as np

from .arguments import ComputeArray
from .jobs import Job, claim_task, compiled, finish_task, unpack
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


class _PackArguments(NamedTuple):
    weight: ComputeArray
    packed: ComputeArray
    groups: int
    group_out: int
    group_in: int
    origin: int
    group_step: int
    out_step: int
    tap_step: int
    in_step: int


class _SumArguments(NamedTuple):
    out: ComputeArray
    copies: ComputeArray
    groups: int
    group_out: int
    taps: int
    group_in: int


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
    groups, group_out, taps, group_in = weight.shape
    group_step, out_step, tap_step, in_step = steps
    arguments = _PackArguments(
        weight=memory,
        packed=packed,
        groups=groups,
        group_out=group_out,
        group_in=group_in,
        origin=tap_step * (taps - 1) if mirrored else 0,
        group_step=group_step,
        out_step=out_step,
        tap_step=-tap_step if mirrored else tap_step,
        in_step=in_step,
    )
    _job(_pack_kernel, groups * taps, thread_count, packed, arguments).run(threads)
    return packed


def sum_packed(threads: Threads, thread_count: int, copies: np.ndarray, out: np.ndarray) -> None:
    """Add packed gradients up, in order, into a contiguous weight. Overwrites the first copy."""
    groups, group_out, taps, group_in = out.shape
    arguments = _SumArguments(
        out=out, copies=copies, groups=groups, group_out=group_out, taps=taps, group_in=group_in
    )
    _job(_sum_kernel, groups * taps, thread_count, copies, arguments).run(threads)


def _job(
    build: Any, matrices: int, thread_count: int, packed: np.ndarray, arguments: tuple[Any, ...]
) -> Job:
    """A task for each matrix, which is one tap of one group."""
    workers = min(thread_count, 1 + packed.size // _ELEMENTS_PER_THREAD)
    kernel = compiled(build, "float32" if packed.itemsize == 4 else "float64")
    return Job(kernel, matrices, workers, arguments)


def _pack_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    width = tile_columns(compute)

    def kernel(job: Any) -> None:
        args = unpack(job, _PackArguments, (stored, compute), 0)
        weight, packed, out_step, in_step = args.weight, args.packed, args.out_step, args.in_step
        groups, group_out, group_in = args.groups, args.group_out, args.group_in
        panels, at = -(-group_out // width), np.uint64
        task = claim_task(job)
        while task >= 0:
            matrix = args.origin + task // groups * args.tap_step + task % groups * args.group_step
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
    stored, compute = DTYPES[precision]
    width = tile_columns(compute)

    def kernel(job: Any) -> None:
        args = unpack(job, _SumArguments, (stored, compute), 0)
        out, copies = args.out, args.copies
        groups, group_out, taps, group_in = args.groups, args.group_out, args.taps, args.group_in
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
