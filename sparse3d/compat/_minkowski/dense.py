"""A sparse tensor as a dense array, or as PyTorch's sparse tensor."""

from typing import Any

import torch

from sparse3d_shared._core.checks import check_dense_size

from .kernels import convert_to_int_list
from .rows import Tensor

_Converted = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def to_dense(x: Tensor, shape: Any, min_coordinate: Any, contracts: bool) -> _Converted:
    """Without `min_coordinate` nothing is subtracted, though the actual minimum is returned."""
    if shape is not None and len(shape) != x.dimension + 2:
        raise ValueError(f"shape must be (B, C) and {x.dimension} axes, got {tuple(shape)}.")
    if shape is None and len(x) == 0:
        raise ValueError("An empty tensor needs a shape to become dense.")
    origin = _corner(x, 0 if min_coordinate is None else min_coordinate)
    indices = _indices(x, origin, contracts)
    if len(x) and min_coordinate is None:
        origin = x.coordinates[:, 1:].amin(0, keepdim=True)
    batch_size, *extent = _extent(indices, None if shape is None else [shape[0], *shape[2:]])
    check_dense_size((batch_size, x.shape[1], *extent))
    dense = x.features.new_zeros((batch_size, x.shape[1], *extent))
    dense.movedim(1, -1)[indices.unbind(1)] = x.features
    return dense, origin, _stride(x)


def to_coo(x: Tensor, min_coords: Any, max_coords: Any, contracts: bool) -> _Converted:
    if min_coords is None:
        min_coords = x.coordinates[:, 1:].amin(0)
    origin, extent = _corner(x, min_coords), None
    indices, divisor = _indices(x, origin, contracts), _divisor(x, contracts)
    if max_coords is not None:
        sizes = (_corner(x, max_coords) - origin) // divisor + 1
        extent = [len(x.decomposition_permutations), *sizes[0].tolist()]
    shape = *_extent(indices, extent), x.shape[1]
    coo = torch.sparse_coo_tensor(indices.T, x.features, shape, check_invariants=False)
    return coo, origin // divisor, _stride(x)


def _stride(x: Tensor) -> torch.Tensor:
    return torch.tensor(x.tensor_stride, dtype=torch.int32)


def _divisor(x: Tensor, contracts: bool) -> Any:
    return _stride(x).clamp(min=1).to(x.device) if contracts else 1


def _corner(x: Tensor, coordinate: Any) -> torch.Tensor:
    """One coordinate as (1, D)."""
    values = convert_to_int_list(torch.as_tensor(coordinate).squeeze(), x.dimension)
    if any(value % max(step, 1) for value, step in zip(values, x.tensor_stride, strict=True)):
        raise ValueError(
            f"The bound {values} must be a multiple of the tensor stride, {x.tensor_stride}."
        )
    return torch.tensor([values], dtype=torch.int32, device=x.device)


def _indices(x: Tensor, origin: torch.Tensor, contracts: bool) -> torch.Tensor:
    x._checked_list()
    coords = x.coordinates.long()
    return torch.cat([coords[:, :1], (coords[:, 1:] - origin) // _divisor(x, contracts)], 1)


def _extent(indices: torch.Tensor, given: list[int] | None) -> list[int]:
    """The sizes (B, *axes), once every index is known to fit them."""
    if len(indices) == 0:
        return given or [0] * indices.shape[1]
    lows, highs = indices.amin(0).tolist(), indices.amax(0).tolist()
    if min(lows) < 0:
        raise ValueError(
            f"Some sites would get negative indices, down to {lows[1:]}. Give a minimum "
            "coordinate that is not above any site."
        )
    if given is not None and any(high >= size for high, size in zip(highs, given, strict=True)):
        raise ValueError(f"The indices reach {highs}, outside the sizes {given} of (B, *axes).")
    return given or [high + 1 for high in highs]
