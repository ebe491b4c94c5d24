"""Pooling over windows and over whole samples, for both frameworks."""

from collections.abc import Callable, Hashable

import numpy as np

from .._backends.choice import Backend
from .._backends.row_reduce import ReduceRows, per_row, summable
from .._core.checks import Sizes
from .._core.framework import Array
from .._core.listening import report_unbounded
from .._core.plan_ops import PlanOps
from .._core.tracing import untraced
from .._geometry.row_maps import RowMap
from .._geometry.samples import Samples
from .._tensors.sparse import Self
from .._tensors.varlen import VarLenBase
from .convolution import Convolution, plan_convolution


@untraced
def pool_windows(
    x: Self,
    reduce_rows: ReduceRows,
    op: str,
    conv: Convolution,
    kernel: Sizes,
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
    report_unbounded("pools a whole sample")
    framework, feats, samples = x._framework, x.feats, x._samples
    ops = framework.plan_ops(feats)
    if op == "mean":
        framework.check_floating("A mean", feats)
    rows = rows_of_samples(ops, samples)
    if op == "max":
        return reduce_rows("max", rows, feats)
    sums = reduce_rows("sum", rows, framework.widened(summable(framework, feats)))
    if op == "mean":
        sums = sums / per_row(framework, ops.xp.clip(rows.counts(), 1, None), sums)
    return framework.astype(sums, feats.dtype) if framework.is_floating(feats) else sums


def rows_of_samples(ops: PlanOps, samples: Samples) -> RowMap:
    def build() -> RowMap:
        sources = ops.arange(samples.offsets[-1]) if samples.order is None else samples.order
        starts = ops.adopt(np.array(samples.offsets, np.int64))
        return RowMap(ops, starts, ops.adopt(sources), len(sources))

    return samples.cache.get_or_build(("pooling", ops), build)
