"""TRELLIS.2's resampling: between voxels and the blocks of them that make one coarser voxel."""

import math
from typing import Any

import numpy as np

from .._backends.row_reduce import ReduceRows
from .._core.cache import Cache
from .._core.checks import INT32_MAX, MAX_TAPS, Sizes, check_row_count, checked_sizes
from .._core.framework import cached_array
from .._core.listening import report_kernel
from .._core.plan_ops import PlanArray, PlanOps
from .._core.tracing import untraced
from .._geometry.kernel_geometry import KernelGeometry
from .._geometry.keys import check_int32_range
from .._geometry.row_maps import RowMap
from .._geometry.site_rules import Downsampling, Flooring, SpaceToChannel
from .._geometry.sites import SiteSet
from .._tensors.sparse import Self, SparseBase
from .convolution import scale_after, scale_before
from .sets import row_mask

DOWNSAMPLING_MODES = ("mean", "max")


def checked_factor(factor: Any, axes: int) -> Sizes:
    sizes = checked_sizes("factor", factor, axes)
    if math.prod(sizes) > MAX_TAPS:
        raise ValueError(
            f"factor {factor!r} puts {math.prod(sizes)} voxels in a block; the limit is "
            f"{MAX_TAPS}. Resample in several steps."
        )
    return sizes


@untraced
def downsample(x: Self, reduce_rows: ReduceRows, factor: Any, mode: str) -> Self:
    if mode == "mean":
        x._framework.check_floating("A mean", x.feats)
    coarse, blocks = _coarsened(x, Downsampling(_block_geometry(x, factor)))
    children = blocks.parents().transposed()
    if mode == "max":
        return coarse._with_feats(reduce_rows("max", children, x.feats))
    return coarse._with_feats(reduce_rows("sum", children.averaged(), x.feats))


@untraced
def spatial_to_channel(x: Self, reduce_rows: ReduceRows, factor: Any) -> Self:
    channels = _channels(x)
    coarse, blocks = _coarsened(x, SpaceToChannel(_block_geometry(x, factor)))
    feats = reduce_rows("sum", blocks.slots().transposed(), x.feats)
    return coarse._with_feats(feats.reshape((blocks.count, blocks.size * channels)))


@untraced
def upsample(x: Self, reduce_rows: ReduceRows, factor: Any, subdivision: Any) -> Self:
    fine, blocks = _refined(x, Downsampling(_block_geometry(x, factor)), subdivision)
    return fine._with_feats(reduce_rows("sum", blocks.parents(), x.feats))


@untraced
def channel_to_spatial(x: Self, reduce_rows: ReduceRows, factor: Any, subdivision: Any) -> Self:
    geometry, channels = _block_geometry(x, factor), _channels(x)
    if channels % geometry.taps:
        raise ValueError(
            f"The channels must be a multiple of the {geometry.taps} voxels in a block, "
            f"got {channels}. Change the width with a linear layer first."
        )
    fine, blocks = _refined(x, SpaceToChannel(geometry), subdivision)
    feats = x.feats.reshape((blocks.count * blocks.size, channels // blocks.size))
    return fine._with_feats(reduce_rows("sum", blocks.slots(), feats))


class _Blocks:
    """Each fine row's coarse row and slot, as `row * size + slot`. Slots run x fastest."""

    def __init__(self, ops: PlanOps, places: PlanArray, count: int, size: int) -> None:
        self.ops, self.places, self.count, self.size = ops, places, count, size
        self.cache = Cache()

    @classmethod
    def between(cls, fine: SiteSet, coarse: SiteSet, geometry: KernelGeometry) -> "_Blocks":
        def build() -> _Blocks:
            cells, slots, pitch = fine.ops.astype(fine.coords, "int64"), 0, 1
            for column, size in enumerate(geometry.stride, start=1):
                parents = cells[:, column] // size
                slots = slots + (cells[:, column] - parents * size) * pitch
                cells[:, column], pitch = parents, pitch * size
            return cls(fine.ops, coarse.index.lookup(cells) * pitch + slots, len(coarse), pitch)

        return fine.cache.get_or_build(("blocks", geometry), build)

    def parents(self) -> RowMap:
        return self.cache.get_or_build(
            "parents", lambda: RowMap.picking(self.ops, self.places // self.size, self.count)
        )

    def slots(self) -> RowMap:
        check_row_count("The array of all slots", self.count * self.size)
        return self.cache.get_or_build(
            "slots", lambda: RowMap.picking(self.ops, self.places, self.count * self.size)
        )

    def occupancy(self) -> PlanArray:
        occupied = self.ops.full((self.count * self.size,), 0, "bool")
        occupied[self.places] = True
        return occupied.reshape((self.count, self.size))

    def fine_coords(self, coarse: SiteSet, factor: Sizes) -> PlanArray:
        ops, parents = self.ops, self.places // self.size
        offsets = np.array([(0, *cell[::-1]) for cell in np.ndindex(*factor[::-1])], np.int32)
        lows, highs = coarse.bounds()
        # int32 is several times faster, and exact unless a block may reach past its range.
        is_far = (max(-min(lows), *highs) + 1) * max(factor) > INT32_MAX
        corners = ops.astype(coarse.coords, "int64" if is_far else "int32")
        corners = corners * ops.adopt(np.array([1, *factor], np.int32))
        coords = ops.take(corners, parents)
        coords += ops.take(ops.adopt(offsets), self.places - parents * self.size)
        if is_far and len(coords):
            remedy = "Move the input nearer the origin."
            check_int32_range("Output coordinates", *ops.column_bounds(coords), remedy)
        return ops.astype(coords, "int32")


def _block_geometry(x: SparseBase, factor: Any) -> KernelGeometry:
    sizes = checked_factor(factor, x._coordinates.axes)
    return KernelGeometry.strided(sizes, sizes, 0)


def _channels(x: SparseBase) -> int:
    if x.feats.ndim != 2:
        raise ValueError(f"feats must have shape (N, C), got {tuple(x.feats.shape)}. Reshape x.")
    return x.feats.shape[1]


def _coarsened(x: Self, rule: Flooring) -> tuple[Self, _Blocks]:
    """A tensor on the coarse sites that still lacks its features, and the blocks."""
    sites = x._sites
    child = sites.child(rule)
    report_kernel(x, child, rule)
    blocks, scale = _Blocks.between(sites, child, rule.geometry), scale_after(x, rule)
    framework, earlier = x._framework, child.user_entries.get(scale, {}).get("subdivision")
    if isinstance(earlier, framework.array_type) and (
        framework.device(earlier) != framework.device(x.feats)
    ):  # A live tensor on another device, such as meta, has these sites and must keep its mask.
        child = child.variant(child.extent, child.link)
        child.user_entries = {}
    coarse = x._on(None, child, scale)
    occupancy = cached_array(framework, blocks, "occupancy", x.feats, blocks.occupancy)
    # A copy, since its user may edit it, or train with one first made in inference mode.
    coarse.register_spatial_cache("subdivision", framework.xp.logical_or(occupancy, occupancy))
    return coarse, blocks


def _refined(x: Self, rule: Flooring, subdivision: Any) -> tuple[Self, _Blocks]:
    """A tensor on the fine sites that still lacks its features, and the blocks."""
    sites, geometry, scale = x._sites, rule.geometry, scale_before(x, rule)
    link = sites.link
    can_undo = link and isinstance(link.rule, Flooring) and link.rule.geometry == geometry
    if link and can_undo and (link.rule == rule or subdivision is None):
        report_kernel(x, link.parent, rule, undoes=True)
        return x._on(None, link.parent, scale), _Blocks.between(link.parent, sites, geometry)
    if subdivision is None:
        raise ValueError(
            f"subdivision is needed, since x does not come from downsampling by {geometry.stride}. "
            f"Pass a bool ({len(sites)}, {geometry.taps}) mask of the children to make."
        )
    places = sites.ops.nonzero(row_mask(x, "subdivision", subdivision, geometry.taps).reshape(-1))
    check_row_count("The layer's output", len(places))
    # A residual block subdivides two tensors alike, so the latest plan is kept.
    key = ("latest subdivision", geometry)
    plan = sites.cache.get(key)
    if plan is None or not sites.ops.equal(plan[0].places, places):
        sites.index  # noqa: B018  Refuses duplicates.
        blocks = _Blocks(sites.ops, places, len(sites), geometry.taps)
        plan = sites.cache[key] = blocks, blocks.fine_coords(sites, geometry.stride)
    extent = None
    if sites.extent is not None:
        extent = tuple(n * s for n, s in zip(sites.extent, geometry.stride, strict=True))
    fine = SiteSet(sites.ops, plan[1], sites.batch_size, extent)
    report_kernel(x, fine, rule, undoes=True)
    return x._on(None, fine, scale), plan[0]
