"""Finding the site set, and so the cached maps, that belongs to an `indices` tensor.

spconv's users rebuild tensors and edit indices freely, so sets are recognised by their contents.
"""

import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from sparse3d_shared._core.checks import checked_sizes
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._tensors.coordinates import int32_coords

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from ..._tensors import SparseTensor

Shape = tuple[int, ...]

# How many sets may outlive their sparse tensors because their `indices` tensor is still held.
# Without a bound, a data set that keeps its tensors would keep every map too.
_KEPT = 8

# Plain dicts, since threads can copy one safely with no lock.
_live: "dict[int, weakref.ref[Sites]]" = {}
_kept: "dict[int, tuple[weakref.ref[torch.Tensor], Sites]]" = {}


def padded_axes(sizes: Any, filler: int) -> tuple[int, ...]:
    """Sizes for three axes or more, after leading ones. Search is fastest along the last."""
    return (filler,) * (3 - len(sizes)) + tuple(sizes)


class Sites:
    """The rows of an `indices` tensor at one moment, in 3D or 4D. They may repeat a site."""

    def __init__(self, rows: SiteSet, shape: Shape, from_layer: bool = False) -> None:
        self.rows, self.shape, self.from_layer = rows, shape, from_layer
        self._seen: tuple[weakref.ref[torch.Tensor], int] | None = None

    @classmethod
    def of_layer(cls, rows: SiteSet, ndim: int) -> "Sites":
        """A layer's output sites. `indice_dict` is the way back, so they keep no ancestors."""
        return _registered(cls(rows.variant(rows.extent, None), rows.spatial_shape[-ndim:], True))

    @classmethod
    def of_indices(cls, indices: torch.Tensor, shape: Shape, batch_size: int) -> "Sites":
        ops = TORCH.plan_ops(indices)
        extent = padded_axes(shape, 1)
        coords = ops.full((len(indices), 1 + len(extent)), 0, "int32")
        coords[:, _columns(len(shape))] = TORCH.to_plan(int32_coords(TORCH, indices))
        extent = checked_sizes("spatial_shape", extent, len(extent), 0, 2**31)
        sites = cls(SiteSet(ops, coords, batch_size, extent), shape)
        sites.rows.bounds()
        return _registered(sites)

    def tensor(self, features: torch.Tensor) -> SparseTensor:
        """The native tensor of these rows' features."""
        if len(features) != len(self.rows):
            raise ValueError(
                f"features has {len(features)} rows but indices has {len(self.rows)}. "
                "After replace_feature changes the row count, assign indices too."
            )
        return SparseTensor._from_sites(features, self.rows)

    def new_indices(self, like: torch.Tensor) -> torch.Tensor:
        """An `indices` tensor that its user may edit."""
        indices = TORCH.from_plan(self.rows.ops.copy(self._visible_coords()), like)
        self.note(indices)
        return indices

    def copied_indices(self) -> torch.Tensor:
        """The rows as a tensor on the device that plans them."""
        return torch.as_tensor(self.rows.ops.copy(self._visible_coords()))

    def describes(self, indices: torch.Tensor, shape: Shape, batch_size: int) -> bool:
        rows = self.rows
        if (len(rows), self.shape, rows.batch_size) != (len(indices), shape, batch_size):
            return False
        if self._seen and self._seen[0]() is indices and self._seen[1] == _version(indices):
            return True
        return rows.ops == TORCH.plan_ops(indices) and rows.ops.equal(
            self._visible_coords(), TORCH.to_plan(indices)
        )

    def note(self, indices: torch.Tensor) -> None:
        """Remember a tensor that holds these rows now."""
        key, kept, version = id(indices), _kept, _version(indices)
        reference = weakref.ref(indices, lambda _: kept.pop(key, None))
        self._seen = None if version is None else (reference, version)
        kept.pop(key, None)
        kept[key] = reference, self
        for oldest in list(kept.copy())[:-_KEPT]:
            kept.pop(oldest, None)

    def __reduce__(self) -> Any:
        indices = self._visible_coords()
        # A process that is still starting would find a temporary tensor's shared memory gone.
        if get_spawning_popen() is None:
            indices = torch.as_tensor(indices)
        return restore_sites, (indices, self.shape, self.rows.batch_size)

    def _visible_coords(self) -> Any:
        ndim, coords = len(self.shape), self.rows.coords
        return coords if ndim >= 3 else coords[:, _columns(ndim)]


def restore_sites(indices: Any, shape: Shape, batch_size: int) -> Sites:
    """Rebuild the sites that a pickled tensor's `indice_dict` holds."""
    return Sites.of_indices(torch.as_tensor(indices), shape, batch_size)


def candidates(row_count: int) -> list[Sites]:
    """The sets in use that indices with this many rows might equal."""
    live = (reference() for reference in _live.copy().values())
    return [sites for sites in live if sites is not None and len(sites.rows) == row_count]


@untraced
def in_use(indices: torch.Tensor, shape: Shape, batch_size: int) -> Sites | None:
    """The set in use that these indices equal, if any."""
    # The latest first, since comparing with any other can make a GPU wait.
    choices = candidates(len(indices))[::-1]
    return next((each for each in choices if each.describes(indices, shape, batch_size)), None)


def find(indices: torch.Tensor, shape: Shape, batch_size: int, likely: Sites | None) -> Sites:
    """The set of these indices as they are now: one in use if there is one, else a new one."""
    grid = indices, shape, batch_size
    sites = (
        likely if likely and likely.describes(*grid) else in_use(*grid) or Sites.of_indices(*grid)
    )
    sites.note(indices)
    return sites


def _registered(sites: Sites) -> Sites:
    key, live = id(sites), _live
    live[key] = weakref.ref(sites, lambda _: live.pop(key, None))
    return sites


def _columns(ndim: int) -> list[int]:
    return [0, *range(1, 1 + max(ndim, 3))[-ndim:]]


def _version(indices: torch.Tensor) -> int | None:
    return None if indices.is_inference() else TORCH.version(indices)
