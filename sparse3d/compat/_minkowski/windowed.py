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
        if target is None:
            key = manager._output_key(x.coordinate_map_key, window, self.is_transpose, expands)
        else:
            key = target_key(x, target, target_stride)
        return key, (inputs, manager._sites[key], window, self.is_transpose, x._F)


def target_key(x: SparseTensor, target: Any, stride: int) -> CoordinateMapKey:
    if isinstance(target, torch.Tensor):
        return x._manager._insert(target.to(x.device), stride)[0]
    if isinstance(target, CoordinateMapKey):
        return target
    x._check_same_manager(target)
    return target.coordinate_map_key
