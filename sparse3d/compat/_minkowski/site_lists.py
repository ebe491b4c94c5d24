"""What a coordinate manager holds: lists of sites, and lists of a field's points."""

import functools
import itertools
import math
import operator
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.checks import MAX_AXES, Sizes, check_row_count
from sparse3d_shared._core.plan_ops import HOST, PlanArray, PlanOps
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import check_int32_range
from sparse3d_shared._geometry.merges import Merge, merge_if_repeated
from sparse3d_shared._geometry.site_rules import Spreading
from sparse3d_shared._geometry.sites import SiteSet

from ..._arrays.framework import TORCH
from .kernels import Window, geometry_of, tap_order

Numbering = tuple[PlanArray, PlanArray]  # Each site's first row, and each row's site.


class Place:
    """Where a list's tensors live, and where its geometry is planned."""

    def __init__(self, device: torch.device, axes: int) -> None:
        self._like = torch.empty(0, device=device)
        self.device = self._like.device
        # The planning kernels of a GPU stop at four axes.
        self.ops: PlanOps = TORCH.plan_ops(self._like) if axes <= MAX_AXES else HOST

    def plan(self, tensor: torch.Tensor) -> PlanArray:
        return self.ops.adopt(TORCH.to_plan(tensor))

    def tensor(self, array: PlanArray) -> torch.Tensor:
        """May share the array's memory."""
        return TORCH.from_plan(array, self._like)

    def cells(self, coordinates: torch.Tensor) -> PlanArray:
        """Any coordinates, floored to int32."""
        values = self.plan(TORCH.widened(coordinates))
        if coordinates.dtype != torch.int32 and coordinates.numel():
            if coordinates.is_floating_point():
                values = self.ops.xp.floor(values)
            lows, highs = self.ops.column_bounds(values)
            if not all(map(math.isfinite, lows + highs)):
                raise ValueError("coordinates must be finite, but hold a NaN or an infinity.")
            check_int32_range("coordinates", lows, highs, "Use larger voxels.")
        return self.ops.astype(values, "int32")

    def row(self, batch: int, sizes: Sizes) -> PlanArray:
        """An int32 value for each column of coordinates."""
        return self.ops.adopt(np.array([batch, *sizes], np.int32))


def flipped(ops: PlanOps, coords: PlanArray) -> PlanArray:
    """A copy with the axes after the batch column reversed."""
    columns = [0, *range(coords.shape[1] - 1, 0, -1)]
    return ops.xp.stack([coords[:, column] for column in columns], 1)


def with_whole_batches(points: torch.Tensor) -> torch.Tensor:
    """The batch column rounded, not floored: models scale it along with the axes."""
    return torch.cat([(points[:, :1] + 0.5).floor().to(points.dtype), points[:, 1:]], 1)


def first_appearances(merge: Merge) -> Numbering:
    """The merge with its sites in order of first appearance."""
    ops, rows = merge.rows.ops, merge.rows
    firsts = ops.astype(rows.sources[rows.starts[:-1]], "int64")
    is_first = ops.full((rows.source_count,), 0, "bool")
    is_first[firsts] = True
    return ops.nonzero(is_first), (ops.xp.cumsum(is_first, 0) - 1)[firsts][merge.site_of_row]


def floored(place: Place, cells: PlanArray, stride: Sizes) -> PlanArray:
    """The corner of the cell of this size that holds each. A cell of size 0 is the whole axis."""
    if set(stride) == {1}:
        return cells
    return cells // place.row(1, tuple(max(each, 1) for each in stride)) * place.row(1, stride)


class SiteList:
    """Sites in MinkowskiEngine's row order, at a tensor stride. Its methods take finest-grid units.

    `sites` has the axes reversed. That makes our order of taps MinkowskiEngine's, first axis
    fastest, so no kernel is ever rearranged. It counts in `unit`s: the tensor stride, or else ones
    if some coordinate is no multiple of it.
    """

    def __init__(self, place: Place, sites: SiteSet, stride: Sizes, unit: Sizes) -> None:
        self.place, self.ops, self.sites = place, place.ops, sites
        self.stride, self.unit = stride, unit

    @classmethod
    def of(cls, place: Place, coords: PlanArray, stride: Sizes) -> "SiteList":
        """From int32 coordinates, which it copies. They are checked when first searched."""
        unit = (1,) * len(stride)
        if stride != unit and min(stride) > 0:
            coarse = coords // place.row(1, stride)
            if place.ops.equal(coarse * place.row(1, stride), coords):
                coords, unit = coarse, stride
        return cls(place, SiteSet(place.ops, flipped(place.ops, coords)), stride, unit)

    @classmethod
    def merging(
        cls, place: Place, coords: PlanArray, stride: Sizes
    ) -> tuple["SiteList", Numbering | None]:
        """The distinct rows in order of first appearance, and their numbering if any repeats."""
        rows = cls.of(place, coords, stride)
        merge = merge_if_repeated(rows.sites)
        if merge is None:
            return rows, None
        numbering = first_appearances(merge)
        return rows.selected(numbering[0]), numbering

    def __len__(self) -> int:
        return len(self.sites)

    def __reduce__(self) -> Any:
        return restore_site_list, (self.coordinates(), self.stride)

    def cells(self) -> PlanArray:
        """A copy of the coordinates."""
        coords = flipped(self.ops, self.sites.coords)
        return coords if max(self.unit) == 1 else coords * self.place.row(1, self.unit)

    def coordinates(self) -> torch.Tensor:
        return self.place.tensor(self.cells())

    def rows_at(self, cells: PlanArray) -> PlanArray:
        """The row at each of these coordinates, or -1."""
        unit = self.place.row(1, self.unit)
        coarse = cells // unit
        rows = self.sites.index.lookup(flipped(self.ops, coarse))
        return self.ops.xp.where((coarse * unit == cells).all(1), rows, -1)

    def selected(self, rows: PlanArray) -> "SiteList":
        sites = SiteSet(self.ops, self.ops.take(self.sites.coords, rows))
        return SiteList(self.place, sites, self.stride, self.unit)

    def aligned_rows(self, stride: Sizes) -> PlanArray:
        """The rows whose coordinates are multiples of `stride`."""
        cells = self.cells()
        return self.ops.nonzero((floored(self.place, cells, stride) == cells).all(1))

    @functools.cached_property
    def in_finest_units(self) -> "SiteList":
        sites = SiteSet(self.ops, flipped(self.ops, self.cells()))
        return SiteList(self.place, sites, self.stride, (1,) * len(self.unit))

    def coarsened(self, stride: Sizes) -> "SiteList":
        """The cells of this larger tensor stride that hold a site, in order of first appearance.

        The GPU keeps one row of each cell, in place. Codecs rely on Morton order surviving that.
        """
        if 0 in stride:
            raise _no_stride("A strided layer")
        ratios = tuple(map(operator.floordiv, stride, self.unit))[::-1]
        cells = self.sites.coords // self.place.row(1, ratios)
        firsts, _ = first_appearances(Merge(self.ops, cells))
        return SiteList(self.place, SiteSet(self.ops, self.ops.take(cells, firsts)), stride, stride)

    def spread(self, window: Window, step: Sizes) -> "SiteList":
        """Every site plus every offset of the window, at the tensor stride `step` of its taps."""
        if 0 in step:
            raise _no_stride("A layer that generates sites")
        window.check_taps()
        unit = step if self.unit == self.stride else self.unit
        geometry = geometry_of(window, step, unit, self.unit)
        if geometry.is_disjoint and len(self):
            sites = SiteSet(self.ops, self._windows(geometry, tap_order(window)))
        else:
            sites = self.sites.child(Spreading(geometry))
        return SiteList(self.place, sites, step, unit)

    def _windows(self, geometry: KernelGeometry, order: Sizes | None) -> PlanArray:
        """Site by site and tap by tap, which is the GPU's order where no two windows meet."""
        offsets = np.array(geometry.positions()) * geometry.dilation - geometry.padding
        if order is not None:
            offsets = offsets[np.argsort(order)]
        lows, highs = (np.array(each[1:]) * geometry.stride for each in self.sites.bounds())
        reach = (lows + offsets.min(0)).tolist(), (highs + offsets.max(0)).tolist()
        check_int32_range("Output coordinates", *reach, "Move the input nearer the origin.")
        check_row_count("The layer's output", len(self) * len(offsets))
        shifts = self.ops.adopt(np.pad(offsets, ((0, 0), (1, 0))).astype(np.int32))
        centres = self.sites.coords * self.place.row(1, geometry.stride)
        return (centres[:, None] + shifts).reshape(-1, shifts.shape[1])


def restore_site_list(coordinates: torch.Tensor, stride: Sizes) -> SiteList:
    place = Place(coordinates.device, len(stride))
    return SiteList.of(place, place.cells(coordinates), stride)


class PointList:
    """A field's points. `sites` lists the finest cell of each, so its rows may repeat."""

    def __init__(self, coordinates: torch.Tensor, stride: Sizes) -> None:
        self.place, self.stride = Place(coordinates.device, len(stride)), stride
        self.ops = self.place.ops
        self._points = coordinates.detach().to(torch.float32, copy=True)
        self.sites = SiteSet(self.ops, self.place.cells(with_whole_batches(self._points)))

    def __len__(self) -> int:
        return len(self._points)

    def __reduce__(self) -> Any:
        return restore_point_list, (self._points, self.stride)

    def cells(self) -> PlanArray:
        return self.sites.coords

    def coordinates(self) -> torch.Tensor:
        return self._points.clone()

    def corners(self) -> PlanArray:
        """The 2^D cells around each point, point by point with the last axis fastest."""
        offsets = [(0, *each) for each in itertools.product((0, 1), repeat=len(self.stride))]
        corners = self.cells()[:, None] + self.ops.adopt(np.array(offsets, np.int32))
        return corners.reshape(-1, 1 + len(self.stride))


def restore_point_list(coordinates: torch.Tensor, stride: Sizes) -> PointList:
    return PointList(coordinates, stride)


def _no_stride(purpose: str) -> ValueError:
    return ValueError(
        f"{purpose} needs a positive tensor stride, but global pooling, or a convolution onto a "
        "tensor of coordinates, left it 0. Build a SparseTensor with the tensor_stride you mean."
    )
