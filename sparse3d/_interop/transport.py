"""Sending tensors between processes with their maps, as a DataLoader worker does.

Both ends run one version of the library, so unlike a stored tensor this may hold its classes.
"""

import contextlib
import io
import pickle
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from sparse3d_shared._core.cache import Cache
from sparse3d_shared._core.framework import NUMPY
from sparse3d_shared._core.plan_ops import HOST
from sparse3d_shared._geometry.keys import SiteIndex
from sparse3d_shared._geometry.neighbours import NeighbourMap, NeighbourTable
from sparse3d_shared._tensors.coordinates import Coordinates
from sparse3d_shared._tensors.sparse import SparseBase
from sparse3d_shared._tensors.storage import load_sites, store_sites

from .._arrays.framework import TORCH

_ALIGNMENT = 64
# A queue pickles on a thread that drops what it cannot send, so the receiver would wait for ever.
# A tensor with bad coords is therefore sent as it is, and raises where it is used.
_BAD_INPUT = (ValueError, TypeError)


def register_transport(cls: type) -> None:
    if issubclass(cls, SparseBase):
        ForkingPickler.register(cls, _send_tensor)


def _send_tensor(x: SparseBase) -> Any:
    with contextlib.suppress(*_BAD_INPUT):
        if x._sites.ops != HOST:
            return x.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    # The coordinates go as an object of their own, so tensors that share them send them once.
    return _receive_tensor, (type(x), x.__dict__)


def _receive_tensor(cls: type, attributes: dict[str, Any]) -> Any:
    x: Any = object.__new__(cls)
    x.__dict__.update(attributes)
    return x


class _MapPickler(pickle.Pickler):
    """Keeps what searches found. The rest of a cache is quick to rebuild, or tied to a process."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, weakref.ref):
            return weakref.ref, (value() or Cache(),)
        if not isinstance(value, Cache):
            return NotImplemented
        kinds = (Cache, weakref.ref, NeighbourMap, NeighbourTable, SiteIndex, np.ndarray)
        kept = {key: item for key, item in value.items() if isinstance(item, kinds)}
        return Cache, (), None, None, iter(kept.items())  # Items last: one may lead back to it.


def _send_coordinates(coordinates: Coordinates) -> Any:
    declared = coordinates.batch_size, coordinates.extent, coordinates.min_batch_size
    try:
        sites = coordinates.sites()
        stored = store_sites(NUMPY, sites, None, trusted=True)
    except _BAD_INPUT:
        return _receive_unchecked, (coordinates._coords, *declared)
    buffers: list[pickle.PickleBuffer] = []
    outline = io.BytesIO()
    _MapPickler(outline, 5, buffer_callback=buffers.append).dump((stored, sites.cache))
    spans, end = [], 0
    for buffer in buffers:
        spans.append(slice(end, end + buffer.raw().nbytes))
        end = -(-spans[-1].stop // _ALIGNMENT) * _ALIGNMENT
    arrays = np.zeros(end, np.uint8)
    for span, buffer in zip(spans, buffers, strict=True):
        arrays[span] = np.frombuffer(buffer.raw(), np.uint8)
    # All arrays ride in one tensor, which PyTorch passes through shared memory, not the pipe.
    # A process that is still starting would find that memory gone, as nobody else holds it.
    carrier = torch.from_numpy(arrays) if get_spawning_popen() is None else arrays
    return _receive_coordinates, (outline.getvalue(), carrier, spans, declared)


def _receive_unchecked(*arguments: Any) -> Coordinates:
    return Coordinates(TORCH, *arguments)


def _receive_coordinates(
    outline: bytes, carrier: torch.Tensor | np.ndarray, spans: list[slice], declared: Any
) -> Coordinates:
    arrays = np.asarray(carrier)
    stored, cache = pickle.loads(outline, buffers=[arrays[span].data for span in spans])
    sites = load_sites(NUMPY, stored, trusted=True)
    sites.cache = cache
    coordinates = Coordinates.on(TORCH, sites)
    coordinates.batch_size, coordinates.extent, coordinates.min_batch_size = declared
    return coordinates


ForkingPickler.register(Coordinates, _send_coordinates)
