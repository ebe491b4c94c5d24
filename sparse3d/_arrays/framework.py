"""PyTorch's side of the shared tensor logic."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from sparse3d_shared._core.framework import Framework
from sparse3d_shared._core.plan_ops import HOST, PlanArray, PlanOps
from sparse3d_shared._tensors.coordinates import Coordinates

from .._private import call_untraced, edit_count, is_recording, refuse_fake
from .bridge import from_numpy, to_numpy
from .moving_points import MovingPoints
from .narrow import attend_in_blocks
from .plan_ops import DevicePlanOps

_by_array: weakref.WeakValueDictionary[int, Coordinates] = weakref.WeakValueDictionary()

# Fewer terms than PyTorch shares among threads. It splits a longer sum by the number of threads.
_SERIAL_TERMS = 1 << 14


class _Torch(Framework):
    xp = torch
    array_type = torch.Tensor
    array_name = "torch.Tensor"
    conversion = "torch.as_tensor"

    def device(self, array: torch.Tensor) -> torch.device:
        return array.device

    def is_floating(self, array: torch.Tensor) -> bool:
        return array.is_floating_point()

    def is_integer(self, array: torch.Tensor) -> bool:
        return not (array.is_floating_point() or array.is_complex() or array.dtype == torch.bool)

    def astype(self, array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return array.to(dtype)

    def has_float64(self, like: torch.Tensor) -> bool:
        return like.is_cpu

    def detached(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach()

    def may_need_gradient(self, array: torch.Tensor) -> bool:
        return (array.requires_grad and torch.is_grad_enabled()) or _has_tangent(array)

    def with_derivatives(
        self,
        result: torch.Tensor,
        change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        points: torch.Tensor,
        feats: torch.Tensor,
    ) -> torch.Tensor:
        shift = (points - points.detach()).to(self.widened(feats[:0]))
        if _has_tangent(points):
            return result + change(shift, feats)
        # A copy, since a later layer may edit the features in place.
        return result + MovingPoints.apply(change, result.shape, shift, feats.clone())

    def zeros(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(tuple(shape))

    def take(self, array: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return array.index_select(0, rows)

    def split(self, array: torch.Tensor, lengths: Sequence[int]) -> list[torch.Tensor]:
        return list(array.split(list(lengths))) if lengths else []

    def reduce(
        self, op: str, array: torch.Tensor, axes: tuple[int, ...], keepdims: bool = False
    ) -> torch.Tensor:
        if op == "sum" and _splits_by_threads(array):
            kept = [size for axis, size in enumerate(array.shape) if axis not in axes]
            if math.prod(kept) == 1:
                terms = self.shortened(self.widened(array).flatten(), 0, 1024, _SERIAL_TERMS)
                total = terms.sum().to(array.dtype)
                return total.reshape([1] * array.ndim if keepdims else kept)
        if op != "prod":
            return getattr(torch, op if op == "sum" else f"a{op}")(array, axes, keepdims)
        for axis in sorted(axes, reverse=True):
            array = array.prod(axis, keepdims)
        return array

    def shared(self, values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        # PyTorch's own sum is in float32 and in blocks. Only that for a lone number needs help.
        if not (values.requires_grad and values.numel() == 1 and _splits_by_threads(like)):
            return values
        dtype = torch.result_type(values, like)
        if dtype.itemsize < values.itemsize:  # A scalar, which the operation takes unrounded.
            return values
        wide, count = self.widened(values.to(dtype)).reshape(1, 1), like.numel()
        blocks = wide.expand(-(-count // _SERIAL_TERMS), 1).expand(-1, _SERIAL_TERMS)
        return blocks.flatten()[:count].view(like.shape).to(dtype)

    def attend(self, batches: Sequence[tuple[Any, ...]]) -> list[torch.Tensor]:
        first = batches[0][0]
        if first.is_mps:  # PyTorch 2.8 to 2.11 silently misread transposed heads there.
            batches = [(*(each.contiguous() for each in qkv), mask) for *qkv, mask in batches]
        if not first.is_cpu:
            with without_cudnn() if first.is_cuda else contextlib.nullcontext():
                return [torch.nn.functional.scaled_dot_product_attention(*each) for each in batches]
        if any(each.requires_grad for each in batches[0][:3]):
            return [self._attend_in_float32(*batch) for batch in batches]
        return [attend_in_blocks(*batch) for batch in batches]

    def _attend_in_float32(self, q: Any, k: Any, v: Any, mask: Any) -> torch.Tensor:
        """The CPU's kernel would sum the keys' and values' gradients in half precision."""
        dtype = q.dtype
        if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        elif not dtype == k.dtype == v.dtype:  # For PyTorch to refuse.
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        q, k, v = map(self.widened, (q, k, v))
        with torch.autocast("cpu", enabled=False):
            return attend_in_blocks(q, k, v, mask).to(dtype)

    def plan_ops(self, like: torch.Tensor) -> PlanOps:
        if not like.is_cuda:  # On MPS, `unique` and `%` have been wrong above 2^24.
            return HOST
        if type(like) is not torch.Tensor and not (self.is_tracing() or is_recording()):
            refuse_fake(like)
        return DevicePlanOps(like.device)

    def to_plan(self, array: torch.Tensor) -> PlanArray:
        array = array.detach()
        return to_numpy(array) if self.plan_ops(array) is HOST else array

    def from_plan(self, array: PlanArray, like: torch.Tensor) -> torch.Tensor:
        # The result may be cached, and autograd refuses to save an inference tensor.
        with torch.inference_mode(False):
            if isinstance(array, np.ndarray):
                return from_numpy(array, like.device)
            return array.to(like.device, copy=array.is_inference())

    def storable(self, array: PlanArray, like: torch.Tensor) -> torch.Tensor:
        return self.from_plan(array, torch.empty(0, device="cpu") if like.is_meta else like)

    def watchable(self, coords: torch.Tensor) -> torch.Tensor:
        if coords.is_cpu or not coords.is_inference():
            return coords
        with torch.inference_mode(False):
            return coords.clone()

    def version(self, coords: torch.Tensor) -> int | None:
        # On the CPU, contents also show edits through NumPy and `.data`, which no version counts.
        return None if coords.is_cpu else edit_count(coords)

    is_tracing = staticmethod(torch.compiler.is_compiling)
    call_untraced = staticmethod(call_untraced)

    def is_recording(self) -> bool:
        return not torch.compiler.is_dynamo_compiling() and is_recording()

    def notice(self, coordinates: Coordinates, coords: torch.Tensor | None) -> None:
        if coords is None:
            own = coordinates.sites().coords
            # A storage of its own: the custom operators keep a site set while this one lives.
            coords = own.clone() if isinstance(own, torch.Tensor) else torch.from_numpy(own)
        coordinates.traced_coords = coords
        if not torch.compiler.is_compiling():
            _by_array[id(coords)] = coordinates


def _has_tangent(array: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(array).tangent is not None


def _splits_by_threads(terms: torch.Tensor) -> bool:
    """Whether the bits of the sum of all these would depend on the number of threads."""
    if torch.compiler.is_compiling() or not (terms.is_cpu and terms.is_floating_point()):
        return False
    return terms.numel() > _SERIAL_TERMS


def coordinates_of(coords: torch.Tensor) -> Coordinates | None:
    """Those that this array stands for in a compiled graph, if a tensor still has them."""
    coordinates = _by_array.get(id(coords))
    return coordinates if coordinates is not None and coordinates.traced_coords is coords else None


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's attention builds a plan for each shape, and every cloud brings new shapes."""
    switches = torch.backends.cuda
    # With the memory-efficient kernel off, the user may be relying on cuDNN for masks.
    if not (switches.cudnn_sdp_enabled() and switches.mem_efficient_sdp_enabled()):
        yield
        return
    switches.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        switches.enable_cudnn_sdp(True)


TORCH = _Torch()
