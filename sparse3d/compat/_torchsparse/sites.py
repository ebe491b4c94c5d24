"""The site sets behind `coords`, and the maps between them.

Models assign coordinates and caches freely, so whatever is cached is recognised by its contents.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.checks import Sizes, checked_sizes
from sparse3d_shared._core.plan_ops import PlanArray
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.keys import check_int32_range
from sparse3d_shared._geometry.merges import Merge, merge_if_repeated
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable
from sparse3d_shared._geometry.row_maps import RowMap
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._tensors.coordinates import check_coords, int32_coords

from ..._arrays.framework import TORCH
from ..._autograd.row_reduce import reduce_rows
from ..._backends import backend_for
from .._taps import multiply_taps
from .sizes import tap_order
from .tensors import USE_14, Voxels

# Fewer samples than this, on a flat grid, look the same under both orders of the columns.
_SUSPICIOUS_BATCH_SIZE = 32


class Sites:
    """The rows of a `coords` tensor at one moment, as (batch, x, y, z) in strides.

    `unit` is the stride where `coords` has 1.4's form, and None where it has 2.1's.
    """

    def __init__(self, rows: SiteSet, unit: Sizes | None, shown: PlanArray | None = None) -> None:
        self.rows, self.unit = rows, unit
        self._shown = _as_shown(rows, unit) if shown is None else shown
        self._tensor: torch.Tensor | None = None  # The latest that held these rows.
        self._edits: int | None = None

    def describes(self, coords: torch.Tensor) -> bool:
        edits = None if coords.is_inference() else TORCH.version(coords)
        if coords is self._tensor and edits is not None and edits == self._edits:
            return True
        ops = self.rows.ops
        if ops != TORCH.plan_ops(coords) or not ops.equal(self._shown, TORCH.to_plan(coords)):
            return False
        self._tensor, self._edits = coords, edits
        return True

    def coords(self, like: torch.Tensor) -> torch.Tensor:
        """A tensor of these rows, which its user may edit."""
        known = self._tensor
        if known is None or known.device != like.device or not self.describes(known):
            known = self._tensor = TORCH.from_plan(self.rows.ops.copy(self._shown), like)
            self._edits = TORCH.version(known)
        return known

    @functools.cached_property
    def _merge(self) -> Merge | None:
        if (merge := merge_if_repeated(self.rows)) is not None:
            warnings.warn(
                "coords has duplicates, of which torchsparse reads any one. Here a convolution "
                "reads a site's first row, but at stride 1 each row is its own centre.",
                stacklevel=2,
            )
        return merge

    @property
    def distinct(self) -> SiteSet:
        return self.rows if self._merge is None else self._merge.sites

    def of_first_rows(self, feats: torch.Tensor) -> torch.Tensor:
        """Features of `distinct`, from those of `rows`."""
        if self._merge is None:
            return feats
        rows = self._merge.rows
        firsts = RowMap.picking(rows.ops, rows.sources[rows.starts[:-1]], rows.source_count)
        return reduce_rows("sum", firsts, feats)

    def for_every_row(self, feats: torch.Tensor) -> torch.Tensor:
        merge = self._merge
        return feats if merge is None else reduce_rows("sum", merge.rows.transposed(), feats)

    def __reduce__(self) -> Any:
        return read_sites, (torch.as_tensor(self._shown), self.unit)


def read_sites(coords: torch.Tensor, unit: Sizes | None) -> Sites:
    """New sites from a `coords` tensor. Pickles call it too."""
    check_coords(TORCH, coords, axes=3)
    ops = TORCH.plan_ops(coords)
    cells = shown = ops.copy(TORCH.to_plan(int32_coords(TORCH, coords)))
    if unit is not None:
        cells = ops.full(shown.shape, 0, "int32")
        cells[:, 0] = shown[:, 3]
        for axis, step in enumerate(checked_sizes("stride", unit, 3)):
            cells[:, axis + 1] = shown[:, axis] // step
            if step > 1 and not ops.equal(cells[:, axis + 1] * step, shown[:, axis]):
                raise ValueError(
                    f"In torchsparse 1.4, coords must be multiples of the stride {unit}, but "
                    f"column {axis} is not. Multiply them by it."
                )
    return Sites(SiteSet(ops, cells), unit, shown)


def _as_shown(rows: SiteSet, unit: Sizes | None) -> PlanArray:
    if unit is None:
        return rows.coords
    if len(rows):
        lows, highs = ([n * s for n, s in zip(v[1:], unit, strict=True)] for v in rows.bounds())
        check_int32_range("Output coordinates", lows, highs, "Move the input nearer the origin.")
    shown = rows.ops.full(rows.coords.shape, 0, "int32")
    shown[:, 3] = rows.coords[:, 0]
    for axis, step in enumerate(unit):
        shown[:, axis] = rows.coords[:, axis + 1] * step
    return shown


def sites_of(x: Voxels) -> Sites:
    """The sites of a tensor as it is now."""
    TORCH.check_array("feats", x.feats)
    TORCH.check_array("coords", x.coords)
    TORCH.check_same_device("feats", x.feats, "coords", x.coords)
    if x.feats.shape[0] != x.coords.shape[0]:
        raise ValueError(
            f"feats has {len(x.feats)} rows but coords has {len(x.coords)}. Assign both together."
        )
    return sites_at(x, x.coords, x.stride)


def sites_at(x: Voxels, coords: torch.Tensor, stride: Sizes) -> Sites:
    """The latest sites at this stride in the caches of `x`, if `coords` holds those, else new."""
    sites = x._maps.get(("sites", stride))
    if sites is None or not sites.describes(coords):
        sites = read_sites(coords, stride if x._is_batch_last else None)
        if not x._is_batch_last and stride == (1, 1, 1):
            _warn_if_batch_is_last(sites.rows)
        sites.describes(coords)
        remember(x, sites, stride)
    return sites


def remember(x: Voxels, sites: Sites, stride: Sizes) -> None:
    x._maps["sites", stride] = sites


def _warn_if_batch_is_last(rows: SiteSet) -> None:
    try:
        lows, highs = rows.bounds()
    except ValueError as error:
        raise ValueError(f"{error} {USE_14}") from None
    last = rows.coords[:, 3]
    is_like_a_batch = lows[3] == 0 and highs[0] >= max(_SUSPICIOUS_BATCH_SIZE, highs[3] + 1)
    if is_like_a_batch and bool((last[1:] >= last[:-1]).all()):
        warnings.warn(
            f"coords looks like (x, y, z, batch), but torchsparse 2.1 reads it as {highs[0] + 1} "
            f"samples of (batch, x, y, z). {USE_14}",
            stacklevel=2,
        )


@dataclass(eq=False)
class KernelMap:
    """An entry of `kmaps`: the sites on both sides of a layer, and the windows between them."""

    inputs: Sites
    outputs: Sites
    window: tuple[Sizes, Sizes, Sizes]  # The kernel size, stride and padding.
    spatial_range: Sizes | None = None  # Of the outputs.
    _neighbours: NeighbourMap | None = None

    def multiply(
        self, feats: torch.Tensor, kernel: torch.Tensor, bias: Any, backwards: bool = False
    ) -> torch.Tensor:
        if kernel.ndim != 3:
            raise ValueError(f"kernel must be (taps, C_in, C_out), got {tuple(kernel.shape)}.")
        if self._neighbours is None:
            self._neighbours = NeighbourMap(self._search(feats))
        sources, targets, neighbours = self.inputs, self.outputs, self._neighbours
        if backwards:
            sources, targets, neighbours = targets, sources, neighbours.reversed()
        firsts = sources.of_first_rows(feats)
        out = targets.for_every_row(multiply_taps(firsts, kernel, bias, neighbours))
        if firsts is not feats and sources is targets and len(kernel) % 2:
            # As in torchsparse, the centre tap of a duplicate reads that row, not the first.
            out = out + (feats - sources.for_every_row(firsts)) @ kernel[len(kernel) // 2]
        return out

    def _search(self, feats: torch.Tensor) -> NeighbourTable:
        """The table with its taps in torchsparse's order, so that no call copies the kernel."""
        geometry = KernelGeometry.strided(*self.window)
        indexes = self.inputs.distinct.index, self.outputs.distinct.index
        table = NeighbourTable.between(*indexes, geometry, backend_for(feats).search)
        order = tap_order(geometry.kernel).tolist()
        if order == sorted(order):
            return table
        old = table.entries
        entries = old.take(order, 1) if isinstance(old, np.ndarray) else old[:, order].contiguous()
        facts = table.source_count, table.symmetric, table.most_readers
        return NeighbourTable(table.ops, entries, *facts)

    def __reduce__(self) -> Any:
        return KernelMap, (self.inputs, self.outputs, self.window, self.spatial_range)
