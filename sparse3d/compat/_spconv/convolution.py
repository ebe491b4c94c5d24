"""spconv's convolutions, with its weight layout and its `indice_key` rules."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import nn

from sparse3d_shared._core.checks import Triple, checked_int
from sparse3d_shared._geometry.kernel_geometry import UNIT, KernelGeometry
from sparse3d_shared._geometry.site_rules import Covering, Spreading
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._layers.convolution import initial_bound
from sparse3d_shared._ops.convolution import describe

from ..._arrays.framework import TORCH
from ..._compile.tracing import untraced
from ..._convolution import convolve
from ..._tensors import SparseTensor
from .duplicates import distinct, duplicates_of, spread, summed
from .tensor import IndiceData, SparseConvTensor, check_tensor
from .windowed import LINK, ConvAlgo, Windowed, family, size_list


@dataclass(frozen=True)
class _UndilatedSpreading(Spreading):
    """spconv leaves dilation out of a transposed layer's output shape."""

    def extent(self, parent_extent: Triple) -> Triple:
        return Spreading(replace(self.geometry, dilation=UNIT)).extent(parent_extent)


class SparseConvolution(Windowed):
    """The base of every convolution. `weight` is (C_out, *kernel, C_in) in all of them."""

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name)
        counts = record_voxel_count and not (subm or inverse)
        self._configure(ndim, (kernel_size, stride, padding, dilation), indice_key, algo, counts)
        self.in_channels = checked_int("in_channels", in_channels)
        self.out_channels = checked_int("out_channels", out_channels)
        self.groups, self.fp32_accum = checked_int("groups", groups, 1, 1), fp32_accum
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        self.output_padding = size_list("output_padding", output_padding, ndim)
        self.conv1x1 = self._window.taps == 1 and (subm or math.prod(self.stride) == 1)
        if any(self.output_padding):
            raise NotImplementedError("output_padding is not supported. Leave it at 0.")
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"With kernel_size 1 and stride 1, padding must be 0; got {padding}.")
        if subm and not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"A submanifold kernel_size must be odd, got {kernel_size}.")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(self.out_channels, *self.kernel_size, self.in_channels)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter(self.out_channels) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = initial_bound(tuple(self.weight.shape))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"

    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input, self.ndim)
        if self.conv1x1:
            return input.replace_feature(self.pointwise(input.features))
        (sites, x), geometry = input._native(), self._window
        weight = self.weight.reshape(self.out_channels, *geometry.kernel, self.in_channels)
        if self.subm:
            out = input.replace_feature(self.submanifold(x, weight))
            return self._recorded(out, IndiceData("submanifold", geometry, sites, sites))
        x = summed(x)
        if self.inverse:
            return self._undo(input, x, weight.swapaxes(0, 4))
        if self.transposed:
            targets = x._sites.child(_UndilatedSpreading(geometry))
            result = self._spread_onto(targets, x, weight.swapaxes(0, 4), geometry)
            return self._on_new_sites(input, sites, result, "transposed")
        conv = describe(TORCH, "forward", geometry.stride, geometry.dilation, geometry.padding)
        result = convolve(x, weight, self.bias, conv, LINK)
        return self._on_new_sites(input, sites, result, "strided")

    def submanifold(self, x: SparseTensor, weight: torch.Tensor) -> torch.Tensor:
        dilation = self._window.dilation
        if duplicates := duplicates_of(x._sites):
            return duplicates.convolve(x, weight, self.bias, dilation)
        return convolve(x, weight, self.bias, describe(TORCH, "forward", 1, dilation)).feats

    def pointwise(self, features: torch.Tensor) -> torch.Tensor:
        """A 1x1 layer. spconv reads its (C_out, 1, 1, 1, C_in) buffer as (C_in, C_out)."""
        if tuple(features.shape[1:]) != (self.in_channels,):
            raise ValueError(
                f"features must have shape (N, {self.in_channels}), got {tuple(features.shape)}."
            )
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        return nn.functional.linear(features, matrix.T, self.bias)

    def _undo(
        self, input: SparseConvTensor, x: SparseTensor, weight: torch.Tensor
    ) -> SparseConvTensor:
        record = input.find_indice_pair(self.indice_key)
        if record is None or record.kind != "strided":
            keys = [key for key, each in input.indice_dict.items() if each.kind == "strided"]
            raise ValueError(
                "An inverse layer needs the indice_key of an earlier regular convolution or pool, "
                f"one of {keys}; got {self.indice_key!r}."
            )
        geometry, fine = record.window, distinct(record.inputs.rows)
        if geometry.kernel != self._window.kernel:
            raise ValueError(
                f"kernel_size must be that of the layer {self.indice_key!r}, "
                f"{geometry.kernel[-self.ndim :]}; got {self.kernel_size}."
            )
        coarse = fine.child(Covering(geometry), LINK)
        if x._sites.same_sites(coarse):
            conv = describe(TORCH, "inverse", geometry.stride, geometry.dilation)
            result = convolve(x._on(x.feats, coarse), weight, self.bias, conv, LINK)
        else:  # The indices have changed since, so the recorded map would be stale.
            result = self._spread_onto(fine, x, weight, geometry)
        return input._moved(spread(result.feats, record.inputs.rows), record.inputs)

    def _spread_onto(
        self, targets: SiteSet, x: SparseTensor, weight: torch.Tensor, geometry: KernelGeometry
    ) -> SparseTensor:
        onto = SparseTensor._from_sites(x.feats.new_empty(len(targets), 0), targets)
        conv = describe(TORCH, "transposed", geometry.stride, geometry.dilation, geometry.padding)
        return convolve(x, weight, self.bias, conv, onto=onto)


class _Fixed(SparseConvolution):
    """A convolution whose class gives its kind and number of axes."""

    ndim: int
    _kind: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        options |= self._kind
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        super().__init__(self.ndim, *sizes, groups, bias, **options)


class _Inverse(SparseConvolution):
    ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        indice_key: Hashable,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        **options: Any,
    ) -> None:
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        sizes = in_channels, out_channels, kernel_size
        super().__init__(self.ndim, *sizes, bias=bias, inverse=True, **options)


CONVOLUTIONS = (
    family("SubMConv", _Fixed, _kind={"subm": True})
    | family("SparseConv", _Fixed)
    | family("SparseConvTranspose", _Fixed, _kind={"transposed": True})
    | family("SparseInverseConv", _Inverse)
)
globals().update(CONVOLUTIONS)  # Where pickles of release 0.1.0 look for them.
