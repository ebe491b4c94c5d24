"""Merging rows that fall on one site."""

from typing import Any

from .._backends.row_reduce import per_row, reduce_rows_portable, summable
from .._core.checks import check_choice
from .._core.framework import Array, Framework
from .._core.tracing import untraced
from .._geometry.merges import Merge
from .._tensors.coordinates import check_coords, int32_coords

MERGES = ("mean", "sum", "max")


def merge_feats(framework: Framework, merge: Merge, feats: Array, reduce: str) -> Array:
    """One row per site. Differentiable, and repeatable since each row is read once."""
    if reduce == "sum":
        feats = summable(framework, feats)
    elif reduce == "max" and str(feats.dtype) in ("torch.uint16", "torch.uint32"):
        # LAS intensities and colours are uint16, of which PyTorch has no maximum.
        wide = merge_feats(framework, merge, framework.astype(feats, framework.xp.int64), reduce)
        return framework.astype(wide, feats.dtype)
    if reduce != "mean":
        return reduce_rows_portable(framework, reduce, merge.rows, feats)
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
