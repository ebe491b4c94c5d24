"""Which rows fall on one site."""

from .._core.plan_ops import PlanArray, PlanOps, run_starts
from .keys import Box
from .row_maps import RowMap
from .sites import SiteSet


class Merge:
    """Which rows share a site. Sites are sorted by (batch, *axes)."""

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


def merge_if_repeated(rows: SiteSet) -> Merge | None:
    """None if the rows are distinct. Only an adapter's layers accept others."""
    rows.bounds()
    try:
        rows.index  # noqa: B018
    except ValueError:  # Duplicates; anything else is raised again by the merge.
        return Merge(rows.ops, rows.coords, rows.batch_size)
    return None
