"""torchsparse's modules. Norms and activations are subclasses of PyTorch's, so share their keys."""

import math
from typing import Any

import torch
from torch import nn

from sparse3d_shared._core.checks import checked_int, checked_sizes

from ..._batch_norm import run_batch_norm
from .._taps import reset_uniformly
from . import functions
from .convolution import conv3d, conv3d_14, conv3d_20
from .sizes import make_ntuple
from .tensors import SparseTensor, SparseTensor14, Voxels, fapply


class _Convolution(nn.Module):
    def _configure(
        self, channels: tuple[int, int], sizes: tuple[Any, Any, Any], transposed: bool
    ) -> None:
        self.in_channels = checked_int("in_channels", channels[0])
        self.out_channels = checked_int("out_channels", channels[1])
        self.kernel_size = checked_sizes("kernel_size", make_ntuple(sizes[0], 3), 3)
        self.stride = checked_sizes("stride", make_ntuple(sizes[1], 3), 3)
        self.dilation, self.transposed = sizes[2], transposed
        self.kernel_volume = math.prod(self.kernel_size)

    def _make_parameters(self, has_taps: bool, bias: bool) -> None:
        shape = self.kernel_volume, self.in_channels, self.out_channels
        self.kernel = nn.Parameter(torch.empty(shape if has_taps else shape[1:]))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(shape[2])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        channels = self.out_channels if self.transposed else self.in_channels
        reset_uniformly(self.kernel, self.bias, channels * self.kernel_volume)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "transposed", "generative"
        settings = ", ".join(f"{name}={vars(self)[name]}" for name in names if name in vars(self))
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class Conv3d14(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self._configure((in_channels, out_channels), (kernel_size, stride, dilation), transposed)
        self._make_parameters(self.kernel_volume > 1, bias)

    def forward(self, input: SparseTensor14) -> SparseTensor14:
        settings = self.stride, self.dilation, self.transposed
        return conv3d_14(input, self.kernel, self.kernel_size, self.bias, *settings)


class Conv3d20(Conv3d14):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, dilation, bias, transposed)
        defaults = {"epsilon": 0.0, "mm_thresh": 0, "kmap_mode": "hashmap"}
        self.config: dict[str, Any] = defaults | (config or {})

    def forward(self, input: SparseTensor14) -> SparseTensor14:
        settings = self.kernel_size, self.bias, self.stride, self.dilation, self.transposed
        return conv3d_20(input, self.kernel, *settings, kmap_mode=self.config["kmap_mode"])


class Conv3d(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        generative: bool = False,
        config: Any = None,
    ) -> None:
        super().__init__()
        if generative and not transposed:
            raise ValueError("A generative layer must be transposed. Pass transposed=True.")
        self._configure((in_channels, out_channels), (kernel_size, stride, dilation), transposed)
        axes = zip(self.kernel_size, self.stride, make_ntuple(padding, 3), strict=True)
        self.padding = tuple(k // 2 if k % 2 and s == 1 else p for k, s, p in axes)
        self.generative, self._config = generative, config
        self._make_parameters(self.kernel_volume > 1 or max(self.stride) > 1, bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        sizes = self.stride, self.padding, self.dilation
        kind = self._config, self.transposed, self.generative
        return conv3d(input, self.kernel, self.kernel_size, self.bias, *sizes, *kind)


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class ReLU(_OnFeatures, nn.ReLU):
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    pass


class SiLU(_OnFeatures, nn.SiLU):
    pass


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    """As in torchsparse, it normalises each row across its channels."""


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        norm = super().forward
        return fapply(input, lambda feats: run_batch_norm(norm, feats, self.training))


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Any) -> Any:
        return functions.group_norm(input, self)


class GlobalAvgPool(nn.Module):
    def forward(self, input: Voxels) -> torch.Tensor:
        return functions.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    def forward(self, input: Voxels) -> torch.Tensor:
        return functions.global_max_pool(input)


class SparseCrop(nn.Module):
    def __init__(self, coords_min: Any = None, coords_max: Any = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: Voxels) -> Any:
        return functions.spcrop(input, self.coords_min, self.coords_max)
