"""Differentiable operations between rows and their samples."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.checks import check_choice, check_dense_size, checked_int
from .._core.framework import Array, Framework, cached_array
from .._geometry.samples import Samples, stacks_of

REDUCTIONS = ("sum", "mean", "prod", "std")


def grouped_rows(framework: Framework, feats: Array, samples: Samples) -> Array:
    if samples.order is None:
        return feats
    order = cached_array(framework, samples, "order", feats, lambda: samples.order)
    return framework.take(feats, order)


def take_repeatedly(framework: Framework, array: Array, rows: Array) -> Array:
    """`array[rows]` where rows repeat. Their gradients are added one by one, so in wide floats."""
    wide = framework.widest(array) if framework.is_floating(array) else array
    return framework.astype(framework.take(wide, rows), array.dtype)


def split_samples(framework: Framework, feats: Array, samples: Samples) -> list[Array]:
    return framework.split(grouped_rows(framework, feats, samples), samples.lengths)


def spread_over_rows(framework: Framework, values: Array, samples: Samples, like: Array) -> Array:
    """(B, *C) values as an array that broadcasts over the (N, *C) rows `like`."""
    if len(samples) == 1:
        return framework.shared(values, like)
    stacks, channels, xp = stacks_of(samples), tuple(values.shape[1:]), framework.xp
    if (
        framework.is_floating(values)
        and framework.is_floating(like)
        and like.itemsize > values.itemsize
    ):
        values = framework.astype(values, like.dtype)  # Or each row's gradient would be rounded.
    # Unlike a gather's, a broadcast's gradient is a plain sum: repeatable, and in blocks.
    values = _taken(framework, values, samples, "sample_of_place")
    parts = framework.split(values, [count for count, _ in stacks.shapes])
    slots = []
    for part, shape in zip(parts, stacks.shapes, strict=True):
        stack = xp.broadcast_to(part[:, None], (*shape, *channels))
        stack = xp.broadcast_to(framework.shared(part[:, None], stack), stack.shape)
        slots.append(stack.reshape((math.prod(shape), *channels)))
    return _taken(framework, _joined(framework, slots), samples, "slot_of_row")


def _reduce_samples(framework: Framework, op: str, values: Array, samples: Samples) -> Array:
    """The (B, *C) "sum" or "prod" of each sample's rows."""
    stacks, channels, xp = stacks_of(samples), tuple(values.shape[1:]), framework.xp
    slots = _taken(framework, values, samples, "row_of_slot")
    if stacks.is_real is not None:
        is_real = cached_array(framework, samples, "is_real", values, lambda: stacks.is_real)
        zero = framework.zeros((), values)
        neutral = zero if op == "sum" else xp.ones_like(zero)
        slots = xp.where(is_real.reshape((-1, *(1,) * len(channels))), slots, neutral)
    parts = framework.split(slots, [math.prod(shape) for shape in stacks.shapes])
    results = [
        framework.reduce(op, part.reshape((*shape, *channels)), (1,))
        for part, shape in zip(parts, stacks.shapes, strict=True)
    ]
    return _taken(framework, _joined(framework, results), samples, "place_of_sample")


def _taken(framework: Framework, array: Array, samples: Samples, name: str) -> Array:
    """`array` at the rows that the stacks list under `name`."""
    rows = getattr(stacks_of(samples), name)
    if rows is None:
        return array
    return framework.take(array, cached_array(framework, samples, name, array, lambda: rows))


def _joined(framework: Framework, parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else framework.xp.concatenate(parts)


def checked_axes(dim: Any, ndim: int) -> tuple[int, ...]:
    dims = dim if isinstance(dim, (tuple, list)) else [dim]
    axes = tuple(checked_int("dim", each, -ndim, ndim - 1) % ndim for each in dims)
    if len(set(axes)) != len(axes):
        raise ValueError(f"dim must name each axis once, got {dim!r}.")
    return axes


def reduce_feats(
    framework: Framework,
    feats: Array,
    samples: Callable[[], Samples],
    op: str,
    dim: Any,
    keepdim: bool,
) -> Array:
    check_choice("op", op, REDUCTIONS)
    axes = tuple(range(feats.ndim)) if dim is None else checked_axes(dim, feats.ndim)
    is_floating = framework.is_floating(feats)
    is_mean = op in ("mean", "std")
    # A float32 mean of map coordinates is off by as much as their deviation.
    needs_digits = op == "std" or (is_mean and not is_floating)
    values = framework.widest(feats) if needs_digits else framework.widened(feats)
    rows = None if 0 in axes else samples()
    if op == "std" and values.dtype != framework.xp.float64:
        values = _near_zero(framework, feats, rows, axes)
    result = _reduce(framework, values, rows, op, axes)
    if is_floating or is_mean:
        result = framework.astype(result, feats.dtype if is_floating else framework.xp.float32)
    if keepdim:
        return result
    return result.reshape([size for axis, size in enumerate(result.shape) if axis not in axes])


def _near_zero(
    framework: Framework, feats: Array, samples: Samples | None, axes: tuple[int, ...]
) -> Array:
    """Float32 values with the same deviation, and a mean that is small enough to be accurate."""
    low: Any = 0
    if not framework.is_floating(feats):  # Float32 holds each part exactly, up to 2^36.
        feats = framework.astype(feats, framework.xp.int64)
        feats, low = feats & ~4095, framework.widest(feats & 4095)
    values = framework.widest(feats)
    return values - _means_by_row(framework, framework.detached(values), samples, axes) + low


def _means_by_row(
    framework: Framework, values: Array, samples: Samples | None, axes: tuple[int, ...]
) -> Array:
    means = _reduce(framework, values, samples, "mean", axes)
    if samples is None:
        return framework.shared(means, values)
    return spread_over_rows(framework, means, samples, values)


def _reduce(
    framework: Framework, values: Array, samples: Samples | None, op: str, axes: tuple[int, ...]
) -> Array:
    """Over `axes`, which are kept, and over the rows of each of any `samples`."""
    xp = framework.xp
    if op == "std":
        centred = values - _means_by_row(framework, values, samples, axes)
        variance = _reduce(framework, xp.square(centred), samples, "mean", axes)
        # Kept away from the root's infinite slope, so a constant has gradient 0 and not NaN.
        constant = variance == 0
        return xp.where(constant, 0.0, xp.sqrt(xp.where(constant, 1.0, variance)))
    if op == "mean":
        sums = _reduce(framework, values, samples, "sum", axes)
        count = max(1, math.prod(values.shape[axis] for axis in axes))
        if samples is None:
            return sums / count
        rows = cached_array(
            framework, samples, "divisors", values, lambda: np.array(samples.lengths, int).clip(1)
        )
        return sums / framework.astype(rows * count, sums.dtype).reshape(
            (-1, *(1,) * (sums.ndim - 1))
        )
    if samples is not None:
        values = _reduce_samples(framework, op, values, samples)
    return framework.reduce(op, values, axes, True) if axes else values


def pad_samples(
    framework: Framework, feats: Array, samples: Samples, max_length: int | None
) -> tuple[Array, Array]:
    """Zero-padded (B, L, *C) features and the (B, L) mask of real rows."""
    if max_length is None:
        max_length = max(samples.lengths, default=0)
    length = checked_int("max_length", max_length, 0)
    shape = (len(samples), length, *feats.shape[1:])
    check_dense_size(shape)
    mask = np.arange(length) < np.asarray(samples.lengths, np.int64)[:, None]
    slots = np.flatnonzero(mask)
    rows = np.asarray(samples.offsets)[slots // max(length, 1)] + slots % max(length, 1)
    kept = framework.take(grouped_rows(framework, feats, samples), framework.from_plan(rows, feats))
    dense = framework.place(kept, framework.from_plan(slots, feats), mask.size)
    return dense.reshape(shape), framework.from_plan(mask, feats)
