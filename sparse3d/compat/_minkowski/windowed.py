"""What convolution and pooling have in common: finding their output sites."""

from typing import Any

import torch
from torch import nn

from .kernels import KernelGenerator, Window, describe, window_of
from .keys import CoordinateMapKey
from .rows import checked
from .site_lists import SiteList
from .tensors import SparseTensor


class MinkowskiModuleBase(nn.Module):
    """The base of most layers."""


class Windowed(MinkowskiModuleBase):
    kernel_generator: KernelGenerator
    dimension: int
    is_transpose = False

    def extra_repr(self) -> str:
        return describe(self.kernel_generator)

    def _check(self, x: SparseTensor) -> None:
        if checked(x, SparseTensor).dimension != self.dimension:
            raise ValueError(
                f"This layer has dimension {self.dimension}, but its input has {x.dimension}. "
                "Coordinates have a batch column, and then one for each dimension."
            )

    def _route(
        self, x: SparseTensor, target: Any, target_stride: int, expands: bool
    ) -> tuple[CoordinateMapKey, tuple[SiteList, SiteList, Window, bool, torch.Tensor]]:
        """The output's key, and the arguments of its map.

        A tensor of coordinates as `target` becomes a new list at `target_stride`.
        """
        self._check(x)
        inputs, manager, window = x._checked_list(), x._manager, window_of(self.kernel_generator)
        key = None if target is None else _get_coordinate_map_key(x, target, target_stride)
        if key is None or not key.is_key_set():
            key = manager._output_key(x.coordinate_map_key, window, self.is_transpose, expands)
        return key, (inputs, manager._sites[key], window, self.is_transpose, x._F)


def _get_coordinate_map_key(
    input: SparseTensor,
    coordinates: Any = None,
    tensor_stride: Any = 1,
    expand_coordinates: bool = False,
) -> CoordinateMapKey:
    """The key of a layer's target; unset if it has none. A tensor becomes a new list."""
    if coordinates is None or expand_coordinates:
        return CoordinateMapKey(1 + input.dimension)
    if isinstance(coordinates, torch.Tensor):
        return input._manager._insert(coordinates.to(input.device), tensor_stride)[0]
    if isinstance(coordinates, CoordinateMapKey):
        return coordinates
    input._check_same_manager(coordinates)
    return coordinates.coordinate_map_key
