"""spconv's convolutions, with its weight layout and its `indice_key` rules."""

import math
import os
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from sparse3d_shared._core.checks import Sizes, checked_int
from sparse3d_shared._geometry.kernel_geometry import KernelGeometry
from sparse3d_shared._geometry.site_rules import Covering, Spreading
from sparse3d_shared._geometry.sites import SiteSet
from sparse3d_shared._layers.convolution import initial_bound
from sparse3d_shared._ops.convolution import Convolution, Kind

from ..._compile.tracing import untraced
from ..._convolution import convolve
from ..._layer import Fusable
from ..._tensors import SparseTensor
from .activation import Activation, StoredActivation, activated, checked_activation
from .duplicates import distinct, duplicates_of, spread, summed
from .sites import Sites, padded_axes
from .tensor import IndiceData, SparseConvTensor, check_tensor
from .windowed import LINK, VOXEL_COUNT, ConvAlgo, Windowed, described, family, size_list

_LAST_ARGUMENTS = ("record_voxel_count", "large_kernel_fast_algo", "name")


@dataclass(frozen=True)
class _UndilatedSpreading(Spreading):
    """spconv leaves dilation out of a transposed layer's output shape."""

    output_padding: Sizes = (0, 0, 0)

    def extent(self, parent_extent: Sizes) -> Sizes:
        axes = zip(parent_extent, self.geometry.axes(), self.output_padding, strict=True)
        return tuple(max(0, (n - 1) * s - 2 * p + k + more) for n, (k, s, p, _), more in axes)


class SparseConvolution(Windowed, Fusable):
    """The base of every convolution. `weight` is (C_out, *kernel, C_in) in all of them."""

    # For released pickles, which lack them.
    act_type: Any = Activation.None_
    act_alpha = act_beta = 0.0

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
        act_type: Any = Activation.None_,
        act_alpha: float = 0,
        act_beta: float = 0,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name)
        counts = record_voxel_count and not (subm or inverse)
        self.subm, self.transposed, self.inverse = subm, transposed, inverse
        sizes = kernel_size, stride, padding, dilation
        self._configure(ndim, sizes, indice_key, algo, counts, device)
        self.in_channels = checked_int("in_channels", in_channels)
        self.out_channels = checked_int("out_channels", out_channels)
        self.groups, self.fp32_accum = checked_int("groups", groups, 1, 1), fp32_accum
        self.output_padding = size_list("output_padding", output_padding, ndim)
        self.conv1x1 = self._window.taps == 1 and (subm or math.prod(self.stride) == 1)
        if checked_activation(act_type) is not Activation.None_:
            if self.conv1x1:
                raise ValueError(f"A 1x1 layer cannot fuse {act_type}. Apply it afterwards.")
            self.act_type = act_type
        self.act_alpha, self.act_beta = act_alpha, act_beta
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"With kernel_size 1 and stride 1, padding must be 0; got {padding}.")
        if subm and not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"A submanifold kernel_size must be odd, got {kernel_size}.")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels]
        self.weight = parameter(*self.weight_shape)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter(self.out_channels) if bias else None)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes a layer that spconv pickled."""
        super().__setstate__(state)
        if isinstance(self.act_type, StoredActivation):
            self.act_type = checked_activation(self.act_type)
        weight = self._parameters.get("weight")
        if weight is None or self.conv1x1 or list(weight.shape[:-2]) != self.kernel_size:
            return
        if list(weight.shape) != (
            shape := [self.out_channels, *self.kernel_size, self.in_channels]
        ):
            raise ValueError(
                f"This layer's weight is {list(weight.shape)}, as before spconv 2.2, not "
                f"{shape}. Save a state dict with that version, and convert it."
            )

    def reset_parameters(self) -> None:
        bound = initial_bound(tuple(self.weight.shape))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}"

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        self._load_weight_different_layout(state_dict, prefix, *args)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _load_weight_different_layout(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """spconv's own pickles hold a hook of this name."""
        if (count := self.get_max_num_voxels()) is not None:
            state_dict.setdefault(prefix + VOXEL_COUNT, count.new_zeros(1, device="cpu"))
        if (layout := os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")) not in ("", "KRSC"):
            args[-1].append(  # PyTorch raises these messages even when it is not strict.
                f"SPCONV_SAVED_WEIGHT_LAYOUT={layout} is not supported. Unset it, and permute "
                f"{prefix}weight to (C_out, *kernel, C_in)."
            )

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        check_tensor(input, None if self.conv1x1 and self.subm else self.ndim)
        if self.conv1x1:
            if add_input is not None:
                warnings.warn("As in spconv, a 1x1 layer ignores add_input.", stacklevel=2)
            return input.replace_feature(self._activated(self.pointwise(input.features)))
        out = self._over_windows(input)
        out._features = self._activated(out.features)
        if add_input is not None:  # spconv activates on both sides of the sum.
            out._features = self._activated(out.features + add_input.features)
        return out

    def _activated(self, features: torch.Tensor) -> torch.Tensor:
        """The features after `act_type`."""
        if self.act_type is Activation.None_:
            return features
        activation = checked_activation(self.act_type)
        if activation is not Activation.None_ and self.training:
            raise ValueError(f"act_type {self.act_type} is for inference. Call eval() first.")
        if activation is not Activation.None_ and self.conv1x1:
            warnings.warn("As in spconv, a 1x1 layer ignores act_type.", stacklevel=2)
            return features
        return activated(features, activation, self.act_alpha)

    @untraced
    def _over_windows(self, input: SparseConvTensor) -> SparseConvTensor:
        (sites, x), geometry = input._native(), self._window
        weight = self.weight.reshape(self.out_channels, *geometry.kernel, self.in_channels)
        if self.subm:
            out = input.replace_feature(self._on_same_sites(x, weight))
            return self._recorded(out, IndiceData("submanifold", geometry, sites, sites, x.device))
        x = summed(x)
        if self.inverse:
            return self._undo(input, sites, x, weight)
        if self.transposed:
            more = padded_axes(size_list("output_padding", self.output_padding, self.ndim), 0)
            targets = x._sites.child(_UndilatedSpreading(geometry, more))
            result = self._onto(targets, x, weight, geometry, "transposed")
            return self._on_new_sites(input, sites, result, "transposed")
        result = self._product(x, weight, described("forward", geometry), LINK)
        return self._on_new_sites(input, sites, result, "strided")

    def _on_same_sites(self, x: SparseTensor, weight: torch.Tensor) -> torch.Tensor:
        geometry = self._window
        if duplicates := duplicates_of(x._sites):
            return duplicates.convolve(x, weight, self.bias, geometry.dilation)
        return self._product(x, weight, described("forward", geometry, False)).feats

    def pointwise(self, features: torch.Tensor) -> torch.Tensor:
        """A 1x1 layer. spconv reads its (C_out, 1, 1, 1, C_in) buffer as (C_in, C_out)."""
        if tuple(features.shape[1:]) != (self.in_channels,):
            raise ValueError(
                f"features must have shape (N, {self.in_channels}), got {tuple(features.shape)}."
            )
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        linear = nn.functional.linear if self._fused is None else self._fused.linear
        return linear(features, matrix.T, self.bias)

    def _undo(
        self, input: SparseConvTensor, sites: Sites, x: SparseTensor, weight: torch.Tensor
    ) -> SparseConvTensor:
        record = input.find_indice_pair(self.indice_key)
        if record is None or record.kind == "submanifold":
            keys = [key for key, each in input.indice_dict.items() if each.kind != "submanifold"]
            raise ValueError(
                "An inverse layer needs the indice_key of an earlier regular convolution, "
                f"transposed one or pool, one of {keys}; got {self.indice_key!r}."
            )
        geometry, fine = record.window, distinct(record.inputs.rows)
        if geometry.kernel != self._window.kernel:
            raise ValueError(
                f"kernel_size must be that of the layer {self.indice_key!r}, "
                f"{geometry.kernel[-self.ndim :]}; got {self.kernel_size}."
            )
        self._check_fit(record.outputs, sites)
        if record.kind == "transposed":
            result = self._onto(fine, x, weight, geometry, "forward")
        elif x._sites.same_sites(coarse := fine.child(Covering(geometry), LINK)):
            conv = described("inverse", geometry, False)
            result = self._product(x._on(x.feats, coarse), weight.swapaxes(0, -1), conv, LINK)
        else:  # The indices have changed since, so the recorded map would be stale.
            result = self._onto(fine, x, weight, geometry, "transposed")
        out = input._moved(spread(result.feats, record.inputs.rows), record.inputs)
        out.indice_dict = dict(out.indice_dict)
        return out

    def _onto(
        self,
        targets: SiteSet,
        x: SparseTensor,
        weight: torch.Tensor,
        geometry: KernelGeometry,
        kind: Kind,
    ) -> SparseTensor:
        onto = SparseTensor._from_sites(torch.empty(len(targets), 0, device=x.device), targets)
        weight = weight if kind == "forward" else weight.swapaxes(0, -1)
        return self._product(x, weight, described(kind, geometry), onto=onto)

    def _product(
        self,
        x: SparseTensor,
        weight: torch.Tensor,
        conv: Convolution,
        indice_key: Hashable = None,
        onto: SparseTensor | None = None,
    ) -> SparseTensor:
        run = convolve if self._fused is None else self._fused
        return run(x, weight, self.bias, conv, indice_key, onto)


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
        *rest: Any,
        **options: Any,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation
        names = _LAST_ARGUMENTS[1:] if self._kind.get("subm") else _LAST_ARGUMENTS
        options = dict(**_by_name(names, rest), **options) | self._kind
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
        *rest: Any,
        **options: Any,
    ) -> None:
        options = dict(**_by_name(_LAST_ARGUMENTS[1:], rest), **options)
        options |= {"indice_key": indice_key, "algo": algo, "fp32_accum": fp32_accum}
        sizes = in_channels, out_channels, kernel_size
        super().__init__(self.ndim, *sizes, bias=bias, inverse=True, **options)


def _by_name(names: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    if len(values) > len(names):
        raise TypeError(f"After fp32_accum come only {names}, got {values}.")
    return dict(zip(names, values, strict=False))


def is_sparse_conv(module: nn.Module) -> bool:
    return isinstance(module, SparseConvolution)


CONVOLUTIONS = (
    family("SubMConv", _Fixed, _kind={"subm": True})
    | family("SparseConv", _Fixed)
    | family("SparseConvTranspose", _Fixed, _kind={"transposed": True})
    | family("SparseInverseConv", _Inverse)
)
globals().update(CONVOLUTIONS)  # Where pickles of release 0.1.0 look for them.
