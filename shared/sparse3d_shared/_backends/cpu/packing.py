"""Weights and their gradients in the tiles' order: (tap, group, panel, input channel, column)."""

import functools
from typing import Any, NamedTuple

import numpy as np

from .arguments import ComputeArray, Int64Array
from .jobs import Job, claim_task, compiled, finish_task, unpack
from .memory import aligned_empty
from .panels import panel_edges
from .threads import Threads
from .vectors import DTYPES, copy_row, lanes_of, transpose_square

_ELEMENTS_PER_THREAD = 1 << 16
_PRECISIONS = {4: "float32", 8: "float64"}


class Packed(NamedTuple):
    shape: tuple[int, ...]  # The weight's.
    values: np.ndarray  # The weight, and then the bias, with each group padded as its panels are.


class _PackArguments(NamedTuple):
    weight: ComputeArray
    bias: ComputeArray
    packed: ComputeArray
    edges: Int64Array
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
    edges: Int64Array
    groups: int
    group_out: int
    taps: int
    group_in: int
    group_step: int
    out_step: int
    tap_step: int
    in_step: int


def pack_weight(
    threads: Threads, weight: np.ndarray, bias: np.ndarray | None, mirrored: bool
) -> Packed:
    """Only frozen weights may keep the result: training edits others unseen."""
    if min(weight.strides) < 0:
        weight = weight.copy()
    shape, dtype = weight.shape, weight.dtype
    size, span, layout = _layout(shape, weight.strides, dtype, mirrored)
    if span != weight.size:  # The kernel indexes all the memory under the view.
        weight = np.lib.stride_tricks.as_strided(weight, (span,), (dtype.itemsize,))
    packed = aligned_empty(size, dtype)
    bias = packed[:0] if bias is None else np.ascontiguousarray(bias)
    arguments = _PackArguments(weight=weight, bias=bias, packed=packed, **layout)
    kernel = compiled(_pack_kernel, _PRECISIONS[dtype.itemsize])
    Job(kernel, shape[0] * shape[2], 1 + size // _ELEMENTS_PER_THREAD, arguments).run(threads)
    return Packed(shape, packed)


@functools.lru_cache(1024)
def _layout(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, mirrored: bool
) -> tuple[int, int, dict[str, Any]]:
    """The packed size, the span of the weight's memory, and the kernel's constant arguments."""
    groups, group_out, taps, group_in = shape
    group_step, out_step, tap_step, in_step = steps = [each // dtype.itemsize for each in strides]
    edges = panel_edges(group_out, dtype)
    span = 1 + sum(step * (size - 1) for step, size in zip(steps, shape, strict=True))
    layout = {
        "edges": edges,
        "groups": groups,
        "group_out": group_out,
        "group_in": group_in,
        "origin": tap_step * (taps - 1) if mirrored else 0,
        "group_step": group_step,
        "out_step": out_step,
        "tap_step": -tap_step if mirrored else tap_step,
        "in_step": in_step,
    }
    return groups * int(edges[-1]) * (taps * group_in + 1), span, layout


def sum_packed(threads: Threads, copies: np.ndarray, out: np.ndarray) -> None:
    """Add packed gradients up, in order, into a weight with no gaps. Overwrites the first copy."""
    groups, group_out, taps, group_in = out.shape
    group_step, out_step, tap_step, in_step = (each // out.itemsize for each in out.strides)
    arguments = _SumArguments(
        out=out,
        copies=copies,
        edges=panel_edges(group_out, out.dtype),
        groups=groups,
        group_out=group_out,
        taps=taps,
        group_in=group_in,
        group_step=group_step,
        out_step=out_step,
        tap_step=tap_step,
        in_step=in_step,
    )
    kernel = compiled(_sum_kernel, _PRECISIONS[out.itemsize])
    Job(kernel, groups * taps, 1 + copies.size // _ELEMENTS_PER_THREAD, arguments).run(threads)


def _pack_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    lanes = lanes_of(compute)

    def kernel(job: Any) -> None:
        args = unpack(job, _PackArguments, (stored, compute), 0)
        weight, packed, out_step, in_step = args.weight, args.packed, args.out_step, args.in_step
        groups, group_out, group_in, edges = args.groups, args.group_out, args.group_in, args.edges
        padded_out, at = edges[len(edges) - 1], np.uint64
        task = claim_task(job)
        while task >= 0:  # One tap of one group.
            matrix = args.origin + task // groups * args.tap_step + task % groups * args.group_step
            for panel in range(len(edges) - 1):
                width = edges[panel + 1] - edges[panel]
                for column in range(edges[panel], edges[panel + 1], lanes):
                    source, columns = matrix + column * out_step, min(lanes, group_out - column)
                    target = (task * padded_out + edges[panel]) * group_in + column - edges[panel]
                    level = 0
                    while columns == lanes and in_step == 1 and level + lanes <= group_in:
                        transpose_square(
                            weight, source + level, out_step, packed, target + level * width, width
                        )
                        level += lanes
                    for rest in range(level, group_in):
                        row, place = source + rest * in_step, target + rest * width
                        if columns == lanes and out_step == 1:
                            copy_row(lanes, weight, row, packed, place)
                            continue
                        for lane in range(lanes):
                            value = weight[at(row + min(lane, columns - 1) * out_step)]
                            packed[at(place + lane)] = value if lane < columns else 0
            if task < groups:
                target = len(packed) - (groups - task) * padded_out
                packed[target : target + padded_out] = 0
                copy_row(
                    min(group_out, len(args.bias)), args.bias, task * group_out, packed, target
                )
            task = finish_task(job)

    return kernel


def _sum_kernel(precision: str) -> Any:
    stored, compute = DTYPES[precision]
    lanes = lanes_of(compute)

    def kernel(job: Any) -> None:
        args = unpack(job, _SumArguments, (stored, compute), 0)
        out, copies, edges, at = args.out, args.copies, args.edges, np.uint64
        groups, group_out, taps, group_in = args.groups, args.group_out, args.taps, args.group_in
        padded_out, out_step, in_step = edges[len(edges) - 1], args.out_step, args.in_step
        copy_size = taps * groups * padded_out * group_in
        task = claim_task(job)
        while task >= 0:
            matrix = task // groups * args.tap_step + task % groups * args.group_step
            for panel in range(len(edges) - 1):
                width = edges[panel + 1] - edges[panel]
                start = (task * padded_out + edges[panel]) * group_in
                total = copies[start : start + width * group_in]
                for copy in range(start + copy_size, len(copies), copy_size):
                    for element in range(len(total)):
                        total[at(element)] += copies[at(copy + element)]
                if out_step == 1:  # The panel's own order.
                    columns = min(width, group_out - edges[panel])
                    for level in range(group_in):
                        target = matrix + edges[panel] + level * in_step
                        copy_row(columns, total, level * width, out, target)
                    continue
                for column in range(0, width, lanes):
                    first = edges[panel] + column
                    target = matrix + first * out_step
                    columns, level = min(lanes, group_out - first), 0
                    while columns == lanes and in_step == 1 and level + lanes <= group_in:
                        transpose_square(
                            total, level * width + column, width, out, target + level, out_step
                        )
                        level += lanes
                    for rest in range(level, group_in):
                        for lane in range(columns):
                            value = total[at(rest * width + column + lane)]
                            out[at(target + lane * out_step + rest * in_step)] = value
            task = finish_task(job)

    return kernel
