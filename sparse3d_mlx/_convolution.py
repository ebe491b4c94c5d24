"""Submanifold, strided, inverse and transposed convolution."""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx
from mlx import nn

from sparse3d_shared._checks import Size
from sparse3d_shared._convolution import (
    ConvPlan,
    grouped_weight,
    plan_convolution,
    plan_inverse,
    plan_transposed,
)
from sparse3d_shared._convolution_layers import ConvSettings, initial_bound
from sparse3d_shared._neighbours import Search

from ._backends import backend_for
from ._products import gather_multiply
from ._tensors import MlxSparseTensor


def mlx_sparse_conv3d(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: Size | None = None,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    site_rule: str = "covering",
    onto: MlxSparseTensor | mx.array | None = None,
) -> MlxSparseTensor:
    """`MlxSparseConv3d` with a given (C_out, Kx, Ky, Kz, C_in / groups) weight."""

    def plan(search: Search) -> ConvPlan:
        geometry = weight.shape[1:4], stride, dilation, padding, indice_key
        return plan_convolution(x, *geometry, search, site_rule, onto)

    return _convolve(x, weight, bias, groups, False, plan)


def mlx_sparse_inverse_conv3d(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    site_rule: str = "covering",
) -> MlxSparseTensor:
    """`MlxSparseInverseConv3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""

    def plan(search: Search) -> ConvPlan:
        return plan_inverse(x, weight.shape[1:4], stride, dilation, indice_key, search, site_rule)

    return _convolve(x, weight, bias, groups, True, plan)


def mlx_sparse_conv_transpose3d(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None = None,
    stride: Size = 1,
    dilation: Size = 1,
    padding: Size | None = None,
    indice_key: Hashable = None,
    *,
    groups: int = 1,
    onto: MlxSparseTensor | mx.array | None = None,
) -> MlxSparseTensor:
    """`MlxSparseConvTranspose3d` with a given (C_in, Kx, Ky, Kz, C_out / groups) weight."""

    def plan(search: Search) -> ConvPlan:
        geometry = weight.shape[1:4], stride, dilation, padding, indice_key
        return plan_transposed(x, *geometry, search, onto)

    return _convolve(x, weight, bias, groups, True, plan)


def mlx_backend_name(x: MlxSparseTensor) -> str:
    """The name of the backend that a convolution of `x` would use now."""
    MlxSparseTensor._check_instance("x", x)
    return backend_for(x.feats).name


def _convolve(
    x: MlxSparseTensor,
    weight: mx.array,
    bias: mx.array | None,
    groups: int,
    inverse: bool,
    make_plan: Callable[[Search], ConvPlan],
) -> MlxSparseTensor:
    MlxSparseTensor._check_instance("x", x)
    weight = grouped_weight(x, x.feats, weight, bias, groups, inverse)
    backend = backend_for(x.feats, weight, bias)
    plan = make_plan(backend.search)
    return plan.output(x, gather_multiply(x.feats, weight, bias, plan.neighbours, backend))


class _Convolution(nn.Module, ConvSettings):
    def _make_parameters(self, bias: bool, inverse: bool) -> None:
        shape = self._weight_shape(inverse)
        bound = initial_bound(shape)
        self.weight = mx.random.uniform(-bound, bound, shape)
        self.bias = mx.random.uniform(-bound, bound, (self.out_channels,)) if bias else None

    def _extra_repr(self) -> str:
        return self._describe(self.bias is not None)


class MlxSparseConv3d(_Convolution):
    """Dense convolution, read at the active sites. See `sparse3d.SparseConv3d` for the rules."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        padding: Size | None = None,
        bias: bool = True,
        indice_key: Hashable = None,
        *,
        groups: int = 1,
        site_rule: str = "covering",
    ) -> None:
        super().__init__()
        geometry = kernel_size, stride, dilation, padding, indice_key
        self._configure(in_channels, out_channels, *geometry, groups, site_rule)
        self._make_parameters(bias, inverse=False)

    def __call__(
        self, x: MlxSparseTensor, onto: MlxSparseTensor | mx.array | None = None
    ) -> MlxSparseTensor:
        geometry = self.stride, self.dilation, self.padding, self.indice_key
        options: dict[str, Any] = {"groups": self.groups, "site_rule": self.site_rule}
        return mlx_sparse_conv3d(x, self.weight, self.bias, *geometry, **options, onto=onto)


class MlxSparseInverseConv3d(_Convolution):
    """Undoes the latest strided layer's change of sites. See `sparse3d.SparseInverseConv3d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        *,
        groups: int = 1,
        site_rule: str = "covering",
    ) -> None:
        super().__init__()
        geometry = kernel_size, stride, dilation, None, indice_key
        self._configure(in_channels, out_channels, *geometry, groups, site_rule)
        self._make_parameters(bias, inverse=True)

    def __call__(self, x: MlxSparseTensor) -> MlxSparseTensor:
        geometry = self.stride, self.dilation, self.indice_key
        return mlx_sparse_inverse_conv3d(
            x, self.weight, self.bias, *geometry, groups=self.groups, site_rule=self.site_rule
        )


class MlxSparseConvTranspose3d(_Convolution):
    """Dense `conv_transpose3d`, on every site that it reaches.

    See `sparse3d.SparseConvTranspose3d`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        dilation: Size = 1,
        padding: Size | None = None,
        bias: bool = True,
        indice_key: Hashable = None,
        *,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self._configure(
            in_channels, out_channels, kernel_size, stride, dilation, padding, indice_key, groups
        )
        self._make_parameters(bias, inverse=True)

    def __call__(
        self, x: MlxSparseTensor, onto: MlxSparseTensor | mx.array | None = None
    ) -> MlxSparseTensor:
        geometry = self.stride, self.dilation, self.padding, self.indice_key
        return mlx_sparse_conv_transpose3d(
            x, self.weight, self.bias, *geometry, groups=self.groups, onto=onto
        )
