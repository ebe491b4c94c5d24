"""Running between compiled graphs, and how a custom operator finds the sites of its coords."""

import threading
import weakref
from typing import Any

import torch

from sparse3d_shared._core.tracing import Function, standing_for
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._tensors.coordinates import Coordinates

from .._arrays.framework import TORCH, coordinates_of
from .._private import call_untraced, has_unknown_sizes, is_recording
from .attributes import TRACES_SITES

# Enough for every level of a U-Net to find its maps again in the next layer.
_RECENT_SITE_SETS = 8

_recent: weakref.WeakKeyDictionary[torch.UntypedStorage, SiteSet] = weakref.WeakKeyDictionary()
_recent_lock = threading.RLock()
_snapshots: weakref.WeakKeyDictionary[torch.UntypedStorage, SiteSet] = weakref.WeakKeyDictionary()


def untraced(function: Function) -> Function:
    """The shared layer's decorator, for a function with any arguments."""

    def shield(*args: Any, **kwargs: Any) -> Any:
        return call_untraced(function, *args, **kwargs)

    return standing_for(function, shield)


def is_traced() -> bool:
    """Whether this code's operations are going into a graph, by any tracer."""
    return torch.compiler.is_compiling() or is_recording()


def traces_sites() -> bool:
    """Whether this code is going into a graph whose row counts may depend on the data."""
    return TRACES_SITES and is_traced() and has_unknown_sizes()


def snapshot_of(coords: torch.Tensor) -> torch.Tensor:
    """A copy for the backward pass, which no user can reach. It keeps the maps while it lives.

    It is flat, so coords that a graph later writes into the same buffer are not taken for it.
    """
    sites = sites_of(coords, coords.shape[-1] - 1)
    snapshot = TORCH.from_plan(sites.ops.copy(sites.coords.reshape(-1)), coords)
    _snapshots[snapshot.untyped_storage()] = sites
    return snapshot


def sites_of(coords: torch.Tensor, axes: int) -> SiteSet:
    """The site set of a snapshot, a sparse tensor or a recent call, else a new one."""
    if coords.ndim == 1:  # A hook on saved tensors may have moved the snapshot.
        known = _snapshots.get(coords.untyped_storage())
        return sites_of(coords.view(-1, 1 + axes), axes) if known is None else known
    coordinates, storage = coordinates_of(coords), coords.untyped_storage()
    sites, ops = _recent.get(storage), TORCH.plan_ops(coords)
    if coordinates is not None and coordinates.has_sites:
        sites = coordinates.sites()
    # By content: a compiled graph reuses buffers and does not count their versions.
    elif sites is None or not ops.equal(sites.coords, TORCH.to_plan(coords)):
        sites = (coordinates or Coordinates(TORCH, coords)).sites()
    _remember(storage, sites)
    return sites


def coords_of(sites: SiteSet, like: torch.Tensor) -> torch.Tensor:
    """A new array of these sites, by which the next operator finds them."""
    coords = TORCH.from_plan(sites.ops.copy(sites.coords), like)
    _remember(coords.untyped_storage(), sites)
    return coords


def _remember(storage: torch.UntypedStorage, sites: SiteSet) -> None:
    with _recent_lock:
        _recent.pop(storage, None)
        _recent[storage] = sites
        while len(_recent) > _RECENT_SITE_SETS:
            _recent.pop(next(iter(_recent)), None)
