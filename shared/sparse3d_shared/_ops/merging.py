"""Merging rows that fall on one site."""

import math
import operator
from typing import Any

from .._backends.row_reduce import per_row, reduce_rows_portable, summable
from .._core.checks import check_choice, check_row_count
from .._core.framework import Array, Framework
from .._core.plan_ops import PlanArray, PlanOps, run_starts
from .._core.tracing import untraced
from .._geometry.merges import Merge
from .._tensors.coordinates import check_coords, int32_coords

MERGES = ("mean", "sum", "max", "min", "first", "mode")

# PyTorch has few operations on these, though LAS intensities and colours are uint16.
_LIMITED_DTYPES = ("torch.uint16", "torch.uint32", "torch.uint64")


def merge_feats(framework: Framework, merge: Merge, feats: Array, reduce: str) -> Array:
    """One row per site. Differentiable, and repeatable since each row is read once."""
    if reduce == "mean":
        return _mean(framework, merge, feats)
    if reduce == "sum":
        return reduce_rows_portable(framework, "sum", merge.rows, summable(framework, feats))
    if reduce == "first":
        return take_rows(framework, feats, merge.rows.sources[merge.rows.starts[:-1]])
    if str(feats.dtype) in _LIMITED_DTYPES:
        # Flipping the top bit keeps the order.
        signed = framework.astype(feats, framework.xp.int64) ^ -(2**63)
        merged = merge_feats(framework, merge, signed, reduce)
        return framework.astype(merged ^ -(2**63), feats.dtype)
    if reduce == "mode":
        return _mode(framework, merge, feats)
    if reduce == "max":
        return reduce_rows_portable(framework, "max", merge.rows, feats)
    # Negation would overflow the least integer, and wrap unsigned ones.
    flip = operator.neg if framework.is_floating(feats) else operator.invert
    return flip(reduce_rows_portable(framework, "max", merge.rows, flip(feats)))


def take_rows(framework: Framework, feats: Array, rows: PlanArray) -> Array:
    """`feats[rows]`, in any dtype."""
    if str(feats.dtype) in _LIMITED_DTYPES:
        signed = framework.astype(feats, framework.xp.int64)
        return framework.astype(take_rows(framework, signed, rows), feats.dtype)
    return framework.take(feats, framework.from_plan(rows, feats))


def _mode(framework: Framework, merge: Merge, feats: Array) -> Array:
    """Each channel's commonest value at each site, read from the first row that has it."""
    ops, channels = merge.sites.ops, math.prod(feats.shape[1:])
    check_row_count('The flat array of feats for reduce="mode"', feats.shape[0] * channels)
    flat = feats.reshape((feats.shape[0] * channels,))
    ranks, rank_count = _ranks(ops, ops.adopt(framework.to_plan(framework.widened(flat))))
    # Each channel of each site holds a poll, and each element of `flat` is a vote in one.
    polls = (merge.site_of_row[:, None] * channels + ops.arange(channels)).reshape(-1)
    poll_count = len(merge.sites) * channels
    keys, votes = ops.sort(polls * rank_count + ranks, poll_count * rank_count)
    starts = ops.nonzero(run_starts(ops, keys))
    tallies = ops.xp.concatenate([starts[1:], ops.full((1,), len(keys))]) - starts
    # Candidates are in order of value, which a stable sort by tally keeps among ties.
    span, candidates = feats.shape[0] + 1, votes[starts]
    keys, order = ops.sort(polls[candidates] * span + (span - 1 - tallies), poll_count * span)
    winners = candidates[order[run_starts(ops, keys // span)]]
    return take_rows(framework, flat, winners).reshape((len(merge.sites), *feats.shape[1:]))


def _ranks(ops: PlanOps, values: PlanArray) -> tuple[PlanArray, int]:
    """Each value's place among the distinct ones, with NaN last, and a bound on those places."""
    is_number = values == values
    distinct, places = ops.xp.unique(values[is_number], return_inverse=True)
    ranks = ops.full((len(values),), len(distinct))
    ranks[is_number] = places
    return ranks, len(distinct) + 1


def _mean(framework: Framework, merge: Merge, feats: Array) -> Array:
    dtype = feats.dtype if framework.is_floating(feats) else framework.xp.float32
    values, xp = framework.widest(feats), framework.xp

    def mean_of(terms: Array) -> Array:
        sums = reduce_rows_portable(framework, "sum", merge.rows, terms)
        return sums / per_row(framework, merge.rows.counts(), sums)

    if values.dtype == xp.float64:
        return framework.astype(mean_of(values), dtype)
    # Features are often map coordinates, which leave float32 no digit to spare for a sum.
    rough = mean_of(framework.detached(values))
    rough = xp.where(xp.isfinite(rough), rough, 0)
    rest = values - framework.take(rough, framework.from_plan(merge.site_of_row, values))
    return framework.astype(rough + mean_of(rest), dtype)


@untraced
def merge_rows(
    framework: Framework, feats: Array, coords: Array, reduce: str
) -> tuple[Array, Array]:
    check_choice("reduce", reduce, MERGES)
    check_coords(framework, coords)
    check_one_row_each(framework, feats, coords.shape[0], "coords")
    framework.check_same_device("feats", feats, "coords", coords)
    merge = Merge(framework.plan_ops(coords), framework.to_plan(int32_coords(framework, coords)))
    return merge_feats(framework, merge, feats, reduce), framework.from_plan(
        merge.sites.coords, coords
    )


def check_one_row_each(framework: Framework, feats: Any, rows: int, other: str) -> None:
    framework.check_array("feats", feats)
    if feats.ndim == 0 or feats.shape[0] != rows:
        raise ValueError(
            f"feats must have a row for each of the {rows} rows of {other}, "
            f"got shape {tuple(feats.shape)}."
        )
