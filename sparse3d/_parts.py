"""PyTorch's parts for the modules that the shared layer defines."""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sparse3d_shared._core.framework import Framework

from ._arrays.framework import TORCH
from ._norms import SparseLayerNorm32
from ._pointwise import SparseGELU, SparseLinear


class _TorchParts:
    framework: Framework = TORCH

    def linear(self, in_features: int, out_features: int, bias: bool = True) -> nn.Module:
        return nn.Linear(in_features, out_features, bias)

    def layer_norm(self, channels: int, affine: bool, eps: float) -> nn.Module:
        return SparseLayerNorm32(channels, eps, affine)

    def feed_forward(self, channels: int, hidden: int) -> nn.Module:
        layers = SparseLinear(channels, hidden), SparseGELU("tanh"), SparseLinear(hidden, channels)
        return nn.Sequential(*layers)

    def modulation(self, channels: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.SiLU(), nn.Linear(channels, outputs))

    def parameter(self, shape: Sequence[int], mean: float, std: float) -> nn.Parameter:
        return nn.Parameter(torch.randn(*shape) * std + mean)

    def checkpoint(
        self, module: nn.Module, function: Callable[..., torch.Tensor], *arrays: torch.Tensor
    ) -> torch.Tensor:
        return checkpoint(function, *arrays, use_reentrant=False)


PARTS = _TorchParts()
