"""Convolutions, with MinkowskiEngine's parameters."""

from typing import Any

import torch
from torch import nn

from sparse3d_shared._core.checks import checked_int

from ..._compile.tracing import untraced
from .._taps import multiply_taps, reset_uniformly
from .functions import MinkowskiConvolutionFunction, MinkowskiConvolutionTransposeFunction
from .kernels import KernelGenerator, generator_for, tap_order
from .maps import neighbours
from .options import ConvolutionMode
from .tensors import SparseTensor, attached
from .windowed import Windowed


class _Weighted(Windowed):
    in_channels: int
    kernel: nn.Parameter
    bias: nn.Parameter | None

    def _make_parameters(self, shape: tuple[int, ...], bias: bool) -> None:
        self.kernel = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", nn.Parameter(torch.empty(1, shape[-1])) if bias else None)
        self.reset_parameters(self.is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.kernel.shape[-1] if is_transpose else self.in_channels
        reset_uniformly(self.kernel, self.bias, channels * self.kernel_generator.kernel_volume)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.kernel.shape[-1]}, {super().extra_repr()}"

    @untraced
    def _convolve(self, x: SparseTensor, target: Any, expands: bool) -> SparseTensor:
        # MinkowskiEngine passes this flag where it means a stride, and models see the result.
        key, route = self._route(x, target, int(expands), expands)
        order = tap_order(route[2])
        feats = multiply_taps(x._F, self.kernel, self.bias, neighbours(*route), order)
        return attached(feats, key, x._manager)


class MinkowskiConvolutionBase(_Weighted):
    """`kernel` is (taps, C_in, C_out), or (C_in, C_out) for one tap at stride 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: Any = -1,
    ) -> None:
        super().__init__()
        generator = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        generator.expand_coordinates = expand_coordinates
        self.kernel_generator, self.dimension = generator, dimension
        self.is_transpose, self.convolution_mode = is_transpose, convolution_mode
        self.in_channels = checked_int("in_channels", in_channels)
        self.out_channels = checked_int("out_channels", out_channels)
        self.use_mm = generator.kernel_volume == 1 and max(generator.kernel_stride) == 1
        # For subclasses, which call it with a kernel of their own making.
        function = (
            MinkowskiConvolutionTransposeFunction if is_transpose else MinkowskiConvolutionFunction
        )
        self.conv = function()
        taps = () if self.use_mm else (generator.kernel_volume,)
        self._make_parameters((*taps, self.in_channels, self.out_channels), bias)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """`coordinates` names the output sites: a SparseTensor, a key, or (M, 1 + D) integers."""
        if not self.use_mm:
            return self._convolve(input, coordinates, self.kernel_generator.expand_coordinates)
        self._check(input)
        if self.bias is None:
            return input._with(input._F.mm(self.kernel))
        return input._with(torch.addmm(self.bias, input._F, self.kernel))


class _Directed(MinkowskiConvolutionBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, dilation
        options = self.is_transpose, expand_coordinates, convolution_mode
        super().__init__(*sizes, bias, kernel_generator, *options, dimension)


class MinkowskiConvolution(_Directed):
    """`y[o] = bias + sum_k x[o + offset_k] @ kernel[k]`, on the cells of the output's stride."""


class MinkowskiConvolutionTranspose(_Directed):
    """The adjoint, onto the manager's first list at the finer stride, or else onto new sites."""

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    """The adjoint, onto every site that it reaches."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: int | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, dilation
        super().__init__(*sizes, bias, kernel_generator, True, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(_Weighted):
    """A convolution of each channel by itself. `kernel` is (taps, C)."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        generator = generator_for(kernel_generator, kernel_size, stride, dilation, dimension)
        self.kernel_generator, self.dimension = generator, dimension
        self.in_channels = checked_int("in_channels", in_channels)
        self.kernel_shape = generator.kernel_volume, self.in_channels
        self._make_parameters(self.kernel_shape, bias)

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        """`coords` has no effect, as in MinkowskiEngine."""
        return self._convolve(input, None, expands=False)
