"""Merging rows that fall on one site."""

from typing import Any

from .._backends.row_reduce import per_row, reduce_rows_portable, summable
from .._core.checks import check_choice
from .._core.framework import Array, Framework
from .._core.plan_ops import PlanArray, PlanOps, run_starts
from .._core.tracing import untraced
from .._geometry.keys import Box
from .._geometry.row_maps import RowMap
from .._geometry.sites import SiteSet
from .._tensors.coordinates import check_coords, int32_coords

MERGES = ("mean", "sum", "max")


class Merge:
    """Which rows share a site. Sites are sorted by (batch, x, y, z)."""

    def __init__(self, ops: PlanOps, coords: PlanArray, batch_size: int | None = None) -> None:
        rows = SiteSet(ops, coords, batch_size)
        lows, highs = rows.bounds()
        box = Box.spanning(rows.batch_size, lows[1:], highs[1:])
        keys, order = ops.sort(box.keys(ops, coords), box.volume)
        is_start = run_starts(ops, keys)
        starts = ops.nonzero(is_start)
        self.sites = SiteSet(ops, coords[order[starts]], rows.batch_size)
        self.site_of_row = ops.full((len(keys),), 0)
        self.site_of_row[order] = ops.xp.cumsum(is_start, 0) - 1
        bounds = ops.xp.concatenate([starts, ops.full((1,), len(keys))])
        self.rows = RowMap(ops, bounds, order, len(keys))

    def apply(self, framework: Framework, feats: Array, reduce: str) -> Array:
        """One row per site. Differentiable, and repeatable since each row is read once."""
        if reduce == "sum":
            feats = summable(framework, feats)
        elif reduce == "max" and str(feats.dtype) in ("torch.uint16", "torch.uint32"):
            # LAS intensities and colours are uint16, of which PyTorch has no maximum.
            wide = self.apply(framework, framework.astype(feats, framework.xp.int64), reduce)
            return framework.astype(wide, feats.dtype)
        if reduce != "mean":
            return reduce_rows_portable(framework, reduce, self.rows, feats)
        dtype = feats.dtype if framework.is_floating(feats) else framework.xp.float32
        # Features are often map coordinates, which leave float32 no digit to spare for a sum.
        sums = reduce_rows_portable(framework, "sum", self.rows, framework.widest(feats))
        return framework.astype(sums / per_row(framework, self.rows.counts(), sums), dtype)


@untraced
def merge_rows(
    framework: Framework, feats: Array, coords: Array, reduce: str
) -> tuple[Array, Array]:
    check_choice("reduce", reduce, MERGES)
    check_coords(framework, coords)
    check_one_row_each(framework, feats, coords.shape[0], "coords")
    framework.check_same_device("feats", feats, "coords", coords)
    merge = Merge(framework.plan_ops(coords), framework.to_plan(int32_coords(framework, coords)))
    return merge.apply(framework, feats, reduce), framework.from_plan(merge.sites.coords, coords)


def check_one_row_each(framework: Framework, feats: Any, rows: int, other: str) -> None:
    framework.check_array("feats", feats)
    if feats.ndim == 0 or feats.shape[0] != rows:
        raise ValueError(
            f"feats must have a row for each of the {rows} rows of {other}, "
            f"got shape {tuple(feats.shape)}."
        )
