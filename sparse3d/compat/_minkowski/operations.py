"""Joining, pruning and converting tensors."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from .functions import MinkowskiInterpolationFunction
from .rows import Tensor, checked
from .tensors import SparseTensor, TensorField, attached, united
from .windowed import MinkowskiModuleBase


def _joined(tensors: Sequence[Any], join: Callable[[list[torch.Tensor]], torch.Tensor]) -> Tensor:
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        tensors = tensors[0]
    if not tensors:
        raise ValueError("There must be at least one tensor to join.")
    first = checked(tensors[0], Tensor)
    for other in tensors[1:]:
        first._is_same_key(other)
    feats = join([each._F for each in tensors])
    return first._averaging(feats) if isinstance(first, TensorField) else first._with(feats)


def _mean(parts: list[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(operator.add, parts) / len(parts)


def _variance(parts: list[torch.Tensor]) -> torch.Tensor:
    centre = _mean(parts)
    return _mean([(part - centre).square() for part in parts])


def cat(*sparse_tensors: Any) -> Tensor:
    """The channels of tensors with one key, given singly or as a list. So for the next three."""
    return _joined(sparse_tensors, lambda parts: torch.cat(parts, 1))


def _sum(*sparse_tensors: Any) -> Tensor:
    return _joined(sparse_tensors, lambda parts: functools.reduce(operator.add, parts))


def mean(*sparse_tensors: Any) -> Tensor:
    return _joined(sparse_tensors, _mean)


def var(*sparse_tensors: Any) -> Tensor:
    return _joined(sparse_tensors, _variance)


class _Stack(nn.Sequential):
    """Gives its input to every child, and joins their outputs."""

    _join: Any

    def forward(self, x: Tensor) -> Tensor:
        return self._join([module(x) for module in self])


class MinkowskiStackCat(_Stack):
    _join = staticmethod(cat)


class MinkowskiStackSum(_Stack):
    _join = staticmethod(_sum)


class MinkowskiStackMean(_Stack):
    _join = staticmethod(mean)


class MinkowskiStackVar(_Stack):
    _join = staticmethod(var)


class MinkowskiUnion(nn.Module):
    """The sum, on the first tensor's rows followed by each later one's new rows."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if not inputs:
            raise ValueError("There must be at least one tensor to unite.")
        return united([checked(each, SparseTensor) for each in inputs], operator.add)


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where `mask` is true, in their order."""

    @untraced
    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        sites = checked(input, SparseTensor)._checked_list()
        TORCH.check_array("mask", mask)
        # Models squeeze an (N, 1) mask, which leaves no axis of a single row.
        is_flat = mask.numel() == len(sites) and mask.shape[:1] in ((), (len(sites),))
        if mask.dtype not in (torch.bool, torch.uint8) or not is_flat:
            raise ValueError(
                f"mask must be {len(sites)} bools, one for each row; got {mask.dtype} of shape "
                f"{tuple(mask.shape)}."
            )
        rows = sites.ops.nonzero(sites.place.plan(mask.reshape(-1)))
        key = input._manager._sites.add(sites.selected(rows), "pruned")
        return attached(input._F.index_select(0, sites.place.tensor(rows)), key, input._manager)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`features_at_coordinates`, with the (site, query) pairs and their weights if asked."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        x = checked(input, SparseTensor)
        if not (self.return_kernel_map or self.return_weights):
            return x.features_at_coordinates(tfield)
        feats, *pairs, weights = MinkowskiInterpolationFunction.apply(
            x._F, tfield, x.coordinate_map_key, x._manager
        )
        extras = (tuple(pairs), self.return_kernel_map), (weights, self.return_weights)
        return feats, *(extra for extra, is_wanted in extras if is_wanted)


def dense_coordinates(shape: Sequence[int]) -> torch.Tensor:
    """Every (batch, *axes) of a (B, C, *axes) array, in row-major order."""
    if len(shape) < 3:
        raise ValueError(f"shape must be (B, C) and at least one axis, got {tuple(shape)}.")
    ranges = (torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:]))
    return torch.cartesian_prod(*ranges)


def to_sparse(
    x: torch.Tensor, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """The cells with a non-zero channel. `coordinates` has no effect, as in MinkowskiEngine."""
    format = format or "BC" + "X" * (x.ndim - 2)
    if x.ndim < 3 or len(format) != x.ndim or format.rfind("B") or format.count("C") != 1:
        raise ValueError(
            "format needs a letter for each of three or more axes: B first, one C, and X for the "
            f"rest. Got {format!r} for shape {tuple(x.shape)}."
        )
    cells = x.movedim(format.index("C"), -1)
    coords = (cells != 0).any(-1).nonzero()
    return SparseTensor(cells[coords.unbind(1)], coords, device=device)


def to_sparse_all(
    dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None
) -> SparseTensor:
    if coordinates is None:
        coordinates = dense_coordinates(dense_tensor.shape)
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """A field's `sparse()`, or a dense array's cells."""

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        if not isinstance(input, torch.Tensor):
            return checked(input, TensorField).sparse()
        # MinkowskiEngine removes zeros only when it is given coordinates, and then drops those.
        keeps_zeros = self.coordinates is None or not self.remove_zeros
        return to_sparse_all(input, self.coordinates) if keeps_zeros else to_sparse(input)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        return checked(input, SparseTensor).dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Tensor) -> torch.Tensor:
        return checked(x, Tensor)._F
