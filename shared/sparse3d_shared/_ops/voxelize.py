"""From points to the voxels that hold them."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from .._core.checks import check_batch_size, check_choice, checked_int
from .._core.framework import NUMPY, Array, Framework
from .._core.plan_ops import PlanArray, PlanOps
from .._core.tracing import untraced
from .._geometry.keys import check_int32_range
from .._geometry.merges import Merge
from .._geometry.sites import SiteSet, check_batch_indices
from .._tensors.coordinates import Coordinates, check_coords
from .._tensors.sparse import Self, SparseBase, checked_scale
from .._tensors.storage import Scale, store_scale
from .clouds import Clouds
from .merging import MERGES, check_one_row_each, merge_feats, take_rows
from .point_grid import FAR, PointGrid


class Voxels(NamedTuple):
    feats: Array
    sites: SiteSet
    scale: Scale
    voxel_of_point: Array

    def tensor(self, kind: type[Self]) -> Self:
        x = kind._from_sites(self.feats, self.sites)
        x._scale = self.scale
        return x


@untraced
def voxelize_points(
    framework: Framework,
    points: Any,
    feats: Any,
    voxel_size: Any,
    *,
    origin: Any,
    batch: Any,
    batch_size: int | None,
    reduce: str,
    scale: Any,
    bounds: Any,
    onto: Any,
    fill: float,
) -> Voxels:
    """The public `voxelize`. Points, features and the batch may be NumPy arrays."""
    check_choice("reduce", reduce, MERGES)
    if not isinstance(fill, numbers.Real):
        raise TypeError(f"fill must be a number, got {fill!r}.")
    clouds = Clouds.checked(framework, points, batch)
    feats = clouds.joined_feats(feats)
    if feats is not None:
        check_one_row_each(framework.owner(feats), feats, len(clouds), "points")
    like = _placed_like(framework, clouds.points, feats, onto)
    ops, batch_size = framework.plan_ops(like), _batch_size(clouds, batch_size)
    targets = None if onto is None else _targets(framework, onto, clouds, batch_size)
    grid = PointGrid.checked(voxel_size, origin, _scale(scale, onto, clouds.axes), bounds)

    coords, kept = _kept_coords(ops, clouds, grid, targets)
    if targets is not None:
        batch_size = targets.batch_size
    elif kept is not None:  # A sample counts even if all its points are dropped.
        batch_size = _counted_samples(clouds, batch_size)
    merge = Merge(ops, coords, 1 if batch_size is None and clouds.batch is None else batch_size)
    merged = _merged(framework, merge, feats, kept, reduce, like)

    sites, voxel_of_point = merge.sites, merge.site_of_row
    if targets is not None:
        rows = targets.index.lookup(sites.coords)
        merged = _spread(framework, ops, merged, rows, len(targets), fill)
        sites, voxel_of_point = targets, rows[voxel_of_point]
    if grid.extent is not None and not isinstance(onto, SparseBase):
        sites = sites.variant(grid.extent, None)
        sites.bounds()
    if kept is not None:
        voxel_of_kept, voxel_of_point = voxel_of_point, ops.full((len(clouds),), -1)
        voxel_of_point[kept] = voxel_of_kept
    return Voxels(merged, sites, grid.scale, framework.from_plan(voxel_of_point, like))


def _placed_like(framework: Framework, points: Any, feats: Any, onto: Any) -> Array:
    """An array on the device of the result."""
    if onto is None:
        given = [array for array in (feats, points) if isinstance(array, framework.array_type)]
        return given[0] if given else framework.xp.zeros((0,))
    if isinstance(onto, SparseBase):
        like = onto.feats
        framework.check_array("The feats of onto", like)
    else:
        like = onto
        check_coords(framework, onto, "onto")
    if isinstance(feats, framework.array_type):
        framework.check_same_device("feats", feats, "onto", like)
    return like


def _batch_size(clouds: Clouds, declared: Any) -> int | None:
    listed = None if clouds.lengths is None else len(clouds.lengths)
    if declared is None:
        return listed
    batch_size = checked_int("batch_size", declared, listed or 0)
    check_batch_size(batch_size)
    return batch_size


def _counted_samples(clouds: Clouds, batch_size: int | None) -> int | None:
    if clouds.batch is None:
        return batch_size
    low, high = int(clouds.batch.min()), int(clouds.batch.max())
    check_batch_indices(low, high, batch_size)
    return high + 1 if batch_size is None else batch_size


def _targets(framework: Framework, onto: Any, clouds: Clouds, batch_size: int | None) -> SiteSet:
    if isinstance(onto, SparseBase):
        sites = onto._sites
    else:
        least = (len(clouds) and _counted_samples(clouds, batch_size)) or 1
        sites = Coordinates(framework, onto, batch_size, None, least).sites()
    clouds.check_fit("onto", sites.axes, sites.batch_size)
    if batch_size not in (None, sites.batch_size):
        raise ValueError(
            f"batch_size is {batch_size}, but onto has {sites.batch_size} samples. Leave it out."
        )
    return sites


def _scale(scale: Any, onto: Any, axes: int) -> Scale:
    factors = checked_scale(1 if scale is None else scale, axes)
    if not isinstance(onto, SparseBase):
        return factors
    if scale is not None and factors != onto._scale:
        raise ValueError(
            f"scale is {scale!r}, but onto has scale ({', '.join(store_scale(onto._scale))}). "
            "Leave it out."
        )
    return onto._scale


def _kept_coords(
    ops: PlanOps, clouds: Clouds, grid: PointGrid, targets: SiteSet | None
) -> tuple[PlanArray, PlanArray | None]:
    """The int32 sites of the points that have a voxel, and those points' rows unless all do."""
    points, samples = clouds.values(ops), clouds.samples(ops)
    cells = grid.cells(ops, points)
    inside = None if grid.end is None else grid.holds(ops, points, clouds.is_float32)
    if targets is not None:
        grid.warn_if_origin_is_missed(targets, points, stacklevel=6)
        queries = _coords(ops, samples, ops.xp.clip(cells, -FAR, FAR), "int64")
        found = targets.index.lookup(queries) >= 0
        inside = found if inside is None else inside & found
    kept = None if inside is None or bool(inside.all()) else ops.nonzero(inside)
    if kept is not None:
        samples, cells = samples[kept], ops.take(cells, kept)
    if len(cells):
        remedy = "Pass an origin near the points, or a larger voxel_size."
        check_int32_range("Voxel coordinates", *ops.column_bounds(cells), remedy)
    return _coords(ops, samples, cells, "int32"), kept


def _coords(ops: PlanOps, samples: PlanArray, cells: PlanArray, dtype: str) -> PlanArray:
    coords = ops.full((len(cells), 1 + cells.shape[1]), 0, dtype)
    coords[:, 0], coords[:, 1:] = samples, ops.astype(cells, dtype)
    return coords


def _merged(
    framework: Framework, merge: Merge, feats: Any, kept: PlanArray | None, reduce: str, like: Array
) -> Array:
    if feats is None:
        return framework.from_plan(np.ones((len(merge.sites), 1), np.float32), like)
    is_converted = framework.owner(feats) is not framework
    if is_converted:
        feats = framework.from_plan(feats.astype(_converted_dtype(feats, reduce)), like)
    if kept is not None:
        feats = take_rows(framework, feats, kept)
    merged, xp = merge_feats(framework, merge, feats, reduce), framework.xp
    if not (is_converted and reduce in ("sum", "max") and merged.dtype == xp.int64):
        return merged
    rounded = framework.astype(merged, xp.float32)
    return rounded if bool((framework.astype(rounded, xp.int64) == merged).all()) else merged


def _converted_dtype(feats: np.ndarray, reduce: str) -> type:
    """What NumPy features are merged in."""
    if not NUMPY.is_integer(feats):
        return np.float32
    if feats.max(initial=0) < 2**63:
        return np.int64
    return np.float32 if reduce in ("mean", "sum") else np.uint64


def _spread(
    framework: Framework, ops: PlanOps, feats: Array, rows: PlanArray, count: int, fill: float
) -> Array:
    """`count` rows of `fill`, with `feats` at the distinct `rows`."""
    xp = framework.xp
    if framework.is_floating(feats):
        filler = np.array([fill], np.float64 if feats.itemsize == 8 else np.float32)
    else:
        filler = _whole_filler(fill, str(feats.dtype).rpartition(".")[2])
    filler = framework.astype(framework.from_plan(filler, feats), feats.dtype)
    ranks = ops.full((count,), 0)
    ranks[rows] = ops.arange(len(rows)) + 1
    table = xp.concatenate([xp.broadcast_to(filler, (1, *feats.shape[1:])), feats])
    return take_rows(framework, table, ranks)


def _whole_filler(fill: float, dtype: str) -> np.ndarray:
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (low <= fill <= high and fill == int(fill)):
        raise ValueError(
            f"fill must be a value that {dtype} features can hold, got {fill!r}. Cast feats."
        )
    return np.array([int(fill)], dtype)
