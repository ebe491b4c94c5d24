"""Differentiable operations between rows and their samples."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.checks import check_choice, check_dense_size, checked_int
from .._core.framework import Array, Framework, cached_array
from .._core.plan_ops import inverse_permutation
from .._geometry.samples import Samples

REDUCTIONS = ("sum", "mean", "prod", "std")


def grouped_rows(framework: Framework, feats: Array, samples: Samples) -> Array:
    if samples.order is None:
        return feats
    order = cached_array(framework, samples, "order", feats, lambda: samples.order)
    return framework.take(feats, order)


def split_samples(framework: Framework, feats: Array, samples: Samples) -> list[Array]:
    return framework.split(grouped_rows(framework, feats, samples), samples.lengths)


def spread_over_rows(framework: Framework, values: Array, samples: Samples) -> Array:
    """(B, *C) values as an array that broadcasts over the (N, *C) rows."""
    if len(samples) == 1:
        return values
    if len(samples) == 0:
        return values[:0]
    # Unlike a gather, a broadcast's gradient is a plain sum: repeatable, and accurate in half.
    xp, per_sample = framework.xp, framework.split(values, [1] * len(samples))
    rows = xp.concatenate(
        [
            xp.broadcast_to(value, (length, *values.shape[1:]))
            for value, length in zip(per_sample, samples.lengths, strict=True)
        ]
    )
    if samples.order is None:
        return rows
    ranks = cached_array(
        framework, samples, "ranks", values, lambda: inverse_permutation(samples.ops, samples.order)
    )
    return framework.take(rows, ranks)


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
    if 0 in axes:
        return _reduce(framework, feats, op, axes, keepdim)
    # An empty first part gives the result its shape when there are no samples.
    parts = [feats[:0], *split_samples(framework, feats, samples())]
    results = [_reduce(framework, part, op, (0, *axes), True) for part in parts]
    result = framework.xp.concatenate(results)[1:]
    if keepdim:
        return result
    return result.reshape([size for axis, size in enumerate(result.shape) if axis not in axes])


def _reduce(
    framework: Framework, feats: Array, op: str, axes: tuple[int, ...], keepdim: bool
) -> Array:
    xp, values = framework.xp, framework.widened(feats)
    if op in ("sum", "prod"):
        result = framework.reduce(op, values, axes, keepdim)
    else:
        count = max(1, math.prod(feats.shape[axis] for axis in axes))
        if not framework.is_floating(values):
            values = framework.astype(values, xp.float32)
        if op == "std":
            values = xp.square(values - framework.reduce("sum", values, axes, True) / count)
        result = framework.reduce("sum", values, axes, keepdim) / count
        if op == "std":
            # Kept away from the root's infinite slope, so a constant has gradient 0 and not NaN.
            constant = result == 0
            result = xp.where(constant, 0.0, xp.sqrt(xp.where(constant, 1.0, result)))
    return framework.astype(result, feats.dtype) if framework.is_floating(feats) else result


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
