"""The portable reduction of features over a `RowMap`, and what both front ends add to one."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._core.framework import Array, Framework, cached_array
from .._core.plan_ops import PlanArray
from .._geometry.row_maps import RowMap
from .choice import Backend

# A front end's differentiable "sum" or "max" of (N, *C) features over a map.
ReduceRows = Callable[[str, RowMap, Array], Array]
# A backend's `reduce_rows`, with the arguments of `reduce_rows_portable` after its first.
ReduceKernel = Callable[..., Array]

# A kernel adds a target's sources one after another, so longer lists are summed in runs.
_RUN = 32


def per_row(framework: Framework, values: PlanArray, like: Array) -> Array:
    """One number for each row of `like`, in its dtype and shaped to broadcast over it."""
    values = framework.astype(framework.from_plan(values, like), like.dtype)
    return values.reshape((like.shape[0], *(1,) * (like.ndim - 1)))


def summable(framework: Framework, feats: Array) -> Array:
    """Integers in the dtype of their sums, which reducing single rows would not give them."""
    if framework.is_floating(feats):
        return feats
    return framework.astype(feats, framework.reduce("sum", feats[:0], (0,)).dtype)


def reduction_kernel(framework: Framework, backend: Backend) -> ReduceKernel:
    """The reduction of two-dimensional floats: the backend's own `reduce_rows`, if it has one."""
    kernel = getattr(backend, "reduce_rows", None)
    if kernel is None:
        return functools.partial(reduce_rows_portable, framework)
    return functools.partial(_reduce_in_runs, framework, kernel)


def _reduce_in_runs(
    framework: Framework, kernel: ReduceKernel, op: str, rows: RowMap, *operands: Array
) -> Array:
    if op == "max" or not rows.exceeds(2 * _RUN):
        return kernel(op, rows, *operands)
    runs, gathering = rows.in_runs(_RUN)
    wide = [framework.widened(operand) for operand in operands]
    if op == "tied":
        owners = cached_array(framework, gathering, "targets", wide[2], gathering.targets)
        wide[2] = framework.take(wide[2], owners)
    sums = _reduce_in_runs(framework, kernel, "sum", gathering, kernel(op, runs, *wide))
    return framework.astype(sums, operands[0].dtype)


def max_derivative(
    framework: Framework,
    reduce_rows: Callable[..., Array],
    rows: RowMap,
    feats: Array,
    change: Array,
    backwards: bool,
) -> Array:
    """The max's derivative at constant `feats`, applied to `change`. Tied rows share evenly."""
    xp, feats = framework.xp, framework.widened(feats)
    greatest, wide = reduce_rows("max", rows, feats), framework.widened(change)
    ties = reduce_rows("tied", rows, xp.ones_like(feats), feats, greatest)
    ties = xp.maximum(ties, xp.ones_like(ties))
    if backwards:
        result = reduce_rows("tied", rows.transposed(), wide / ties, greatest, feats)
    else:
        result = reduce_rows("tied", rows, wide, feats, greatest) / ties
    return framework.astype(result, change.dtype)


def reduce_rows_portable(
    framework: Framework, op: str, rows: RowMap, feats: Array, *sides: Array
) -> Array:
    """A reduction in the framework's own operations. Targets with no sources get 0.

    `op` is "sum", "max" or "tied". The last takes an array for the sources and one for the targets
    as `sides`, and sums only the elements where the two are equal.
    """
    if rows.is_picking and not sides:
        sources = cached_array(framework, rows, "sources", feats, lambda: rows.sources)
        return framework.take(feats, sources)
    xp, channels = framework.xp, tuple(feats.shape[1:])
    is_floating, spread = framework.is_floating(feats), (1,) * len(channels)
    is_double = feats.itemsize == 8
    buckets, ranks = rows.cache.get_or_build(
        ("buckets", framework.array_name, framework.device(feats), is_double),
        lambda: _buckets(framework, rows, feats, "float64" if is_double else "float32"),
    )
    parts = []
    for bucket in buckets:
        block, shape = framework.take(feats, bucket.sources), bucket.shape
        if shape[1] == 1 and bucket.weights is None and not sides:
            parts.append(block)
            continue
        block = framework.widened(block).reshape((*shape, *channels))
        if bucket.weights is not None:
            block = block * bucket.weights.reshape((*shape, *spread))
        zero = framework.zeros((), block)
        if sides:  # Not joined to the next mask: MLX's `&` gives wrong values under `mx.vmap`.
            theirs = framework.take(sides[0], bucket.sources).reshape(block.shape)
            ours = framework.take(sides[1], bucket.targets)[:, None]
            block = xp.where(theirs == ours, block, zero)
        if op != "max" or is_floating:  # Padding repeats a real row, which no max minds.
            real = bucket.real.reshape((*shape, *spread))
            block = xp.where(real, block, zero - math.inf if op == "max" else zero)
        part = framework.reduce("max" if op == "max" else "sum", block, (1,))
        parts.append(framework.astype(part, feats.dtype) if is_floating else part)
    if ranks is None:
        return parts[0] if len(parts) == 1 else xp.concatenate(parts)
    nothing = framework.zeros((1, *channels), feats)
    # The empty slice keeps a result without sources attached to the graph.
    return framework.take(xp.concatenate([nothing, feats[:0], *parts]), ranks)


@dataclass(frozen=True, eq=False)
class _Bucket:
    """Targets with similar counts, padded to at most twice their entries."""

    shape: tuple[int, int]
    targets: Array
    sources: Array
    real: Array
    weights: Array | None


def _buckets(
    framework: Framework, rows: RowMap, like: Array, precision: str
) -> tuple[list[_Bucket], Any]:
    """The buckets, and where each target lies in their results after one row of zeros.

    No ranks are needed, and None is given, if one width holds every target.
    """
    ops, counts = rows.ops, rows.counts()
    longest = int(counts.max()) if len(rows.sources) else 0
    buckets, ranks, done, in_order = [], ops.full((rows.target_count,), 0), 0, False
    for power in range((longest - 1).bit_length() + 1 if longest else 0):
        width = min(1 << power, longest)
        members = ops.nonzero((counts <= width) & (counts > (1 << power) // 2))
        ranks[members] = ops.arange(len(members)) + done + 1
        done, in_order = done + len(members), in_order or len(members) == rows.target_count
        # Chunks bound the gathered copy, except where that copy is the result.
        step = max(1, len(members) if width == 1 else 4 * ops.chunk_rows // width)
        for start in range(0, len(members), step):
            targets, slots = members[start : start + step], ops.arange(width)[None, :]
            real = slots < counts[targets][:, None]
            entries = (rows.starts[targets][:, None] + ops.xp.where(real, slots, 0)).reshape(-1)
            weights = None
            if rows.weights is not None:
                weights = framework.from_plan(ops.astype(rows.weights[entries], precision), like)
            moved = [framework.from_plan(a, like) for a in (targets, rows.sources[entries], real)]
            buckets.append(_Bucket((len(targets), width), moved[0], moved[1], moved[2], weights))
    return buckets, None if in_order else framework.from_plan(ranks, like)
