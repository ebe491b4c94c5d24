"""PyTorch's hooks for `torch.compile`, and how a custom operator finds the sites of its coords."""

import threading
import weakref
from typing import Any

import torch

from sparse3d_shared._core.tracing import Tracer
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._tensors.coordinates import Coordinates

from .._arrays.framework import TORCH
from .._private import call_untraced

# Enough for every level of a U-Net to find its maps again in the backward pass.
_RECENT_SITE_SETS = 8

_by_array: weakref.WeakValueDictionary[int, Coordinates] = weakref.WeakValueDictionary()
_recent: weakref.WeakKeyDictionary[torch.UntypedStorage, SiteSet] = weakref.WeakKeyDictionary()
_recent_lock = threading.RLock()


class TorchTracer(Tracer):
    is_tracing = staticmethod(torch.compiler.is_compiling)
    call_untraced = staticmethod(call_untraced)

    def notice(self, coordinates: Coordinates, coords: Any) -> None:
        if coordinates.framework is not TORCH:
            return
        if coords is None:
            coords = coordinates.sites().coords
            # A storage of its own: one that the site set held would never leave `_recent`.
            coords = (
                coords.clone() if isinstance(coords, torch.Tensor) else torch.from_numpy(coords)
            )
        coordinates.traced_coords = coords
        if not self.is_tracing():
            _by_array[id(coords)] = coordinates


def sites_of(coords: torch.Tensor) -> SiteSet:
    """The site set of a sparse tensor with these coords, else of a recent call, else a new one."""
    coordinates, storage = _by_array.get(id(coords)), coords.untyped_storage()
    if coordinates is not None and coordinates.traced_coords is not coords:
        coordinates = None
    sites, ops = _recent.get(storage), TORCH.plan_ops(coords)
    if coordinates is not None and coordinates.has_sites:
        sites = coordinates.sites()
    # By content: a compiled graph reuses buffers and does not count their versions.
    elif sites is None or not ops.equal(sites.coords, TORCH.to_plan(coords)):
        sites = (coordinates or Coordinates(TORCH, coords)).sites()
    with _recent_lock:
        _recent.pop(storage, None)
        _recent[storage] = sites
        while len(_recent) > _RECENT_SITE_SETS:
            _recent.pop(next(iter(_recent)), None)
    return sites
