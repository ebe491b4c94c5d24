"""Pooling over windows and over whole samples, for both frameworks."""

from collections.abc import Callable, Hashable

import numpy as np

from .._backends.choice import Backend
from .._backends.row_reduce import ReduceRows, per_row, summable
from .._core.checks import Triple
from .._core.framework import Array
from .._core.plan_ops import HOST, PlanOps
from .._core.tracing import untraced
from .._geometry.row_maps import RowMap, offsets
from .._geometry.samples import Samples
from .._tensors.sparse import Self
from .._tensors.varlen import VarLenBase
from .convolution import Convolution, plan_convolution

# A sample is summed in runs of this many rows, then over those sums, which keeps the error small.
_RUN = 256


@untraced
def pool_windows(
    x: Self,
    reduce_rows: ReduceRows,
    op: str,
    conv: Convolution,
    kernel: Triple,
    backend_for: Callable[[Array], Backend],
    indice_key: Hashable,
) -> Self:
    """The "max" or "mean" of each window that `conv` would read."""
    if op == "mean":
        x._framework.check_floating("A mean", x.feats)
    plan = plan_convolution(x, conv, kernel, backend_for(x.feats).search, indice_key)
    rows = RowMap.of_table(plan.neighbours.table)
    if op == "max":
        return plan.output(x, reduce_rows("max", rows, x.feats))
    return plan.output(x, reduce_rows("sum", rows.averaged(), x.feats))


@untraced
def pool_samples(x: VarLenBase, reduce_rows: ReduceRows, op: str) -> Array:
    """The (B, *C) "max", "mean" or "sum" of each sample's rows; 0 for an empty sample."""
    framework, feats, samples = x._framework, x.feats, x._samples
    ops = framework.plan_ops(feats)
    if op == "mean":
        framework.check_floating("A mean", feats)
    run = max(samples.lengths, default=0) if op == "max" else _RUN
    stages = samples.cache.get_or_build(("pooling", ops, run), lambda: _stages(ops, samples, run))
    if op == "max":
        return reduce_rows("max", stages[0], feats)
    sums = framework.widened(summable(framework, feats))
    for stage in stages:
        sums = reduce_rows("sum", stage, sums)
    if op == "mean":
        sums = sums / per_row(framework, np.maximum(np.array(samples.lengths, np.int64), 1), sums)
    return framework.astype(sums, feats.dtype) if framework.is_floating(feats) else sums


def _stages(ops: PlanOps, samples: Samples, run: int) -> list[RowMap]:
    """Maps that reduce at most `run` rows each, and in turn leave one row for each sample."""
    lengths, stages = np.array(samples.lengths, np.int64), []
    sources = ops.arange(samples.offsets[-1]) if samples.order is None else samples.order
    while True:
        starts, is_last = offsets(HOST, lengths), lengths.max(initial=0) <= run
        if not is_last:
            lengths = -(-lengths // run)
            shifts = np.repeat(starts[:-1] - offsets(HOST, lengths)[:-1] * run, lengths)
            starts = np.append(np.arange(len(shifts)) * run + shifts, starts[-1])
        stages.append(RowMap(ops, ops.adopt(starts), ops.adopt(sources), len(sources)))
        if is_last:
            return stages
        sources = ops.arange(len(starts) - 1)
